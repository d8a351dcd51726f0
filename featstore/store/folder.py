"""A store's files on a disk: durable writes, a create that never overwrites, and locks."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from zarr.storage import LocalStore

from featstore.errors import StoreError


class Folder:
    """Files under one root, named by paths with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.name = str(root)
        self.zarr = LocalStore(self.root, read_only=True)

    def read(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, key: str) -> bool:
        return (self.root / key).exists()

    def children(self, key: str = "") -> list[str]:
        """The names directly under `key`, without hidden files such as `.DS_Store`."""
        folder = self.root / key
        names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
        return sorted(name for name in names if not name.startswith("."))

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        """Write files that nothing refers to yet, and wait until they are on the disk."""
        with self._writing():
            for key, data in files.items():
                _write_synced(self.root / key, data)
            for folder in {parent for key in files for parent in Path(key).parents}:
                _sync_folder(self.root / folder)

    def replace(self, key: str, data: bytes) -> None:
        """Readers see the old file or the new one, never a part."""
        with self._staged(key, data) as staged:
            staged.replace(self.root / key)

    def create(self, key: str, data: bytes) -> None:
        """Like `replace`, but fails if the file exists."""
        path = self.root / key
        with self._staged(key, data) as staged:
            try:
                path.hardlink_to(staged)
            except OSError:
                # exFAT drives and some network shares have no links. There the lock has to do.
                if path.exists():
                    raise
                staged.rename(path)

    def delete(self, key: str) -> None:
        path = self.root / key
        with self._writing():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    @contextmanager
    def lock(self, key: str, *, wait: bool, until: str) -> Iterator[bool]:
        """Yields whether the lock was won. The system frees the lock of a job that died.

        The lock guards the making of the file `until`. Once that exists, a second holder could do
        no harm, and only then is the lock's own file removed.
        """
        path = self.root / key
        lock = FileLock(path, thread_local=False)
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire(blocking=wait)
        try:
            yield lock.is_locked
        finally:
            lock.release()
            if self.exists(until):
                with suppress(OSError):
                    path.unlink()

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        staged = (self.root / key).with_name(f".{uuid.uuid4().hex}.partial")
        with self._writing():
            try:
                _write_synced(staged, data)
                yield staged
            finally:
                staged.unlink(missing_ok=True)
            for folder in Path(key).parents:
                _sync_folder(self.root / folder)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.name}: {error.strerror}. Finished slides are safe. "
                "Check the disk's free space and permissions, then run the command again."
            ) from error


def _write_synced(path: Path, data: bytes | memoryview) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
