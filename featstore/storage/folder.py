"""A store's files on a disk: durable writes, a create that never overwrites, and locks."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from featstore.errors import DamagedStoreError, StoreError

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""How a file system says that it has no `flock`."""
_PLAIN_FILE = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)  # a pipe would block


class Folder:
    """The `Files` in a folder. Reads join paths as text, which is felt at 10,000 slides.

    A received folder may hold links. None is followed out of it, to read, to write or to delete.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.name, self.location = str(root), str(self.root)
        self._inside = {""}  # folders that are known not to lead out

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Folder, (self.root,)

    def read(self, key: str) -> bytes | None:
        self._require_inside(key.rpartition("/")[0])
        try:
            with open(f"{self.location}/{key}", "rb", buffering=0, opener=self._open) as file:
                return file.read() or b""
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise StoreError(
                f"Cannot read {key} in {self.name}: {error.strerror}. "
                "Check its permissions and the disk."
            ) from error

    def read_many(self, keys: Sequence[str]) -> Iterable[bytes | None]:
        return map(self.read, keys)

    def read_parts(self, key: str, starts: Iterable[int], length: int) -> list[bytes]:
        """`length` bytes from each of `starts`. Parts that cannot be read are cut short."""
        self._require_inside(key.rpartition("/")[0])
        parts, path = [], f"{self.location}/{key}"
        with suppress(OSError), open(path, "rb", buffering=0, opener=self._open) as file:
            for start in starts:
                file.seek(start)
                parts.append(file.read(length))
        return parts

    def exists(self, key: str) -> bool:
        return os.path.exists(f"{self.location}/{key}")  # noqa: PTH110

    def children(self, key: str = "") -> list[str]:
        self._require_inside(key)
        try:
            with os.scandir(f"{self.location}/{key}") as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            return []
        prefix = key and f"{key}/"
        self._inside.update(prefix + e.name for e in entries if e.is_dir(follow_symlinks=False))
        return sorted(entry.name for entry in entries)

    def modified(self, folder: str, names: Sequence[str]) -> list[float | None]:
        times: list[float | None] = []
        for name in names:
            try:
                times.append(os.stat(f"{self.location}/{folder}/{name}").st_mtime)  # noqa: PTH116
            except OSError:
                times.append(None)
        return times

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        with self._writing():
            for key, data in files.items():
                write_synced(self._path(key), data)
            for folder in {parent for key in files for parent in Path(key).parents}:
                sync_folder(self.root / folder)

    def replace(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self.root / key)

    def create(self, key: str, data: bytes) -> None:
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
        path = self._path(key)
        with self._writing():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def delete_staged(self, folders: Iterable[str]) -> None:
        """What a killed `replace` left in these folders. No other job may be writing to them."""
        for folder in folders:
            for path in (self.root / folder).glob(f".{'[0-9a-f]' * 32}.partial"):
                self.delete(path.relative_to(self.root).as_posix())

    @contextmanager
    def lock(self, key: str, *, wait: bool, until: str) -> Iterator[bool]:
        """The system frees the lock of a job that died."""
        path = self._path(key)
        self._refuse_link(key)
        with ExitStack() as held:
            with self._writing():
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    won = _take_lock(path, wait, held)
                except OSError as error:
                    if error.errno not in NO_LOCKS:
                        raise
                    raise StoreError(
                        f"The file system of {self.name} has no file locks, which keep jobs from "
                        "overwriting each other. Write to another disk, or have this one mounted "
                        "with locks (on Lustre, the option `flock`)."
                    ) from error
            if won:
                self._forget_absences(until)
            yield won

    def _forget_absences(self, key: str) -> None:
        """NFS remembers "no such file" for up to a minute, or until the folder is opened again."""
        for folder in reversed(Path(key).parents):
            with suppress(OSError), os.scandir(self.root / folder) as listing:
                next(listing, None)

    def _path(self, key: str) -> Path:
        self._require_inside(key.rpartition("/")[0])
        return self.root / key

    def _require_inside(self, folder: str) -> None:
        if folder not in self._inside:
            self._require_inside(folder.rpartition("/")[0])
            self._refuse_link(folder)
            self._inside.add(folder)

    def _refuse_link(self, key: str) -> None:
        path = f"{self.location}/{key}"
        linked = os.path.islink(path)  # noqa: PTH114
        if linked and not Path(os.path.realpath(path)).is_relative_to(self.root.resolve()):
            raise DamagedStoreError(
                f"{key} in {self.name} is a link that leads out of it. "
                "If you made the link, put a copy of its target in its place"
            )

    def _open(self, path: str, flags: int) -> int:
        try:
            return os.open(path, flags | _PLAIN_FILE)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        self._refuse_link(path.removeprefix(f"{self.location}/"))
        return os.open(os.path.realpath(path), flags | _PLAIN_FILE)

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        staged = self._path(key).with_name(f".{uuid.uuid4().hex}.partial")  # hidden from listings
        with self._writing():
            try:
                write_synced(staged, data)
                yield staged
            finally:
                staged.unlink(missing_ok=True)
            for folder in Path(key).parents:
                sync_folder(self.root / folder)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.name}: {error.strerror}. Finished slides are safe. "
                "Check the disk's free space and permissions, then run the command again."
            ) from error


def _take_lock(path: Path, wait: bool, held: ExitStack) -> bool:
    """A holder removes the file as it lets go, so only a lock on the file still there counts."""
    while True:
        with ExitStack() as attempt:
            opened = attempt.enter_context(path.open("ab"))
            # The fallback takes a file for a lock, and would wait for ever on the one just opened.
            lock = FileLock(path, thread_local=False, fallback_to_soft=False)
            try:
                attempt.enter_context(lock.acquire(blocking=wait))
            except Timeout:
                return False
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(opened.fileno()), path.stat()):
                    attempt.callback(_remove_if_possible, path)
                    held.push(attempt.pop_all())
                    return True


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open
        path.unlink()


def write_synced(path: Path, data: bytes | memoryview) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(
        path, "wb", opener=lambda name, flags: os.open(name, flags | _PLAIN_FILE, 0o666)
    ) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
