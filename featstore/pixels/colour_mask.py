"""Tissue rule 1: pixels with the colours of H&E. Every slide's stain is fitted on this mask.

A change here would change the stain fits, and so the rows, of slides that are already stored.
Haematoxylin and eosin both absorb green more than red or blue, however pale a section is.
"""

import numpy as np
from scipy import ndimage

from featstore.pixels.blocks import in_blocks
from featstore.pixels.glass import DENSITY

_MARGIN = 12  # wider than all the filters together


def colour_mask(rgb: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """(H, W) bool from an (H, W, 3) uint8 picture at `MASK_MPP`, and its glass's colour."""
    return in_blocks(lambda part: _classify(part, DENSITY[glass]), _MARGIN, rgb).view(bool)


def is_dirt(pixels: np.ndarray) -> np.ndarray:
    """(N,) bool from (N, 3) uint8: dark, and not the colour of a stain. Dust, ink or pigment."""
    red, green, blue = DENSITY[pixels.T]
    return (np.maximum(red, green) > 0.5) & ~_stain_coloured(red, green, blue, bluest=1.5)


def _stain_coloured(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, bluest: float = 1.25
) -> np.ndarray:
    """From optical densities. `bluest` is the most red that is absorbed for each unit of green."""
    coloured = green - np.minimum(red, blue) > np.maximum(0.03, 0.12 * green)
    murky = (green > 0.45) & (red > 0.85 * green) & (blue > 0.72 * green)  # thin ink over tissue
    return coloured & ~murky & (green > 0.03) & (red < bluest * green) & (blue < 1.6 * green)


def _classify(rgb: np.ndarray, glass: np.ndarray) -> np.ndarray:
    red, green, blue = (DENSITY[rgb[..., c]] - glass[c] for c in range(3))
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


def _spread(values: np.ndarray) -> np.ndarray:
    return ndimage.maximum_filter(values, 3) - ndimage.minimum_filter(values, 3)


def _grow(mask: np.ndarray, size: int) -> np.ndarray:
    return ndimage.maximum_filter(mask, size)


def _shrink(mask: np.ndarray, size: int) -> np.ndarray:
    return ndimage.minimum_filter(mask, size)
