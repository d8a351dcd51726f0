"""The results of a long command's finished steps, kept so that a rerun can skip them."""

from pathlib import Path

import xxhash

from featstore.storage.outputs import write_whole

_CHECKSUM_BYTES = 16


class Checkpoints:
    """A file per step in `folder`. `job` is a digest of all that the step's result depends on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, step: str, job: str, result: bytes = b"") -> None:
        write_whole(self._folder / f"{step}.checkpoint", _checksum(job, result) + result)

    def load(self, step: str, job: str) -> bytes | None:
        """`None` unless the same job saved this step, and the file is undamaged."""
        path = self._folder / f"{step}.checkpoint"
        data = path.read_bytes() if path.is_file() else b""
        result = data[_CHECKSUM_BYTES:]
        return result if data[:_CHECKSUM_BYTES] == _checksum(job, result) else None


def _checksum(job: str, result: bytes) -> bytes:
    return xxhash.xxh3_128_digest(f"{job}\n".encode() + result)
