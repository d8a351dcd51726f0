"""Arrays as Zarr files, and back again under their checksum."""

import math
from typing import Any

import numpy as np
import xxhash
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import MemoryStore

from featstore.errors import DamagedStoreError
from featstore.store.files import Files
from featstore.store.layout import METADATA
from featstore.store.records import ArrayRecord

MAX_CHUNK_ROWS = 1024


def describe(values: np.ndarray) -> ArrayRecord:
    checksum = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).data)
    return ArrayRecord.model_validate(
        {"shape": values.shape, "dtype": values.dtype.name, "checksum": checksum}
    )


def to_files(values: np.ndarray) -> dict[str, memoryview]:
    """The files of a Zarr array that holds `values`, by their path inside it."""
    # Even chunks, since Zarr pads a short last one to full size.
    rows = math.ceil(len(values) / math.ceil(len(values) / MAX_CHUNK_ROWS))
    # Embeddings barely compress, and are read far more often than pictures.
    packing = [ZstdCodec(level=1)] if values.dtype == np.uint8 else []
    files: dict[str, Any] = {}
    zarr.create_array(
        MemoryStore(files),
        data=values,
        chunks=(rows, *values.shape[1:]),
        compressors=[*packing, Crc32cCodec()],
        config={"write_empty_chunks": True},
    )
    return {name: buffer.as_numpy_array().data for name, buffer in files.items()}


def file_names(record: ArrayRecord) -> list[str]:
    """The paths of an array's files inside it: the format fixes how it is chunked."""
    rest = "/0" * (len(record.shape) - 1)
    chunks = range(math.ceil(record.shape[0] / MAX_CHUNK_ROWS))
    return [METADATA, *(f"c/{chunk}{rest}" for chunk in chunks)]


def read(files: Files, path: str, record: ArrayRecord) -> np.ndarray:
    """The array at `path`. Zarr alone would read a missing chunk as zeros."""
    names, parts = file_names(record), {}
    for name, data in zip(names, files.read_many([f"{path}/{n}" for n in names]), strict=True):
        if data is None:
            raise DamagedStoreError(f"{path}/{name} is missing")
        parts[name] = Buffer.from_bytes(data)
    try:
        array = zarr.open_array(MemoryStore({**parts}, read_only=True), mode="r", zarr_format=3)
        declared = array.shape == record.shape and array.dtype == record.dtype
        chunked = all(c <= n for c, n in zip(array.chunks, array.shape, strict=True))
        values = np.asarray(array[...]) if declared and chunked else None
    except MemoryError:
        raise
    except Exception as error:  # Zarr and its codecs raise many types for bad bytes
        raise DamagedStoreError(f"{path} is cut short or altered") from error
    if values is None or describe(values) != record:
        raise DamagedStoreError(f"{path} fails its checksum")
    return values
