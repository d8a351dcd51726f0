"""Which rows of a slide are used, on each of its grids."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from featstore.store import StoredSlide
from featstore.store.regions import TISSUE, rows_in_region
from featstore.store.set_names import ordered_sets

SetGroup = tuple[str, ...]
"""Feature sets whose rows lie on one grid."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The ascending positions of the chosen rows on each grid."""

    grids: Mapping[SetGroup, np.ndarray]

    def __len__(self) -> int:
        """The locations of the densest grid."""
        return max(map(len, self.grids.values()), default=0)

    @property
    def sets(self) -> list[str]:
        return ordered_sets(name for sets in self.grids for name in sets)

    def of(self, name: str) -> np.ndarray:
        return next(rows for sets, rows in self.grids.items() if name in sets)


def grids_of(slide: StoredSlide, sets: Iterable[str]) -> dict[SetGroup, StoredSlide]:
    """The slide as seen on each grid that these sets lie on, the sparsest first."""
    groups = defaultdict(list)
    for name in sets:
        groups[slide.record.grid_of(name)].append(name)
    views = {tuple(own): slide.on_grid_of(own[0]) for own in groups.values()}
    return dict(sorted(views.items(), key=lambda entry: len(entry[1])))


def why_incomplete(slide: StoredSlide, sets: Iterable[str]) -> str | None:
    """The reason to leave the slide out, if it lacks any of these sets."""
    missing = [name for name in sets if name not in slide.record.arrays]
    return f"no {', '.join(missing)} features" if missing else None


def select_rows(
    slide: StoredSlide, sets: Iterable[str], region: str, min_fraction: float
) -> Selection | str:
    """The slide's rows in the region, or the reason why it has none."""
    grids = {}
    for group, view in grids_of(slide, sets).items():
        inside = rows_in_region(view, region, min_fraction)
        if inside is None:
            return "extracted with --regions-only" if region == TISSUE else f"no {region!r} outline"
        if not inside.any():
            return f"no location inside its {region!r} outline"
        grids[group] = np.flatnonzero(inside)
    return Selection(grids)
