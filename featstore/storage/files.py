"""What a store needs of the place where it lives."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

METADATA = "zarr.json"
"""The file that marks a Zarr node, such as the root of a store."""
MANIFEST = "model.json"
"""The file that marks the root of a model."""


class Files(Protocol):
    """Files under one root, named by paths with forward slashes. Failures are `StoreError`s."""

    name: str
    """The location as the user gave it, for messages."""
    location: str
    """The location in full, which opens the same files from any folder."""

    def read(self, key: str) -> bytes | None:
        """`None` if there is no such file."""

    def read_many(self, keys: Sequence[str]) -> Iterable[bytes | None]: ...

    def exists(self, key: str) -> bool: ...

    def children(self, key: str = "") -> list[str]:
        """The sorted names directly under `key`, without hidden files such as `.DS_Store`."""

    def modified(self, folder: str, names: Sequence[str]) -> list[float | None]:
        """When each of these files under `folder` was last written; `None` if it is missing."""

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        """Write new files that nothing refers to yet, and wait until they are safe."""

    def replace(self, key: str, data: bytes) -> None:
        """Readers see the old file or the new one, never a part."""

    def create(self, key: str, data: bytes) -> None:
        """Like `replace`, but fails if the file exists."""

    def delete(self, key: str) -> None:
        """A file, or all files under it."""

    def lock(self, key: str, *, wait: bool, until: str) -> AbstractContextManager[bool]:
        """Yields whether the lock was won. That of a job that died can be won again.

        The lock guards the folder of the file `until`, which is the last to be made there.
        """
