"""The rows to score in each slide, and why the other slides have none."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from featstore.errors import DamagedStoreError
from featstore.store import StoredSlide
from featstore.store.regions import TISSUE
from featstore_heads.data.selection import Selection, select_rows, why_incomplete
from featstore_heads.model import Manifest
from featstore_heads.settings import AUTO


@dataclass(frozen=True)
class ChosenRows:
    """By slide: its `rows`, or that it lacks a feature set, lacks the region or is damaged."""

    rows: dict[str, Selection] = field(default_factory=dict)
    incomplete: dict[str, str] = field(default_factory=dict)
    without_region: dict[str, str] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)


def choose_rows(
    slides: Iterable[StoredSlide], manifest: Manifest, rule: str, min_fraction: float | None = None
) -> ChosenRows:
    """With the rule `auto` they are all the tissue, in which the detector then finds the region."""
    chosen, region = ChosenRows(), TISSUE if rule == AUTO else rule
    if min_fraction is None:
        min_fraction = manifest.settings.min_region_fraction
    for slide in slides:
        if why := why_incomplete(slide, manifest.sets):
            chosen.incomplete[slide.id] = why
            continue
        try:
            rows = select_rows(slide, manifest.sets, region, min_fraction)
        except DamagedStoreError as error:
            chosen.damaged[slide.id] = str(error)
            continue
        if isinstance(rows, str):
            chosen.without_region[slide.id] = rows
        else:
            chosen.rows[slide.id] = rows
    return chosen
