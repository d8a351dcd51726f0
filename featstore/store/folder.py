"""A store's files on a disk: durable writes, a create that never overwrites, and locks."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from featstore.errors import StoreError


class Folder:
    """The `Files` in a folder. Reads join paths as text, which is felt at 10,000 slides."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.name, self.location = str(root), str(self.root)

    def read(self, key: str) -> bytes | None:
        try:
            with open(f"{self.location}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise StoreError(
                f"Cannot read {key} in {self.name}: {error.strerror}. "
                "Check its permissions and the disk."
            ) from error

    def read_many(self, keys: Sequence[str]) -> Iterable[bytes | None]:
        return map(self.read, keys)

    def exists(self, key: str) -> bool:
        return os.path.exists(f"{self.location}/{key}")  # noqa: PTH110

    def children(self, key: str = "") -> list[str]:
        try:
            names = os.listdir(f"{self.location}/{key}")  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in names if not name.startswith("."))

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
                _write_synced(self.root / key, data)
            for folder in {parent for key in files for parent in Path(key).parents}:
                _sync_folder(self.root / folder)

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
        path = self.root / key
        with self._writing():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    @contextmanager
    def lock(self, key: str, *, wait: bool, until: str) -> Iterator[bool]:
        """The system frees the lock of a job that died.

        Once `until` exists a second holder could do no harm, and only then is the file removed.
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
        staged = (self.root / key).with_name(f".{uuid.uuid4().hex}.partial")  # hidden from listings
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
