"""A slide's rows summed up in one vector. It depends on no label and on no other slide."""

import hashlib
from functools import cache

import numpy as np

from featstore_heads.data.rows import widen

DIRECTIONS = 1024
"""The deviation along this many fixed directions stands for the rows' covariance."""

_FOLDED = 256  # wider rows are added up to this width first, so that every row can be afforded
_PIECE_VALUES = 2**17  # stays in cache


def summary_blocks(dim: int) -> tuple[slice, slice, slice]:
    """Where a summary has the mean, each feature's deviation, and each direction's."""
    return slice(0, dim), slice(dim, 2 * dim), slice(2 * dim, 2 * dim + DIRECTIONS)


@cache
def _signs(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """(256, 1024) directions and (D,) signs, all ±1. Saved models rely on these very bits."""
    count = _FOLDED * DIRECTIONS
    stream = hashlib.shake_128(b"featstore").digest((count + dim + 7) // 8)
    signs = np.unpackbits(np.frombuffer(stream, np.uint8)).astype(np.float32) * 2 - 1
    return signs[:count].reshape(_FOLDED, DIRECTIONS), signs[count : count + dim]


def summarise(rows: np.ndarray) -> np.ndarray:
    """The (2 D + 1024,) float32 summary of (N, D) float16 rows."""
    count, dim = rows.shape
    directions, signs = _signs(dim)
    width, step = min(dim, _FOLDED), max(1, _PIECE_VALUES // dim)
    whole = dim // width * width
    # Measuring from one of the rows keeps the squares small, and a constant feature exact.
    origin = widen(rows[:1])[0]
    sums, squares = np.zeros(dim), np.zeros(dim)
    folded = np.empty((count, width), np.float32)
    for start in range(0, count, step):
        piece, out = widen(rows[start : start + step]), folded[start : start + step]
        piece -= origin
        sums += piece.sum(axis=0)
        squares += np.einsum("nd,nd->d", piece, piece)
        stacked = piece[:, :whole].reshape(len(piece), -1, width)
        np.einsum("nkd,kd->nd", stacked, signs[:whole].reshape(-1, width), out=out)
        out[:, : dim - whole] += piece[:, whole:] * signs[whole:]
    folded -= folded.mean(axis=0, dtype=np.float64).astype(np.float32)
    directions = directions[:width]
    if count <= width:
        along = np.square(folded @ directions).sum(axis=0)
    else:
        along = (folded.T @ folded @ directions * directions).sum(axis=0)
    variances = np.concatenate([squares - sums**2 / count, along]) / count
    deviations = np.sqrt(np.maximum(variances, 0))
    return np.concatenate([origin + sums / count, deviations], dtype=np.float32)
