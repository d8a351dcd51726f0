"""A fixed sample of a slide's tissue pixels, for fitting its stain."""

import numpy as np

from featstore.pixels.canvas import Canvas
from featstore.pixels.colour_mask import is_dirt
from featstore.pixels.grid import spread_order
from featstore.pixels.tissue import MASK_MPP
from featstore.slides.reader import Box

_WINDOWS = 64
_WINDOW = 6  # mask pixels a side


def tissue_pixels(canvas: Canvas, mask: np.ndarray) -> np.ndarray:
    """(N, 3) uint8 canvas pixels from windows all over the mask. The grid plays no part."""
    padded = np.pad(mask, [(0, -side % _WINDOW) for side in mask.shape])
    cells = padded.reshape(len(padded) // _WINDOW, _WINDOW, -1, _WINDOW).swapaxes(1, 2)
    corners = np.argwhere(cells.any(axis=(2, 3)))
    side = _WINDOW * MASK_MPP
    found = [np.empty((0, 3), np.uint8)]
    for row, column in sorted(corners[spread_order(corners)[:_WINDOWS]].tolist()):
        pixels = canvas.read(Box(column * side, row * side, (column + 1) * side, (row + 1) * side))
        if not pixels.damage:
            inside = cells[row, column].repeat(MASK_MPP // 2, 0).repeat(MASK_MPP // 2, 1)
            found.append(pixels.rgb[::2, ::2][inside])
    sample = np.concatenate(found)
    return sample[~is_dirt(sample)]  # a few black specks are enough to pass for a stain
