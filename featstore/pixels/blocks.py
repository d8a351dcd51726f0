"""Filters pictures block by block, so that memory does not grow with the slide."""

from collections.abc import Callable

import numpy as np

from featstore.slides.reader import Box

_BLOCK = 1024


def in_blocks(label: Callable[..., np.ndarray], margin: int, *pictures: np.ndarray) -> np.ndarray:
    """(H, W) uint8. `label` gets the same part of each picture, and looks `margin` pixels far."""
    whole = Box(0, 0, *pictures[0].shape[1::-1])
    result = np.zeros(whole.shape, np.uint8)
    for block in whole.split(_BLOCK, _BLOCK):
        left, top, right, bottom = block
        wide = Box(left - margin, top - margin, right + margin, bottom + margin) & whole
        assert wide is not None
        parts = (picture[wide.within(whole)] for picture in pictures)
        result[block.within(whole)] = label(*parts)[block.within(wide)]
    return result
