"""Where things lie on the viewer's map, whose unit is a square pixel of the slide's level 0."""

import math

import numpy as np
import shapely
from shapely.geometry import mapping, shape

from featstore.store import StoredSlide
from featstore_heads.report.heatmap import cell_size

_LAID_OUT = 256.0  # the step between rows that have no positions


def unit_mpp(slide: StoredSlide) -> float | None:
    """The microns in one unit, if known."""
    return None if np.isnan(slide.mpp).any() else float(slide.mpp.min())


def stretch(slide: StoredSlide) -> np.ndarray:
    """(2,) units per level-0 pixel: 1, unless the scanner's pixels are not square."""
    return np.nan_to_num(slide.mpp / slide.mpp.min(), nan=1)


def places(slide: StoredSlide, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 2) centres of a set's locations, and the (2,) size of the cell around each.

    Rows that were imported without coordinates are laid out in reading order.
    """
    view = slide.on_grid_of(name)
    if not view.has_positions:
        down, across = np.divmod(np.arange(len(view)), max(1, math.ceil(len(view) ** 0.5)))
        return (np.column_stack([across, down]) + 0.5) * _LAID_OUT, np.full(2, _LAID_OUT)
    centers = view.centers
    return centers * stretch(slide), cell_size(view, centers) * stretch(slide)


def slide_size(slide: StoredSlide) -> np.ndarray:
    """(2,) width and height; 0 if unknown."""
    geometry = slide.record.geometry
    return np.array((geometry and geometry.size) or (0, 0)) * stretch(slide)


def extents(slide: StoredSlide) -> tuple[list[float], list[float]]:
    """The size of the map, and the left, top, right and bottom of the slide's locations."""
    size = slide_size(slide)
    low, high = np.zeros(2), size.clip(1)
    if slide.feature_sets:
        centers, cell = places(slide, slide.feature_sets[0])
        low, high = centers.min(axis=0) - cell / 2, centers.max(axis=0) + cell / 2
    return (size if size.all() else high.clip(1)).tolist(), [*low.tolist(), *high.tolist()]


def row_at(slide: StoredSlide, name: str, point: np.ndarray) -> int | None:
    """The set's location whose cell holds the point."""
    centers, cell = places(slide, name)
    offsets = (np.abs(centers - point) / cell).max(axis=1)
    row = int(offsets.argmin())
    return row if offsets[row] <= 0.5001 else None


def outlines(slide: StoredSlide) -> list[dict[str, object]]:
    """As GeoJSON features."""
    scale = stretch(slide)
    return [
        {
            "type": "Feature",
            "properties": {"name": outline.name},
            "geometry": mapping(shapely.transform(shape(outline.geometry), lambda xy: xy * scale)),
        }
        for outline in slide.outlines
    ]
