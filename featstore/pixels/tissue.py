"""Tells tissue from glass and ink, whatever the stain.

The network decides, the pixels' own colours place the rim, and `fat.py` adds the palest fat.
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

TISSUE_RULE = 2
"""Goes up whenever the same slide would get other locations."""

MASK_MPP = 16

_SHRINK = segmenter.SEGMENTER_MPP // MASK_MPP
_MARGIN = _SHRINK * (segmenter.REACH + 3 * segmenter.STRIDE)  # with the filters after it
_TISSUE, _INK, _MAYBE_INK = map(np.uint8, (1, 2, 4))  # bits
_MAYBE_ODDS = -2
_LEAST_INK = 150  # of the network's pixels in a stroke, so 0.15 mm²
_STROKE_LENGTH = 6  # in widths; deep red tissue that is taken for ink is stouter
_FILM_ODDS = 1.5  # in log odds, against tissue


class Masks(NamedTuple):
    """(H, W) bool each, at `MASK_MPP`. Tissue under ink counts as ink."""

    tissue: np.ndarray
    ink: np.ndarray


def find_tissue(rgb: np.ndarray, glass: np.ndarray, by_colour: np.ndarray) -> Masks:
    """From an (H, W, 3) uint8 slide at `MASK_MPP`, its glass's colour and its `colour_mask`."""
    classes = in_blocks(partial(_classify, glass=DENSITY[glass]), _MARGIN, rgb, by_colour)
    ink = (classes & _INK > 0) | _whole_strokes(classes)
    tissue = (classes & _TISSUE > 0) & ~ink
    return Masks(tissue | pale_fat(rgb, glass, tissue, ink), ink)


def _whole_strokes(classes: np.ndarray) -> np.ndarray:
    """Pink and violet pen pass for ink only in parts. The rest follows if the whole is slender."""
    coarse = classes[::_SHRINK, ::_SHRINK]
    strokes, count = ndimage.label(coarse & _MAYBE_INK)
    found = np.bincount(strokes[coarse & _INK > 0], minlength=count + 1)
    whole = np.zeros(coarse.shape, bool)
    for number, box in enumerate(ndimage.find_objects(strokes), 1):
        if found[number] >= _LEAST_INK:
            own = strokes[box] == number
            width = 2 * ndimage.distance_transform_edt(np.pad(own, 1)).max()
            if own.sum() >= _STROKE_LENGTH * width**2:
                whole[box] |= own
    return whole.repeat(_SHRINK, 0).repeat(_SHRINK, 1)[: len(classes), : classes.shape[1]]


def _classify(rgb: np.ndarray, by_colour: np.ndarray, glass: np.ndarray) -> np.ndarray:
    density = DENSITY[np.asarray(Image.fromarray(rgb).reduce(_SHRINK))] - glass
    if np.abs(density).max() < 0.02:  # bare or unscanned, as most of some frames are
        return np.zeros(by_colour.shape, np.uint8)

    def enlarged(values: np.ndarray) -> np.ndarray:
        picture = Image.fromarray(values.astype(np.float32))
        fine = picture.resize((_SHRINK * picture.width, _SHRINK * picture.height))
        return np.asarray(fine)[: len(rgb), : rgb.shape[1]]

    bare, stained, inked = segmenter.class_scores(density)
    restored = _amid_yellow(density) & (inked > stained)
    stained[restored], inked[restored] = inked[restored], stained[restored]
    ink_odds = inked - np.maximum(bare, stained)
    beside_ink = ndimage.maximum_filter(ink_odds > 2, 41)
    # What has a stain's colour needs more proof, unless it lies beside certain ink.
    he_coloured = by_colour[::_SHRINK, ::_SHRINK]
    ink = enlarged(ink_odds + np.where(beside_ink, 1, -0.75 * he_coloured)) > 0
    found = enlarged(stained - bare - _FILM_ODDS * _is_like_film(density)) > 0
    found &= ~ink
    # Those outlines are soft. The pixels' own colours place the rim.
    red, green, blue = (DENSITY[rgb[..., c]] - glass[c] for c in range(3))
    has_stain = (green > 0.04) & (np.maximum(np.abs(green - red), np.abs(green - blue)) > 0.025)
    tissue = found & (has_stain | ndimage.minimum_filter(found, 7))
    tissue |= by_colour & ndimage.maximum_filter(found, 11)
    maybe = ndimage.grey_opening(ndimage.minimum_filter(enlarged(ink_odds) > _MAYBE_ODDS, 5), 5)
    return _TISSUE * tissue | _INK * ink | _MAYBE_INK * (maybe | ink)


def _amid_yellow(density: np.ndarray) -> np.ndarray:
    """MSB and van Gieson's stain are as vivid as a yellow or orange pen, but far less even."""
    red, green, blue = np.moveaxis(density, -1, 0)
    yellow = (blue > 0.6) & (blue > 2.5 * green) & (red < green)
    if not yellow.any():
        return yellow
    uneven = yellow & (np.abs(blue - ndimage.median_filter(blue, 3)) > 0.04 * blue)
    some, grainy = (ndimage.uniform_filter(m.astype(np.float32), 21) for m in (yellow, uneven))
    return (some > 0.05) & (grainy > 0.3 * some)


def _is_like_film(density: np.ndarray) -> np.ndarray:
    """Even, with little colour, like film or a shadow. Fat that is as dark has more grain."""
    red, green, blue = (ndimage.uniform_filter(density[..., c], 3) for c in range(3))
    grain = ndimage.uniform_filter(np.abs(density[..., 1] - green), 3)
    colour = np.maximum(np.abs(green - red), np.abs(green - blue))
    bluish = red > 1.1 * green  # as a faint counterstain is
    dull = colour < np.minimum(0.04, 0.6 * green)
    return (grain < 0.1 * green) & dull & ~bluish
