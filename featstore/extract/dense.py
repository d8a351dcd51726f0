"""`--dense`: lays out one slide's tiles for all dense sets, so that its pixels are read once."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from torch import Tensor

from featstore.encoders.encoder import Stage
from featstore.extract.tiling import Tile, plan_tiles, receptive_fields
from featstore.pixels.patches import PatchCutter, Region, View
from featstore.pixels.survey import Survey
from featstore.resources import release_freed_memory

CPU_TILE, GPU_TILE = 448, 896
"""Pixels a side. No row depends on them: a CPU wants a tile in its cache, and a GPU few calls."""

_BAND = 14_336  # canvas pixels: a slide is swept in bands, so what is held does not grow with it
_SWATH = 4  # rows of tiles, taken along diagonals so that a tile seldom waits for its neighbour
_TILES_PER_TRIM = 32


class Work(NamedTuple):
    """A tile of the set `name`, which gives these rows of the centres."""

    name: str
    rows: np.ndarray
    tile: Tile


def sweep(
    stages: Mapping[str, Sequence[Stage]],
    cutter: PatchCutter,
    survey: Survey,
    centers: np.ndarray,
    side: int,
    kept: np.ndarray,
) -> Generator[tuple[Work, Tensor], None, None]:
    """Tiles with their pixels, in the order in which they must start.

    `centers` is (N, 2) microns. `kept` is cleared for those whose rows see damaged pixels.
    """
    views = {name: cutter.views[name] for name in stages}
    for band in _bands(centers * next(iter(views.values())).split):
        work, fields = [], []
        for name, view in views.items():
            windows = _windows(centers[band], view)
            fields.append(receptive_fields(stages[name], windows) * view.reduction)
            work += [Work(name, band[t.rows], t) for t in plan_tiles(stages[name], windows, side)]
        work.sort(key=lambda own: _turn(own.tile, views[own.name], side))
        regions = [Region(views[own.name], own.tile.pixels) for own in work]
        damage = set()
        with closing(cutter.regions(survey, regions)) as read:
            for number, (own, (pixels, damaged)) in enumerate(zip(work, read, strict=True), 1):
                if not number % _TILES_PER_TRIM:
                    release_freed_memory()
                damage.update(damaged)
                yield own, pixels
        for box in damage:
            for field in fields:
                kept[band[((field[:, 2:] > box[:2]) & (field[:, :2] < box[2:])).all(1)]] = False


def _bands(points: np.ndarray) -> list[np.ndarray]:
    """The numbers of the points, in as few bands of equal width as will do."""
    if not len(points):
        return []
    x = points[:, 0] - points[:, 0].min()
    width = x.max() + 1
    bands = x * -(-width // _BAND) // width
    return [np.flatnonzero(bands == band) for band in np.unique(bands)]


def _windows(centers: np.ndarray, view: View) -> np.ndarray:
    """(N, 4) boxes in the view's pixels."""
    corners = centers * view.split // view.reduction - view.side // 2
    return np.hstack([corners, corners + view.side])


def _turn(tile: Tile, view: View, side: int) -> tuple[int, int]:
    """By the far corner on the canvas, so that all scales move over the slide together."""
    right, bottom = ((place + 1) * side * view.reduction for place in tile.place)
    return (bottom - 1) // (_SWATH * side), right + bottom
