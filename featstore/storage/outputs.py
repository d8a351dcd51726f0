"""The guard on all outputs: what a command may replace, where it may write, and atomic writes."""

import csv
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
from filelock import FileLock, SoftFileLock, Timeout

from featstore.errors import FeatstoreError
from featstore.storage.files import MANIFEST, METADATA
from featstore.storage.folder import NO_LOCKS, sync_folder, write_synced

_START_BYTES = 2**16  # how much of a file is read to recognise it


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that a command writes. `matches` tells one by its content."""

    name: str
    matches: Callable[[Path], object]

    def recognises(self, path: Path) -> bool:
        try:
            return path.is_file() and bool(self.matches(path))
        except Exception:  # each library has errors of its own for a file that it cannot read
            return False

    def check(self, path: Path, option: str) -> None:
        """Refuses to replace anything but a file of this kind, or an empty one."""
        if os.path.lexists(path) and not (_is_empty_file(path) or self.recognises(path)):
            raise FeatstoreError(
                f"{path} exists and is not {self.name}, so it is left as it is. "
                f"Move it, or give another {option}."
            )


def text_kind(name: str, pattern: str) -> OutputKind:
    """Files whose start has a match for the regular expression."""
    return OutputKind(name, lambda path: re.search(pattern, _start(path), re.DOTALL))


def table_kind(name: str, *columns: str) -> OutputKind:
    """CSV files that have all of these columns."""

    def matches(path: Path) -> bool:
        return set(columns) <= set(next(csv.reader(_start(path).splitlines()), []))

    return OutputKind(name, matches)


def _start(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_START_BYTES).decode("utf-8-sig", "replace")


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


_STORE = text_kind("store", r'"attributes":\s*\{.*"featstore":')
_MODEL = text_kind("model", r'"format":\s*"featstore-model"')


def check_folder(folder: Path, option: str) -> None:
    """Refuses an output folder that is a file, or that is or lies in a store or a model."""
    _check_outside(folder, Path(os.path.realpath(folder)), option)


def check_parent(path: Path, option: str) -> None:
    """Refuses a new store or model that would lie inside another."""
    _check_outside(path, Path(os.path.realpath(path)).parent, option)


def check_file(path: Path, option: str, kind: OutputKind | None = None) -> None:
    """Refuses an output file in a store or in a model's subfolders, or over another `kind`."""
    parent = Path(os.path.realpath(path.parent))
    _check_outside(path, parent.parent if _MODEL.recognises(parent / MANIFEST) else parent, option)
    if kind:
        kind.check(path, option)


def _check_outside(output: Path, folder: Path, option: str) -> None:
    for place in (folder, *folder.parents):
        if place.exists() and not place.is_dir():
            raise FeatstoreError(f"{place} is a file, not a folder. Give another {option}.")
        for kind, marker in ((_STORE, METADATA), (_MODEL, MANIFEST)):
            if kind.recognises(place / marker):
                raise FeatstoreError(
                    f"Writing {output} would change the {kind.name} {place}. "
                    f"Give another {option}, outside it."
                )


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FeatstoreError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the disk's free space and permissions, then run the command again."
        ) from error


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A hidden file to write to, which becomes `path` once it is complete and on the disk.

    It removes what a killed run left of the same file. For many files, use `Batch`.
    """
    prefix = f".{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}-"
    staged = path.with_name(f"{prefix}{uuid.uuid4().hex}.partial")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(f"{prefix}*.partial"):
            leftover.unlink(missing_ok=True)
        try:
            yield staged
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            staged.replace(path)
            sync_folder(path.parent)
        finally:
            staged.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with whole_file(path) as staged:
        staged.write_bytes(data)


class Batch:
    """Files that appear in `folder` together. Until then they wait in a hidden folder inside it.

    `job` is a digest of all that the files depend on. With one, a killed run's files are kept for
    the next run of that job, and `unfinished` says whether there was such a run.
    """

    def __init__(self, folder: Path, job: str | None = None) -> None:
        self._folder, self._resumable = folder, job is not None
        self._work = folder / f".featstore-{job or uuid.uuid4().hex}.partial"
        self._names: dict[str, None] = {}
        self._stale: dict[str, OutputKind] = {}
        self.unfinished = self._work.exists()

    @contextmanager
    def open(self) -> Iterator[None]:
        """An error inside the block leaves `folder` as it was."""
        with _writing(self._folder):
            lock = sole_writer(self._folder, self._work / "lock")
        try:
            with lock:
                self._remove_abandoned()
                yield
                self._commit()
            self._resumable = False
        except Exception:
            self._resumable = False
            raise
        finally:
            if not self._resumable:
                shutil.rmtree(self._work, ignore_errors=True)

    def write(self, name: str, data: bytes | memoryview) -> None:
        """`name` is a path from `folder`. Threads may write at once."""
        partial, staged = self._work / uuid.uuid4().hex, self._staged(name)
        with _writing(self._folder / name):
            write_synced(partial, data)
            staged.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(staged)
        self._names[name] = None

    def reuse(self, names: Sequence[str]) -> bool:
        """Takes these files from a killed run of this job, if it finished all of them."""
        if found := all(self._staged(name).exists() for name in names):
            self._names |= dict.fromkeys(names)
        return found

    def remove(self, names: Iterable[str], kind: OutputKind) -> None:
        """Names the earlier outputs that must not stay beside the new. Other kinds are spared."""
        self._stale |= dict.fromkeys(names, kind)

    def _staged(self, name: str) -> Path:
        # With a suffix, so that a search for *.h5 below the folder finds no unfinished export.
        return self._work / "files" / f"{name}.new"

    def _commit(self) -> None:
        with _writing(self._folder):
            for name, kind in self._stale.items():
                if name not in self._names and kind.recognises(self._folder / name):
                    (self._folder / name).unlink()
            for name in self._names:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._staged(name), self._folder / name)  # a subfolder may be a link

    def _remove_abandoned(self) -> None:
        for work in set(self._folder.glob(".featstore-*.partial")) - {self._work}:
            with suppress(FeatstoreError, OSError):  # its run is alive, or another user's
                with sole_writer(work, work / "lock"):
                    pass
                shutil.rmtree(work)


def sole_writer(
    out: object, lock: Path, refusal: type[FeatstoreError] = FeatstoreError
) -> AbstractContextManager[object]:
    """Takes the lock that guards the folder `out`, or refuses. Leaving the context frees it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    advice = "Wait for it, or give another --out."
    with suppress(Timeout):
        try:
            return FileLock(lock, fallback_to_soft=False).acquire(blocking=False)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        # Without locks a marker file has to do, and a killed run may leave it behind.
        marker = lock.with_name(f"{lock.name}.held")
        advice += f" If that run was killed, delete {marker}."
        return SoftFileLock(marker).acquire(blocking=False)
    raise refusal(f"Another run is writing {out}. {advice}")
