"""Area averaging at any ratio and any offset.

Pillow's box filter gives a source pixel wholly to one output pixel, and OpenCV's area filter cannot
start between pixels. Either would make the result depend on where a block begins.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

_ROWS_AT_ONCE = 64  # source rows: few enough to stay in the cache as float32


@dataclass(frozen=True)
class Span:
    """Output pixels `start` to `stop` of one axis, each `ratio` source pixels long."""

    start: int
    stop: int
    ratio: float

    @property
    def first(self) -> int:
        """The first source pixel that contributes."""
        return math.floor(self.start * self.ratio)

    @property
    def last(self) -> int:
        """One past the last source pixel that contributes."""
        return math.ceil(self.stop * self.ratio)


def area_average(source: np.ndarray, rows: Span, columns: Span) -> np.ndarray:
    """Resample (H, W, 3) uint8, which covers the two spans from their `first` to their `last`."""
    if rows.ratio == columns.ratio == 1:
        return source
    result = np.empty((rows.stop - rows.start, (columns.stop - columns.start) * 3), np.uint8)
    across = area_weights(columns, 3)
    step = max(8, int(_ROWS_AT_ONCE / rows.ratio))
    for start in range(rows.start, rows.stop, step):
        part = Span(start, min(start + step, rows.stop), rows.ratio)
        strip = source[part.first - rows.first : part.last - rows.first]
        reduced = area_weights(part, 1) @ strip.reshape(len(strip), -1).astype(np.float32)
        rounded = (across @ reduced.T + 0.5).astype(np.uint8)
        result[start - rows.start : part.stop - rows.start] = rounded.T
    return result.reshape(len(result), -1, 3)


@lru_cache(maxsize=256)
def area_weights(span: Span, channels: int) -> csr_array:
    """(outputs, sources): the share of each output pixel that each source pixel covers."""
    edges = np.arange(span.start, span.stop + 1) * span.ratio
    low, high = edges[:-1, None], edges[1:, None]
    taps = np.floor(low) + np.arange(math.ceil(span.ratio) + 1)
    shares = (np.minimum(taps + 1, high) - np.maximum(taps, low)) / span.ratio
    # Channels are interleaved, and each draws on its own kind alone.
    sources = (taps[:, None] - span.first) * channels + np.arange(channels)[:, None]
    shares = np.broadcast_to(shares[:, None], sources.shape)
    used = shares > 0
    starts = np.concatenate([[0], used.sum(axis=2).cumsum()])
    return csr_array(
        (shares[used].astype(np.float32), sources[used].astype(np.int32), starts.astype(np.int32)),
        shape=(len(low) * channels, (span.last - span.first) * channels),
    )
