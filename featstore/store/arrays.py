"""Arrays as Zarr files, and back again under their checksum.

Zarr writes them. Reading takes only the one encoding that the format allows, because Zarr would run
whichever codecs a received file names, allocate whatever it declares, and fill gaps with zeros.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

import google_crc32c
import numpy as np
import xxhash

from featstore.errors import DamagedStoreError
from featstore.storage.files import METADATA, Files
from featstore.storage.folder import Folder
from featstore.store.records import ArrayRecord, SlideRecord
from featstore.store.sketch import sketch

MAX_CHUNK_ROWS = 1024

_CRC_BYTES = 4
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end with their own
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
_CRC = {"name": "crc32c"}
_OPTIONAL: dict[str, Any] = {"attributes": {}, "storage_transformers": [], "dimension_names": None}


def checksum(values: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).data)


def describe(values: np.ndarray) -> ArrayRecord:
    described = {"shape": values.shape, "dtype": values.dtype.name, "checksum": checksum(values)}
    features = values.dtype == np.float16
    return ArrayRecord.model_validate(described | {"sketch": sketch(values) if features else None})


def listed(record: SlideRecord, values: Mapping[str, np.ndarray]) -> SlideRecord:
    """The record with these as its arrays."""
    return record.model_copy(update={"arrays": {name: describe(v) for name, v in values.items()}})


def chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Even chunks, since Zarr pads a short last one to full size."""
    return math.ceil(shape[0] / math.ceil(shape[0] / MAX_CHUNK_ROWS)), *shape[1:]


def to_files(values: Mapping[str, np.ndarray]) -> dict[str, memoryview]:
    """The files of a Zarr array for each of `values`, by their path in the group."""
    import zarr  # slow to load, and readers do without
    from zarr.storage import MemoryStore

    files: dict[str, memoryview] = {}
    for name, array in values.items():
        # Embeddings barely compress, and are read far more often than pictures.
        codecs: Any = [_ZSTD, _CRC] if array.dtype == np.uint8 else [_CRC]
        made: dict[str, Any] = {}
        zarr.create_array(
            MemoryStore(made),
            data=array,
            chunks=chunk_shape(array.shape),
            compressors=codecs,
            zarr_format=3,
            config={"write_empty_chunks": True},
        )
        files |= {f"{name}/{path}": part.as_numpy_array().data for path, part in made.items()}
    return files


def file_names(record: ArrayRecord) -> list[str]:
    """The paths of an array's files inside it: the format fixes how it is chunked."""
    rest = "/0" * (len(record.shape) - 1)
    chunks = range(math.ceil(record.shape[0] / MAX_CHUNK_ROWS))
    return [METADATA, *(f"c/{chunk}{rest}" for chunk in chunks)]


def read(files: Files, path: str, record: ArrayRecord) -> np.ndarray:
    """The array at `path`. Nothing is allocated for rows that its files do not hold."""
    return np.concatenate([rows for _, _, rows in _walk(files, path, record) if rows is not None])


def unchecked_rows(files: Folder, path: str, record: ArrayRecord, rows: list[int]) -> list[bytes]:
    """The bytes of some ascending rows of an array of floats, for a caller that checks them."""
    (per_chunk, width), found = chunk_shape(record.shape), []
    length = width * np.dtype(record.dtype).itemsize
    for chunk, own in groupby(rows, lambda row: row // per_chunk):
        starts = (row % per_chunk * length for row in own)
        found += files.read_parts(f"{path}/c/{chunk}/0", starts, length)
    return found


def checked_files(files: Files, path: str, record: ArrayRecord) -> Iterator[tuple[str, bytes]]:
    """The array's files as they are stored. The check of the whole comes after the last one."""
    return ((name, data) for name, data, _ in _walk(files, path, record))


def _walk(
    files: Files, path: str, record: ArrayRecord
) -> Iterator[tuple[str, bytes, np.ndarray | None]]:
    names, left, digest = file_names(record), record.shape[0], xxhash.xxh3_128()
    for name, data in zip(names, files.read_many([f"{path}/{n}" for n in names]), strict=True):
        if data is None:
            raise DamagedStoreError(f"{path}/{name} is missing")
        if name == METADATA:
            if not _describes(data, record):
                raise DamagedStoreError(f"{path}/{name} does not describe the recorded array")
            yield name, data, None
            continue
        if (rows := _decode(data, record)) is None:
            raise DamagedStoreError(f"{path}/{name} is cut short or altered")
        rows, left = rows[:left], left - len(rows)
        digest.update(rows.data)
        yield name, data, rows
    if digest.hexdigest() != record.checksum:
        raise DamagedStoreError(f"{path} fails its checksum")


def _describes(data: bytes, record: ArrayRecord) -> bool:
    grid = {"chunk_shape": list(chunk_shape(record.shape))}
    fixed = _OPTIONAL | {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(record.shape),
        "data_type": record.dtype,
        "chunk_grid": {"name": "regular", "configuration": grid},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0,
    }
    chains = [[_BYTES, _CRC]]
    if record.dtype == "uint8":  # single bytes need no byte order
        chains = [[first, _ZSTD, _CRC] for first in (_BYTES, {"name": "bytes"})]
    with suppress(ValueError, TypeError, RecursionError):
        found = _OPTIONAL | json.loads(data)
        return found.pop("codecs", None) in chains and found == fixed
    return False


def _decode(data: bytes, record: ArrayRecord) -> np.ndarray | None:
    """One whole chunk, or `None` if the bytes are not one."""
    if google_crc32c.value(data) != _CRC_RESIDUE:
        return None
    shape, body = chunk_shape(record.shape), memoryview(data)[:-_CRC_BYTES]
    with suppress(ValueError, RuntimeError):
        if record.dtype != "uint8":
            return np.frombuffer(body, np.dtype(record.dtype).newbyteorder("<")).reshape(shape)
        from numcodecs import Zstd

        return Zstd().decode(body, out=np.zeros(shape, np.uint8))  # it cannot grow past `out`
    return None
