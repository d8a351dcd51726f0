"""Writing the files that a command was asked for."""

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from featstore.errors import FeatstoreError


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A hidden place to write to. The file appears at `path` once it is complete and safe."""
    staged = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staged
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
    except OSError as error:
        raise FeatstoreError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the disk's free space and permissions."
        ) from error


def sole_writer(
    out: object, lock: Path, refusal: type[FeatstoreError] = FeatstoreError
) -> AbstractContextManager[object]:
    """Takes the lock that guards the folder `out`, or refuses. Leaving the context frees it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout):
        return FileLock(lock).acquire(blocking=False)
    raise refusal(f"Another run is writing {out}. Wait for it, or give another --out.")
