"""Which patches are kept, which are neighbours, and which meet in a batch. Pure functions."""

import numpy as np

from featstore.pixels.grid import spread_order
from featstore.units import CELL_UM

NONE = -1

_BLOCK = 3
_AROUND = [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]


def side_by_side(locations: np.ndarray, mpp: int, most: int) -> np.ndarray:
    """At most `most` of a 224 µm grid's (N, 2) locations, whose patches at `mpp` do not overlap.

    They are taken in blocks of 3 × 3 from all over the slide, so that a cap leaves neighbours.
    """
    if not len(locations):
        return locations
    cells = locations // CELL_UM
    phases = cells % mpp @ [1, mpp]
    kept = np.flatnonzero(phases == np.bincount(phases).argmax())
    blocks, members = np.unique(cells[kept] // (mpp * _BLOCK), axis=0, return_inverse=True)
    turns = np.argsort(spread_order(blocks))[members.ravel()]
    return locations[np.sort(kept[np.argsort(turns, kind="stable")[:most]])]


def neighbors_of(slides: np.ndarray, centers: np.ndarray, side_um: int) -> np.ndarray:
    """(N, 8): the patches of the same slide that lie one patch width away, or `NONE`."""
    places = np.column_stack([slides, centers]).tolist()
    numbers = {tuple(place): number for number, place in enumerate(places)}
    found = [
        [numbers.get((slide, x + dx * side_um, y + dy * side_um), NONE) for dx, dy in _AROUND]
        for slide, x, y in places
    ]
    return np.array(found, np.int64).reshape(-1, len(_AROUND))


def epoch_batches(count: int, batch: int, rng: np.random.Generator) -> np.ndarray:
    """(steps, batch): every number below `count`, shuffled. The first ones fill the last batch."""
    return np.resize(rng.permutation(count), (-(-count // batch), batch))


def with_neighbors(
    batches: np.ndarray, neighbors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each batch's first half, and then a random neighbour of each of those patches.

    Both are queries, so each one's key serves as the other's second positive, at no extra cost.
    A patch without neighbours stands in for its own.
    """
    first = batches[:, : batches.shape[1] // 2]
    around = neighbors[first]
    lots = np.where(around == NONE, -1, rng.random(around.shape))
    second = np.take_along_axis(around, lots.argmax(axis=2)[..., None], axis=2)[..., 0]
    return np.concatenate([first, np.where(second == NONE, first, second)], axis=1)
