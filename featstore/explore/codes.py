"""Rows compressed to about a twelfth, from which their cosine with a query can be estimated.

A unit row is its slide's mean, plus int8 coordinates on the store's principal axes, plus a
residual. Of the residual only the signs are kept, after a rotation, as in RaBitQ (Gao and Long,
2024). The coordinates give a coarse estimate of all rows, and the signs refine the best of them.
"""

import math
from dataclasses import dataclass
from functools import cache

import google_crc32c
import numpy as np

AXES = 64
_BLOCK_ROWS = 1024  # as float32, a block stays in the cache
_QUERY_BITS = 3


def unit(rows: np.ndarray) -> np.ndarray:
    """(N, D) float32 rows of length 1. A row of zeros stays one."""
    rows = rows.astype(np.float32)
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-30)[:, None]
    return rows


def principal_axes(sample: np.ndarray) -> np.ndarray:
    """(K, D) float32 orthonormal axes of (N, D) rows, not centred, so that one is their mean."""
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(unit(sample), min(AXES, *sample.shape), random_state=0)[2]


def row_checksum(row: bytes) -> int:
    return google_crc32c.value(row)


@dataclass(frozen=True)
class Query:
    """A (D,) unit vector, its (K,) coordinates, and its rotated residual as bit planes."""

    vector: np.ndarray
    coordinates: np.ndarray
    signs: np.ndarray
    planes: np.ndarray
    step: float

    @classmethod
    def of(cls, vector: np.ndarray, axes: np.ndarray) -> "Query":
        coordinates = axes @ vector
        residual = _rotated((vector - coordinates @ axes)[None])[0]
        step = max(float(np.abs(residual).max()) / (2**_QUERY_BITS - 1), 1e-30)
        levels = (np.abs(residual) / step).round().astype(np.uint8)
        planes = np.stack([_words(levels >> bit & 1) for bit in range(_QUERY_BITS)])
        return cls(vector, coordinates, _words(residual > 0), planes, step)


@dataclass(frozen=True)
class Codes:
    """One slide's rows. `checksums` let single rows be read from the store and checked."""

    mean: np.ndarray  # (D,)
    steps: np.ndarray  # (K,) the value of one step of each coordinate
    coordinates: np.ndarray  # (N, K) int8
    signs: np.ndarray  # (N, D / 64) uint64
    gains: np.ndarray  # (N,) from a product with the signs to one with the residual
    checksums: np.ndarray  # (N,) uint32

    @classmethod
    def of(cls, rows: np.ndarray, axes: np.ndarray) -> "Codes":
        """From (N, D) float16 rows as they are stored."""
        mean = unit(rows[:: -(-len(rows) // 256)]).mean(axis=0)
        coordinates, signs, gains = [], [], []
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = unit(rows[start : start + _BLOCK_ROWS]) - mean
            coordinates.append(block @ axes.T)
            residual = _rotated(block - coordinates[-1] @ axes)
            signs.append(_words(residual > 0))
            squares = np.einsum("ij,ij->i", residual, residual)
            gains.append(squares / np.maximum(np.abs(residual).sum(axis=1), 1e-30))
        exact = np.concatenate(coordinates)
        steps = np.maximum(np.abs(exact).max(axis=0), 1e-30) / 127
        checksums = np.array([row_checksum(row.tobytes()) for row in rows], np.uint32)
        rounded = (exact / steps).round().astype(np.int8)
        return cls(mean, steps, rounded, np.concatenate(signs), np.concatenate(gains), checksums)

    def to_bytes(self) -> bytes:
        layout = _layout(len(self.gains), len(self.steps), len(self.mean))
        parts = (getattr(self, name).astype(dtype) for name, dtype, _ in layout)
        return b"".join(part.tobytes() for part in parts)

    @classmethod
    def from_bytes(cls, data: memoryview, rows: int, axes: np.ndarray) -> "Codes | None":
        """Without a copy. `None` if the length is not that of so many rows."""
        layout = _layout(rows, *axes.shape)
        if len(data) != sum(
            np.dtype(dtype).itemsize * math.prod(shape) for _, dtype, shape in layout
        ):
            return None
        arrays, start = {}, 0
        for name, dtype, shape in layout:
            arrays[name] = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
            start += arrays[name].nbytes
        return cls(**arrays)

    def coarse(self, query: Query) -> np.ndarray:
        """(N,) estimates of the cosines, without the residuals' share."""
        weights = query.coordinates * self.steps
        starts = range(0, len(self.coordinates), _BLOCK_ROWS)
        parts = [self.coordinates[s : s + _BLOCK_ROWS].astype(np.float32) @ weights for s in starts]
        return np.concatenate(parts) + self.mean @ query.vector

    def residual_share(self, query: Query, rows: np.ndarray) -> np.ndarray:
        """What to add to the coarse estimates of these rows."""
        opposed = self.signs[rows] ^ query.signs
        product = np.zeros(len(rows), np.int64)
        for bit, plane in enumerate(query.planes):
            against = np.bitwise_count(opposed & plane).sum(axis=1, dtype=np.int32)
            product += (int(np.bitwise_count(plane).sum()) - 2 * against) << bit
        return product * query.step * self.gains[rows]


def _layout(rows: int, axes: int, dim: int) -> list[tuple[str, str, tuple[int, ...]]]:
    return [
        ("signs", "<u8", (rows, -(-dim // 64))),
        ("mean", "<f4", (dim,)),
        ("steps", "<f4", (axes,)),
        ("gains", "<f4", (rows,)),
        ("checksums", "<u4", (rows,)),
        ("coordinates", "i1", (rows, axes)),
    ]


def _rotated(rows: np.ndarray) -> np.ndarray:
    """Random signs and a Fourier transform, which spread each row evenly over its columns."""
    length = -(-rows.shape[1] // 64) * 64
    spectrum = np.fft.rfft(rows * _random_signs(rows.shape[1]), length, norm="ortho")
    return spectrum[:, 1:].view(np.float32) * np.float32(2**0.5)


@cache
def _random_signs(count: int) -> np.ndarray:
    # Unlike a Generator's, the stream of a RandomState is the same in every NumPy.
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), count)


def _words(bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits, axis=-1).view(np.uint64)
