"""Where the locations lie. Pure functions on arrays; positions are whole microns, as x, y."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from featstore.pixels.tissue import MASK_MPP
from featstore.slides.reader import Box
from featstore.units import CELL_UM, Microns

MIN_TISSUE = 0.3
"""The share of a location's 10× patch that must be tissue."""
MAX_INK = 0.15
"""The share of it that may be ink."""


def stride_um(overlap: float) -> Microns:
    """A multiple of 4 µm, so that every centre falls on a pixel's corner at all three scales."""
    return Microns(4 * round(CELL_UM * (1 - overlap) / 4))


def locations(
    mask: np.ndarray, size_um: tuple[float, float], stride: int, ink: np.ndarray | None = None
) -> np.ndarray:
    """(N, 2) centres on tissue, row by row. The grid's first patch starts at the slide's corner."""
    xs, ys = (np.arange(CELL_UM // 2, side, stride).astype(np.int64) for side in size_um)
    found = [np.empty((0, 2), np.int64)]
    for y in ys.tolist():
        kept = xs[_shares_in_row(mask, xs, y) >= MIN_TISSUE]
        if ink is not None and len(kept):
            kept = kept[_shares_in_row(ink, kept, y) <= MAX_INK]
        found.append(np.column_stack([kept, np.full_like(kept, y)]))
    return np.concatenate(found)


def shares(mask: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """(N,) the share of each centre's 10× patch that the mask covers."""
    found = np.zeros(len(centers))
    for y in np.unique(centers[:, 1]):
        row = centers[:, 1] == y
        found[row] = _shares_in_row(mask, centers[row, 0], y)
    return found


def _shares_in_row(mask: np.ndarray, xs: np.ndarray, y: int) -> np.ndarray:
    side, back = CELL_UM // MASK_MPP, (CELL_UM - MASK_MPP) // 2
    starts, top = (xs - back) // MASK_MPP, (y - back) // MASK_MPP
    running = np.concatenate([[0], mask[max(top, 0) : top + side].sum(axis=0).cumsum()])
    return (running.take(starts + side, mode="clip") - running.take(starts, mode="clip")) / side**2


def centers_within(box: Box, stride: int) -> Iterator[tuple[int, ...]]:
    """The grid's points inside a box, tissue or not."""
    x, y = (side + (CELL_UM // 2 - side) % stride for side in box[:2])
    return itertools.product(range(x, box.right, stride), range(y, box.bottom, stride))


def footprint(centers: np.ndarray, side: int) -> Box:
    """The smallest box that holds the patches around `centers`."""
    low, high = centers.min(axis=0) - side // 2, centers.max(axis=0) + side // 2
    return Box(*low.tolist(), *high.tolist())


def touching(centers: np.ndarray, side: int, boxes: Iterable[Box]) -> np.ndarray:
    """(N,) bool: whether the patch around each centre overlaps any of the boxes."""
    hit = np.zeros(len(centers), bool)
    for box in boxes:
        hit |= ((centers + side // 2 > box[:2]) & (centers - side // 2 < box[2:])).all(axis=1)
    return hit


def spread_order(points: np.ndarray) -> np.ndarray:
    """Indices of (N, 2) whole-number points in a shuffled order that hangs on their position alone.

    The first few are a fair sample, which hardly changes when other points come or go.
    """
    mixed = points[:, 0].astype(np.uint64) << np.uint64(32) | points[:, 1].astype(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03):
        mixed = (mixed + np.uint64(1)) * np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(29)
    return np.argsort(mixed, kind="stable")
