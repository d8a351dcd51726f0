"""Claims on file systems that have no locks or that cache absent files, both simulated."""

import errno
import os
from pathlib import Path

import pytest

import featstore
from featstore.errors import FeatstoreError, StoreError
from featstore.storage.folder import Folder
from featstore.storage.outputs import sole_writer
from tests.store.test_store import add, make


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def lose_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    return lambda: monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


def test_a_store_without_locks_is_read_and_not_written(tmp_path, lose_locks):
    add(store := make(tmp_path / "s"), "a")
    lose_locks()
    with pytest.raises(StoreError, match=r"has no file locks.*another disk"):
        add(store, "b")
    with pytest.raises(StoreError, match="has no file locks"):
        make(tmp_path / "new")
    assert featstore.open_store(tmp_path / "s").slide_ids == ["a"]


def test_other_outputs_get_by_without_locks(tmp_path, lose_locks):
    lose_locks()
    with sole_writer("out", tmp_path / "lock"), pytest.raises(FeatstoreError, match="killed"):
        sole_writer("out", tmp_path / "lock")
    with sole_writer("out", tmp_path / "lock"):
        pass


class CachingFolder(Folder):
    """Like an NFS client: a name that was absent stays so until its folder is opened again."""

    def __init__(self, root, monkeypatch):
        super().__init__(root)
        self.absent, scandir = set(), os.scandir

        def opening(folder):
            if not isinstance(folder, int):
                if Path(folder) in self.absent:
                    raise FileNotFoundError(folder)
                self.absent = {path for path in self.absent if path.parent != Path(folder)}
            return scandir(folder)

        monkeypatch.setattr(os, "scandir", opening)

    def exists(self, key):
        for part in [*reversed(Path(key).parents), key]:
            if (path := self.root / part) in self.absent or not path.exists():
                self.absent.add(path)
                return False
        return True

    def read(self, key):
        return super().read(key) if self.exists(key) else None


@pytest.mark.parametrize("begun", [False, True], ids=["no folder", "no record"])
def test_the_winner_of_a_claim_sees_what_its_last_holder_finished(tmp_path, monkeypatch, begun):
    add(other := make(tmp_path / "s"), "first")
    if begun:
        (tmp_path / "s/slides/a").mkdir()
    waiting = featstore.store.Store(files := CachingFolder(tmp_path / "s", monkeypatch))
    assert not files.exists("slides/a/zarr.json")
    remembered, files.absent = files.absent, set()  # the other job runs on another machine
    add(other, "a")
    files.absent = remembered
    assert not files.exists("slides/a/zarr.json")
    with waiting.claim("a", wait=False):
        assert files.exists("slides/a/zarr.json")
        assert waiting.record("a").rows == 5
