"""Tells tissue from glass, pen and unscanned areas by colour.

Haematoxylin and eosin both absorb green more than red or blue. That holds however pale a section
is, so no threshold is fitted to the slide, and a dark section cannot hide a pale one.
"""

import numpy as np
from scipy import ndimage

from featstore.errors import SlideError
from featstore.slides.reader import Box

TISSUE_RULE = 1
"""Goes up whenever the same slide would get other locations."""

MASK_MPP = 16

_BLOCK, _MARGIN = 512, 12  # the margin is wider than all the filters together
_DENSITY = -np.log(np.maximum(np.arange(256, dtype=np.float32), 1) / 255)


def find_tissue(rgb: np.ndarray) -> np.ndarray:
    """(H, W) bool from an (H, W, 3) uint8 picture of the whole slide at `MASK_MPP`."""
    _refuse_dark_field(rgb)
    glass = _DENSITY[_glass_colour(rgb)]
    whole = Box(0, 0, rgb.shape[1], rgb.shape[0])
    mask = np.zeros(whole.shape, bool)
    for block in whole.split(_BLOCK, _BLOCK):
        left, top, right, bottom = block
        wide = Box(left - _MARGIN, top - _MARGIN, right + _MARGIN, bottom + _MARGIN) & whole
        assert wide is not None
        mask[block.within(whole)] = _classify(rgb[wide.within(whole)], glass)[block.within(wide)]
    return mask


def is_dirt(pixels: np.ndarray) -> np.ndarray:
    """(N,) bool from (N, 3) uint8: dark, and not the colour of a stain. Dust, ink or pigment."""
    red, green, blue = _DENSITY[pixels.T]
    return (np.maximum(red, green) > 0.5) & ~_stain_coloured(red, green, blue, bluest=1.5)


def _stain_coloured(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, bluest: float = 1.25
) -> np.ndarray:
    """From optical densities. `bluest` is the most red that is absorbed for each unit of green."""
    coloured = green - np.minimum(red, blue) > np.maximum(0.03, 0.12 * green)
    murky = (green > 0.45) & (red > 0.85 * green) & (blue > 0.72 * green)  # thin ink over tissue
    return coloured & ~murky & (green > 0.03) & (red < bluest * green) & (blue < 1.6 * green)


def _classify(rgb: np.ndarray, glass: np.ndarray) -> np.ndarray:
    red, green, blue = (_DENSITY[rgb[..., c]] - glass[c] for c in range(3))
    stained = _stain_coloured(red, green, blue)
    if not stained.any():
        return stained
    # Blue ink can have haematoxylin's hue, but it is darker or smoother than any crowd of nuclei.
    smooth = _spread(green) < 0.06 * green
    blue_ink = (red > 0.97 * green) & (blue < 0.55 * green) & (smooth | (green > 1.4))
    royal_blue_ink = (red > 0.82 * green) & (blue < 0.35 * green) & smooth
    red_ink = (green > 1) & (blue > 0.85 * green) & (red < 0.25 * green) & smooth
    ink = (np.maximum(red, green) > 0.3) & (blue_ink | royal_blue_ink | red_ink | ~stained)
    strokes = _grow(_shrink(ink, 3), 7)  # with their blurred rims, and without lone specks
    # Closing takes in fat cells, small lumens and clefts.
    return _shrink(_grow(stained & ~strokes, 7), 7) & ~strokes


def _glass_colour(rgb: np.ndarray) -> np.ndarray:
    """The brightest even, nearly neutral colour that is common; white if there is none."""
    step, (height, width) = max(1, round((rgb.size / 3 / 250_000) ** 0.5)), rgb.shape[:2]
    here, *around = (
        rgb[y : height - 3 + y : step, x : width - 3 + x : step].reshape(-1, 3).astype(np.int16)
        for y, x in ((0, 0), (1, 1), (0, 3), (3, 0), (3, 2))
        if min(height, width) > 3 or (y, x) == (0, 0)
    )
    even = np.all([np.abs(here - beside).max(axis=1, initial=0) <= 2 for beside in around], axis=0)
    pale = here[even & (here.min(axis=1) >= 140) & (np.ptp(here, axis=1) <= 32)]
    # Pure white may be the unscanned area, which can be most of the frame.
    least = max(0.05 * np.count_nonzero(here.min(axis=1) < 254), 0.002 * len(here), 8)
    common = []
    while len(pale) > least:
        bins = (pale // 4) @ np.array([64 * 64, 64, 1])
        colour = np.median(pale[bins == np.bincount(bins).argmax()], axis=0).astype(np.int16)
        near = np.abs(pale - colour).max(axis=1) <= 4
        if near.sum() <= least:
            break
        common.append(colour)
        pale = pale[~near]
    # Beside a faintly tinted colour, pure white is the unscanned area and not the glass.
    faint = [colour for colour in common if colour.min() < 253 and np.ptp(colour) <= 20]
    return max(faint or common, key=lambda colour: colour.sum(), default=np.full(3, 255))


def _refuse_dark_field(rgb: np.ndarray) -> None:
    step = max(1, max(rgb.shape) // 512)
    darkest = rgb[:-1:step, :-1:step].min(axis=2)  # the last row and column hold white padding
    if darkest.size and np.median(darkest) < 25 and np.mean(darkest > 100) < 0.02:
        raise SlideError(
            "Its background is black, as in a fluorescence or dark-field scan. "
            "Give a brightfield H&E slide."
        )


def _spread(values: np.ndarray) -> np.ndarray:
    return ndimage.maximum_filter(values, 3) - ndimage.minimum_filter(values, 3)


def _grow(mask: np.ndarray, size: int) -> np.ndarray:
    return ndimage.maximum_filter(mask, size)


def _shrink(mask: np.ndarray, size: int) -> np.ndarray:
    return ndimage.minimum_filter(mask, size)
