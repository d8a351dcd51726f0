"""Tells tissue from glass and ink, whatever the stain.

The network decides. Colour and fine detail shift its odds where it is unsure: between pale fat
and tinted film, and between blood and thin red ink. `lymphoid.py` then takes packed nuclei back
from the ink, and `fat.py` adds the palest fat.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from featstore.pixels import segmenter
from featstore.pixels.blocks import in_blocks
from featstore.pixels.fat import pale_fat
from featstore.pixels.glass import DENSITY
from featstore.pixels.lymphoid import dense_purple

TISSUE_RULE = 2
"""Goes up whenever the same slide would get other locations."""

MASK_MPP = 16

_SHRINK = segmenter.SEGMENTER_MPP // MASK_MPP
_MARGIN = _SHRINK * (segmenter.REACH + 2 * segmenter.STRIDE)  # with the filters after it
_TISSUE, _INK = 1, 2


class Masks(NamedTuple):
    """(H, W) bool each, at `MASK_MPP`. Tissue under ink counts as ink."""

    tissue: np.ndarray
    ink: np.ndarray


def find_tissue(rgb: np.ndarray, glass: np.ndarray, by_colour: np.ndarray) -> Masks:
    """From an (H, W, 3) uint8 slide at `MASK_MPP`, its glass's colour and its `colour_mask`."""
    classes = in_blocks(partial(_classify, glass=DENSITY[glass]), _MARGIN, rgb, by_colour)
    tissue, ink = classes == _TISSUE, classes == _INK
    nuclei = dense_purple(rgb, glass, tissue, ink, MASK_MPP)
    tissue, ink = tissue | (nuclei & (rgb[..., 1] < 0.9 * glass[1])), ink & ~nuclei
    return Masks(tissue | pale_fat(rgb, glass, tissue, ink), ink)


def _classify(rgb: np.ndarray, by_colour: np.ndarray, glass: np.ndarray) -> np.ndarray:
    density = DENSITY[np.asarray(Image.fromarray(rgb).reduce(_SHRINK))] - glass
    if np.abs(density).max() < 0.02:  # bare or unscanned, as most of some frames are
        return np.zeros(by_colour.shape, np.uint8)

    def enlarged(values: np.ndarray) -> np.ndarray:
        picture = Image.fromarray(values.astype(np.float32))
        fine = picture.resize((_SHRINK * picture.width, _SHRINK * picture.height))
        return np.asarray(fine)[: len(rgb), : rgb.shape[1]]

    bare, stained, inked = segmenter.class_scores(density)
    brown = _is_brown(density)  # the network takes solid DAB for black pen
    stained[brown] = np.maximum(stained, inked)[brown]
    inked[brown] = stained[brown] - 4
    he_coloured = by_colour[::_SHRINK, ::_SHRINK]
    ink_odds = inked - np.maximum(bare, stained)
    beside_ink = ndimage.maximum_filter(ink_odds > 2.5, 25)
    # What has a stain's colour needs more proof, unless it lies beside certain ink.
    ink = enlarged(ink_odds + np.where(beside_ink, 1, -1.5 * he_coloured)) > 0
    found = enlarged(_tissue_odds(stained - bare, density, he_coloured, ink_odds > 0)) > 0
    found &= ~ink
    # Those outlines are soft. The pixels' own colours place the rim.
    absorbs = DENSITY[rgb[..., 1]] > glass[1] + 0.04
    tissue = found & (absorbs | ndimage.minimum_filter(found, 7))
    tissue |= by_colour & ndimage.maximum_filter(found, 11)
    return np.where(ink, np.uint8(_INK), tissue)


def _is_brown(density: np.ndarray) -> np.ndarray:
    """Where the surroundings have the colour of DAB or melanin."""
    red, green, blue = (ndimage.uniform_filter(density[..., c], 7) for c in range(3))
    return (green > 0.15) & (blue > 1.22 * green) & (red < 0.9 * green) & (red > 0.45 * green)


def _tissue_odds(
    odds: np.ndarray, density: np.ndarray, he_coloured: np.ndarray, ink: np.ndarray
) -> np.ndarray:
    """Log odds against glass.

    Film, shadows and smears have little colour, and lack detail along the rows or along the
    columns. Fat is as pale, but has detail both ways. With more colour, tissue may be smooth.
    """
    fine = ndimage.uniform_filter(density[..., 1], 2)
    along, down = (np.abs(fine - ndimage.median_filter(fine, size)) for size in ((1, 7), (7, 1)))
    clear = ~ndimage.maximum_filter(ink, 3)
    red, green, blue = (ndimage.uniform_filter(density[..., c] * clear, 9) for c in range(3))
    detail = ndimage.uniform_filter(np.minimum(along, down).clip(max=0.02), 11)
    detail /= np.abs(green) + 0.03
    colour = np.maximum(np.abs(green - red), np.abs(green - blue))
    for_detail = np.interp(detail, (0.012, 0.024, 0.035), (-6, 0, 2))
    for_colour = np.interp(colour, (0.003, 0.007), (-4, 0))
    least = np.interp(colour, (0.03, 0.045, 0.08), (-10, 0, 2))
    odds = odds + np.maximum(for_detail + for_colour, least) + he_coloured
    # Dirt gathers along a coverslip's edge, and a pen leaves smudges.
    near_ink = ndimage.uniform_filter(ink.astype(np.float32), 35) > 0.05
    odds -= 8 * (near_ink & (2 * green - red - blue < 0.004 + 0.1 * green) & (colour < 0.08))
    # A pale pixel says little by itself, so it goes with those around it.
    unsure = (density[..., 1] < 0.15) & ~(he_coloured & (colour > 0.03) & (odds > 0))
    return np.where(unsure, ndimage.uniform_filter(odds.clip(-3, 3) * clear, 19), odds)
