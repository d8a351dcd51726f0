"""Arrays that wait in a file, so that held-out predictions take no memory between uses."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

Layout = dict[str, tuple[int, tuple[int, ...]]]
"""Each array's offset in bytes, and its shape."""


@dataclass(frozen=True)
class ArrayFile:
    """Named float32 arrays, end to end.

    Safetensors would need them all in memory to write, and would map the file to read.
    """

    path: Path
    layout: Layout

    @staticmethod
    def write(path: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> "ArrayFile":
        layout = {}
        with path.open("wb") as file:
            for name, array in arrays:
                layout[name] = file.tell(), array.shape
                file.write(np.ascontiguousarray(array, np.float32).data)
        return ArrayFile(path, layout)

    def read(self, name: str) -> np.ndarray:
        offset, shape = self.layout[name]
        return np.fromfile(self.path, np.float32, math.prod(shape), offset=offset).reshape(shape)

    def checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
