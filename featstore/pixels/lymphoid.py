"""Dense lymphoid tissue, which is as dark, smooth and purple as pen. Only its shape differs."""

import numpy as np
from scipy import ndimage

from featstore.pixels.glass import DENSITY

_STEP = 4  # shapes are judged on every fourth pixel
_STROKE_LENGTH = 5  # in widths
_WIDEST_PEN_UM = 2000
_CURVED = 1.4  # a loop's length over the diagonal of its box
_MARKED_TISSUE = 3  # a straight stroke marks tissue of this many times its area; a core does not
_OTHER_INK = 0.2  # with more beside it than this share of its area, it is that pen over tissue


def dense_purple(
    rgb: np.ndarray, glass: np.ndarray, tissue: np.ndarray, ink: np.ndarray, mpp: float
) -> np.ndarray:
    """(H, W) bool: what has the colour of packed nuclei, and is no stroke of a pen."""
    red, green, blue = np.moveaxis(DENSITY[rgb[::_STEP, ::_STEP]] - DENSITY[glass], -1, 0)
    purple = (green > 0.6) & (red > 0.3 * green) & (red < 0.85 * green) & (blue < 0.62 * green)
    if not purple.any():
        return np.zeros(ink.shape, bool)
    purple |= ndimage.binary_closing(purple)
    areas, count = ndimage.label(purple)
    sizes = np.bincount(areas.ravel())[1:]
    depths = ndimage.distance_transform_edt(purple)[purple]
    widths = 2 * np.asarray(ndimage.maximum(depths, areas[purple], np.arange(1, count + 1)))
    lengths = sizes / widths
    boxes = ndimage.find_objects(areas)
    diagonals = np.array([np.hypot(y.stop - y.start, x.stop - x.start) for y, x in boxes])
    other_tissue = np.count_nonzero(tissue[::_STEP, ::_STEP] & ~purple)
    marks = (lengths > _CURVED * diagonals) | (other_tissue > _MARKED_TISSUE * sizes)
    other_ink = ink[::_STEP, ::_STEP] & ~ndimage.maximum_filter(purple, 3)
    beside = np.bincount(ndimage.maximum_filter(areas, 7)[other_ink], minlength=count + 1)[1:]
    is_pen = (marks & (lengths >= _STROKE_LENGTH * widths)) | (beside > _OTHER_INK * sizes)
    is_pen &= widths * _STEP * mpp <= _WIDEST_PEN_UM
    pen = np.append(False, is_pen)[areas]
    found = ndimage.maximum_filter(purple & ~pen, 3) & ~pen
    return found.repeat(_STEP, 0).repeat(_STEP, 1)[: len(ink), : ink.shape[1]]
