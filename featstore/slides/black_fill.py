"""Some converters fill unscanned areas with black, where scanners leave white or nothing."""

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from featstore.slides.reader import WHITE, Box, Pixels, Reader

_BLACK = 3  # JPEG may leave this much of 0
_SQUARE = 17  # px: fill holds a black square of this side, which pigment and dust do not
_RINGING, _RINGING_PX = 48, 16  # how far JPEG lifts black, and how far from an edge

_BRIGHT, _BRIGHT_SHARE = 100, 0.2
_BLOCK, _BLOCKS = 256, 16


def has_black_fill(reader: Reader) -> bool:
    """Whether pure black reaches the edge of a brightfield image. Fluorescence is black too."""
    return _has_black_edge(reader) and _is_brightfield(reader)


class WhitenedReader:
    """Gives black fill as white. A pixel's value does not depend on the box that it is read in."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.sizes = reader.sizes

    def read(self, level: int, box: Box) -> Pixels:
        margin = _SQUARE + _RINGING_PX
        wide = Box(box.left - margin, box.top - margin, box.right + margin, box.bottom + margin)
        around = wide & Box(0, 0, *self.sizes[level])
        assert around is not None
        rgb, damage = self._reader.read(level, around)
        inner = box.within(around)
        damage = [part for hole in damage if (part := hole & box)]
        return Pixels(np.ascontiguousarray(_whitened(rgb)[inner]), damage)

    def close(self) -> None:
        self._reader.close()


def _whitened(rgb: np.ndarray) -> np.ndarray:
    if rgb.max() <= _BLACK:
        return np.full_like(rgb, WHITE)
    if not (_brightest(rgb[::_SQUARE, ::_SQUARE]) <= _BLACK).any():  # most boxes end here
        return rgb
    brightest = _brightest(rgb)
    centers = minimum_filter(brightest <= _BLACK, _SQUARE, mode="constant")
    near = maximum_filter(centers, _SQUARE + 2 * _RINGING_PX, mode="constant")
    return np.where((near & (brightest <= _RINGING))[..., None], np.uint8(WHITE), rgb)


def _brightest(rgb: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])  # faster than `max`


def _has_black_edge(reader: Reader) -> bool:
    """Looks at the corners, and at three places along each side."""
    if min(reader.sizes[0]) < _SQUARE:
        return False
    xs, ys = (np.linspace(0, side - _SQUARE, 5).astype(int).tolist() for side in reader.sizes[0])
    edge = [(x, y) for y in ys for x in xs if x in (0, xs[-1]) or y in (0, ys[-1])]
    squares = (reader.read(0, Box(x, y, x + _SQUARE, y + _SQUARE)).rgb for x, y in edge)
    return any(square.max() <= _BLACK for square in squares)


def _is_brightfield(reader: Reader) -> bool:
    """By the share of bright pixels among those that are not black, in a few blocks."""
    level = len(reader.sizes) - 1
    blocks = list(Box(0, 0, *reader.sizes[level]).split(_BLOCK, _BLOCK))
    bright = lit = 0
    for at in np.random.default_rng(0).permutation(len(blocks)):
        rgb = reader.read(level, blocks[at]).rgb
        bright += int(np.count_nonzero(rgb.min(axis=2) > _BRIGHT))
        lit += int(np.count_nonzero(_brightest(rgb) > _BLACK))
        if lit > _BLOCKS * _BLOCK**2:
            break
    return bool(bright > _BRIGHT_SHARE * lit)
