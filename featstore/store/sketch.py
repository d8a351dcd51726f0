"""A one-way sketch of a slide's rows, which survives rounding, reordering and a few lost rows.

It is a MinHash of locality-sensitive hashes. Each token picks the two rows that are largest in
one column, and hashes the signs of random projections of their difference and of their sum. Two
encodings of one slide share many tokens, and different slides almost never share one. Near-blank
slides share none, because the difference between two of their rows is noise. A slide of one row
has no difference, so its tokens hash that row's rounded projections.

Stores and models keep sketches, so this definition must never change.
"""

import base64
import hashlib
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

TOKENS = 128
MIN_DIM = 8
"""Narrower rows point in too few directions to tell slides apart."""

Sketch = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{683}=$")]
"""The tokens as little-endian uint32, in Base64."""

_DIRECTIONS = 128
_BITS = 24  # projections of the difference, and as many of the sum
_SINGLE_ROW_STEP = 0.3  # in lengths of the row


def _random(name: str, dtype: str, *shape: int) -> np.ndarray:
    """From SHAKE, since NumPy's generators may change between releases."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype).reshape(shape)


_CHOSEN = _random("chosen", "<u4", TOKENS, _DIRECTIONS).argsort(axis=1, kind="stable")
_MULTIPLIERS = _random("multipliers", "<u8", TOKENS, 2 * _BITS + 1)
_DITHER = _random("dither", "<u2", TOKENS, _BITS + 1) / 2**16


@lru_cache(maxsize=4)
def _directions(dim: int) -> np.ndarray:
    values = _random("directions", "i1", dim, _DIRECTIONS).astype(np.float32) + 0.5
    return values / np.sqrt((values**2).mean())


def sketch(rows: np.ndarray) -> Sketch:
    """Of (N, D) float16 rows. A token is 0 where the rows give no evidence."""
    found = _tokens(rows) if rows.shape[1] >= MIN_DIM else np.zeros(TOKENS)
    return base64.b64encode(found.astype("<u4").tobytes()).decode()


def tokens(sketch: Sketch | None) -> np.ndarray:
    """(TOKENS,) uint32, which are all 0 without a sketch."""
    return np.frombuffer(base64.b64decode(sketch) if sketch else bytes(4 * TOKENS), "<u4")


def _tokens(rows: np.ndarray) -> np.ndarray:
    columns = rows[:, np.arange(TOKENS) * rows.shape[1] // TOKENS].T.astype(np.float32, order="C")
    first = columns.argmax(axis=1)
    columns[np.arange(TOKENS), first] = -np.inf
    picked, places = np.unique([first, columns.argmax(axis=1)], return_inverse=True)
    projected = rows[picked].astype(np.float32) @ _directions(rows.shape[1])
    a, b = (projected[at[:, None], _CHOSEN] for at in places.reshape(2, -1))
    vector = a - b if len(rows) > 1 else a
    length = np.sqrt((vector**2).mean(axis=1, keepdims=True))
    informative, length = length[:, 0] > 0, np.where(length > 0, length, 1)
    if len(rows) > 1:  # relative to the first sign, since noise may swap the two rows
        direction = (vector[:, :_BITS] > 0) ^ (vector[:, :1] > 0)
    else:
        direction = np.floor(vector[:, :_BITS] / length / _SINGLE_ROW_STEP + _DITHER[:, 1:])
    size = np.floor(2 * np.log2(length) + _DITHER[:, :1])
    parts = np.hstack([direction, (a + b)[:, -_BITS:] > 0, size]).astype(np.int64)
    hashed = ((parts.view(np.uint64) + 1) * _MULTIPLIERS).sum(axis=1) >> np.uint64(32)
    return np.where(informative, hashed, 0)
