"""GeoJSON does not say where it measures from. The tissue shows when the usual guess is wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from featstore.errors import SettingsError
from featstore.store.records import Geometry, Outline

ORIGINS = ("bounds", "image")
"""The corner of the scanned area, as in QuPath by default; or that of the whole image."""

_MORE_AREA, _MORE_BORDER = 0.3, 0.4  # shares by which one origin is clearly better
_SAME_AREA = 0.05
_SHORTEST_BORDER_UM = 1000  # a shorter one may follow the tissue's edge by chance
_EDGE_UM = 24
_PARTS, _POINTS = 200, 20


class Tissue(NamedTuple):
    """An (H, W) bool mask from the slide's top left corner, and its µm/px."""

    mask: np.ndarray
    mpp: float


def check_origin(origin: str | None) -> None:
    if origin is not None and origin not in ORIGINS:
        raise SettingsError(f"--annotation-origin is {' or '.join(ORIGINS)}, not {origin!r}.")


def better_fit(outlines: Sequence[Outline], geometry: Geometry, tissue: Tissue) -> str | None:
    """The evidence, if `outlines` clearly fit better as they are than shifted to the bounds."""
    parts = shapely.get_parts([shapely.geometry.shape(outline.geometry) for outline in outlines])
    parts = parts[np.argsort(-shapely.area(parts))[:_PARTS]]
    points, weights = _area_points(parts)
    if not weights.any():
        return None
    shifts = (geometry.bounds_origin, (0, 0))
    usual, other = (
        np.average(_on_tissue((points + shift) * geometry.mpp, tissue), weights=weights)
        for shift in shifts
    )
    if other > usual + _MORE_AREA:
        return f"{other:.0%} of its area is then on tissue, against {usual:.0%}"
    border = shapely.multilinestrings(shapely.get_rings(parts))
    if (
        other < max(usual - _SAME_AREA, 0.5)
        or border.length * geometry.mpp[0] < _SHORTEST_BORDER_UM
    ):
        return None
    along = shapely.line_interpolate_point(border, np.linspace(0, 1, _PARTS), normalized=True)
    points = shapely.get_coordinates(along)
    usual, other = (_on_edge((points + shift) * geometry.mpp, tissue).mean() for shift in shifts)
    if other > usual + _MORE_BORDER:
        return f"{other:.0%} of its border then follows the tissue's edge, against {usual:.0%}"
    return None


def _area_points(parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) points over the polygons, and the (N,) area inside them that each stands for."""
    shapely.prepare(parts)
    low, high = shapely.bounds(parts).reshape(-1, 2, 1, 2).swapaxes(0, 1)
    points = low + (high - low) * (np.indices((_POINTS, _POINTS)).reshape(2, -1).T + 0.5) / _POINTS
    inside = shapely.contains_xy(parts[:, None], points[..., 0], points[..., 1])
    return points.reshape(-1, 2), (inside * (high - low).prod(axis=2)).ravel()


def _on_edge(points_um: np.ndarray, tissue: Tissue) -> np.ndarray:
    steps = _EDGE_UM * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    around = np.array([_on_tissue(points_um + step, tissue) for step in steps])
    return np.asarray(around.any(axis=0) & ~around.all(axis=0))


def _on_tissue(points_um: np.ndarray, tissue: Tissue) -> np.ndarray:
    x, y = np.floor(points_um / tissue.mpp).astype(np.int64).T
    height, width = tissue.mask.shape
    within = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return within & tissue.mask[y.clip(0, height - 1), x.clip(0, width - 1)]
