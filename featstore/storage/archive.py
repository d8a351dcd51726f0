"""A store's or a model's files in a zip, read in place. Nothing is ever unpacked to a path."""

import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from featstore.errors import StoreError
from featstore.storage.files import MANIFEST, METADATA

# Features barely compress, so an honest zip holds little more than its own size.
_MAX_GROWTH, _ALLOWANCE = 50, 2**28
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # the others cannot be inflated in bounds
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)


class Archive:
    """The `Files` in a zip. They may lie inside folders, as after zipping a folder by hand."""

    def __init__(self, path: Path) -> None:
        self.name, self.location = str(path), str(path.absolute())
        self._open()
        self._members = self._below_root()
        self._children: dict[str, set[str]] = defaultdict(set)
        for key in self._members:
            while key:
                key, _, name = key.rpartition("/")
                known = key in self._children
                self._children[key].add(name)
                if known:
                    break

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.location,)

    def read(self, key: str) -> bytes | None:
        """A member that fails the zip's own check reads as empty, which every checksum refuses."""
        if (member := self._members.get(key)) is None:
            return None
        if self._process != os.getpid():  # after a fork, the two would share one file position
            self._open()
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)
        except _BAD_ZIP:
            return b""

    def read_many(self, keys: Sequence[str]) -> Iterable[bytes | None]:
        return map(self.read, keys)

    def exists(self, key: str) -> bool:
        return key in self._members or key in self._children

    def children(self, key: str = "") -> list[str]:
        return sorted(self._children.get(key, ()))

    def modified(self, folder: str, names: Sequence[str]) -> list[float | None]:
        return [0.0 if f"{folder}/{name}" in self._members else None for name in names]

    def refuse_change(self, *_: object, **__: object) -> NoReturn:
        raise StoreError(
            f"{self.name} is a zip, which is only read. To change it, first make a folder of it: "
            f"featstore merge {self.name} --into STORE"
        )

    write = replace = create = delete = lock = refuse_change

    def _open(self) -> None:
        try:
            self._zip, self._process = zipfile.ZipFile(self.location), os.getpid()
        except _BAD_ZIP as error:
            cause = getattr(error, "strerror", None) or "it is cut short, or is not a zip"
            raise StoreError(
                f"Cannot open {self.name}: {cause}. Give a folder, an s3:// URL or a zip from "
                "`featstore pack`. If it was sent to you, copy it again."
            ) from error

    def _below_root(self) -> dict[str, zipfile.ZipInfo]:
        members = {}
        for member in self._zip.infolist():
            # Windows may write backslashes, and macOS adds files of its own.
            name = member.filename.replace("\\", "/").removeprefix("./")
            if not (name.endswith("/") or "/." in f"/{name}" or name.startswith("__MACOSX/")):
                members[name] = member
        size = sum(member.file_size for member in members.values())
        if size > _ALLOWANCE + _MAX_GROWTH * Path(self.location).stat().st_size:
            raise StoreError(
                f"{self.name} claims to hold {size:,} bytes, far more than features of its size "
                "could. Ask for a zip from `featstore pack`."
            )
        if any(m.compress_type not in _METHODS or m.flag_bits & 1 for m in members.values()):
            raise StoreError(
                f"{self.name} is encrypted, damaged, or compressed in an unusual way. "
                "Unzip it, and give the folder."
            )
        marks = [name for name in members if name.rpartition("/")[2] in (METADATA, MANIFEST)]
        depth = min((name.count("/") for name in marks), default=0)
        roots = {name[: name.rfind("/") + 1] for name in marks if name.count("/") == depth}
        if len(roots) != 1:
            raise StoreError(
                f"{self.name} does not hold exactly one store or model, or has lost its "
                f"{METADATA}. Copy it again, or unzip it and give the folder that you mean."
            )
        root = roots.pop()
        return {name[len(root) :]: m for name, m in members.items() if name.startswith(root)}


def _reopened(location: str) -> Archive:
    status = Path(location).stat()
    return _shared(location, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _shared(location: str, *_version: int) -> Archive:
    """A Dask worker gets the archive with every task, and reads its directory only once."""
    return Archive(Path(location))
