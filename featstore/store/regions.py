"""Which rows of a slide lie in its outlined regions."""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from shapely.geometry import shape

from featstore.errors import FeatstoreError, SettingsError
from featstore.store.records import Outline
from featstore.store.slide import StoredSlide
from featstore.text import normalise, some

ANY = "any"
"""The region that is inside any outline, whatever its class."""
TISSUE = "tissue"
"""The region that holds every row."""
RESERVED_NAMES = (ANY, TISSUE, "auto")
"""What `--region` means by these is not a class, so no class may have such a name."""

_FEW_VERTICES = 256
_ROUNDING = 1e-9  # so that a patch wholly inside passes a fraction of 1


class RegionError(FeatstoreError):
    """The slides do not have the region that was asked for."""


def region_names(slide: StoredSlide) -> list[str]:
    """The classes that are outlined on a slide, sorted."""
    return _distinct(outline.name for outline in slide.outlines)


def resolve_region(slides: Iterable[StoredSlide], region: str | None) -> str:
    """The region's name as the slides spell it. Only slides without outlines need no choice."""
    if region is not None and normalise(region) == TISSUE:
        return TISSUE
    names = _distinct(name for slide in slides for name in region_names(slide))
    choices = (
        f"Give --region with one of the outlined classes ({some(names, 30)}), "
        f"`{ANY}` for the inside of any outline, or `{TISSUE}` for all tissue."
    )
    if region is None:
        if names:
            raise SettingsError(f"The slides have outlines, so choose the rows to use. {choices}")
        return TISSUE
    if not names:
        raise RegionError(
            f"No slide has outlines, so there is no region {region!r}. "
            f"Add them with `featstore annotate`, or give --region {TISSUE}."
        )
    known = {normalise(name): name for name in [*names, ANY]}
    if normalise(region) not in known:
        raise RegionError(f"No slide has a region named {region!r}. {choices}")
    return known[normalise(region)]


def rows_in_region(slide: StoredSlide, region: str, min_fraction: float = 0.0) -> np.ndarray | None:
    """(N,) bool: the rows whose centre is in the region, or `None` if the slide lacks the region.

    At least `min_fraction` of a row's patch at the finest scale must be inside too.
    """
    if not 0 <= min_fraction <= 1:
        raise SettingsError(f"--min-region-fraction must be from 0 to 1, not {min_fraction}.")
    key = normalise(region)
    if key == TISSUE:
        sampling = slide.sampling
        return None if sampling and sampling.regions else np.ones(len(slide), bool)
    outlines = [outline for outline in slide.outlines if key in (ANY, normalise(outline.name))]
    if not outlines:
        return None
    centers = slide.centers
    rows = inside(outlines, centers)
    if min_fraction and rows.any():
        slide.require_positions("--min-region-fraction", patch_size=True)
        half = slide.finest_side_um / 2 / slide.mpp
        area = shapely.union_all([shape(outline.geometry) for outline in outlines])
        rows[rows] = _covered(area, centers[rows], half) >= min_fraction - _ROUNDING
    return rows


def inside(outlines: Sequence[Outline], points: np.ndarray) -> np.ndarray:
    """(N,) bool: which of (N, 2) level-0 points are inside any outline, or on its edge."""
    found = np.zeros(len(points), bool)
    for outline in outlines:
        area = shape(outline.geometry)
        shapely.prepare(area)
        found |= shapely.intersects_xy(area, np.reshape(points, (-1, 2)))
    return found


def _distinct(names: Iterable[str]) -> list[str]:
    spellings = {normalise(name): name for name in sorted(set(names), reverse=True)}
    return [spellings[key] for key in sorted(spellings)]


def _covered(area: shapely.Geometry, centers: np.ndarray, half: np.ndarray) -> np.ndarray:
    """(N,) the fraction of each patch that `area` covers. `half` is half a patch's sides.

    The patches are halved again and again, so that each meets only the vertices near it.
    """
    low, high = centers.min(axis=0) - half, centers.max(axis=0) + half
    parts = shapely.get_parts(shapely.intersection(area, shapely.box(*low, *high)))
    near = shapely.multipolygons(parts[shapely.area(parts) > 0])
    if near is None:
        return np.zeros(len(centers))
    if len(centers) == 1 or shapely.get_num_coordinates(near) <= _FEW_VERTICES:
        patches = shapely.box(*(centers - half).T, *(centers + half).T)
        return shapely.area(shapely.intersection(near, patches)) / shapely.area(patches)
    fractions = np.empty(len(centers))
    for side in np.array_split(np.argsort(centers[:, np.argmax(high - low)]), 2):
        fractions[side] = _covered(near, centers[side], half)
    return fractions
