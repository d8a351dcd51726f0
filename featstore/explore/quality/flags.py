"""Which slides need a look, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from featstore.explore.quality.profiles import Profile
from featstore.identity.copies import find_copies
from featstore.identity.keys import Keys
from featstore.store import Store
from featstore.text import some

FEW_SLIDES, FEW_FOR_OUTLIERS = 3, 8
"""With fewer slides than these, the cohort is no measure of stain and sharpness, or of features."""

_FADED = 0.45
_BLUR_FLOOR = 0.16  # the noise of a JPEG keeps a blurred scan's sharpness about this high
_BLURRED, _BLURRED_MOST, _BLURRED_SHARE = 0.4, 0.8, 1 / 3
_INKED_SHARE = 0.02
_OUTLIER_RATIO, _OUTLIER_DEVIATIONS = 1.5, 4.0
_NEIGHBOURS = 5


class Flag(NamedTuple):
    slide: str
    name: str
    reason: str


def store_flags(store: Store, name: str, damage: Mapping[str, str]) -> Iterator[Flag]:
    """Slides that are not in the store whole."""
    yield from (Flag(slide, "damaged", why) for slide, why in damage.items())
    yield from (Flag(slide, "failed", why) for slide, why in store.failures().items())
    for record in store.records(damage={}):
        if not record.rows:
            yield Flag(record.id, "empty", "No tissue was found.")
        elif name not in record.arrays:
            yield Flag(record.id, "incomplete", f"It has no {name} features.")
        if record.dropped:
            why = f"{record.dropped:,} of its locations touch a part that cannot be decoded."
            yield Flag(record.id, "corrupt", why)


def duplicates(profiles: Sequence[Profile], name: str) -> list[list[str]]:
    """Groups of slides that are one file, or that have the same rows."""
    groups = defaultdict(list)
    slides = [profile.slide for profile in profiles]
    for slide, first in zip(slides, find_copies(slides, [name], Keys()), strict=True):
        groups[first].append(slide.id)
    return [group for group in groups.values() if len(group) > 1]


def duplicate_flags(groups: Sequence[Sequence[str]]) -> Iterator[Flag]:
    for group in groups:
        for slide in group:
            others = some(other for other in group if other != slide)
            yield Flag(slide, "duplicate", f"It is the same slide as {others}.")


def picture_flags(profiles: Sequence[Profile]) -> Iterator[Flag]:
    """Stain and sharpness differ between labs and tissues, so the median slide is the measure."""
    stains = {p.slide.id: p.stain for p in profiles if p.stain is not None}
    if len(stains) >= FEW_SLIDES:
        usual = float(np.median(list(stains.values())))
        for slide, stain in stains.items():
            if stain < _FADED * usual:
                why = f"Its stain is {stain / usual:.0%} as dense as the median slide's."
                yield Flag(slide, "faded", why)
    sharpness = {p.slide.id: p.sharpness for p in profiles if p.sharpness is not None}
    if len(sharpness) >= FEW_SLIDES:
        usual = float(np.median([np.median(values) for values in sharpness.values()]))
        limit = min(_BLURRED_MOST * usual, _BLUR_FLOOR + _BLURRED * (usual - _BLUR_FLOOR))
        for slide, values in sharpness.items():
            if (share := float(np.mean(values < limit))) >= _BLURRED_SHARE:
                why = f"{share:.0%} of its locations have a sharpness under {limit:.2f}"
                yield Flag(slide, "blurred", f"{why}; the median slide has {usual:.2f}.")
    for profile in profiles:
        if profile.ink is not None and profile.ink >= _INKED_SHARE:
            why = f"{profile.ink:.0%} of the locations that were kept border on ink."
            yield Flag(profile.slide.id, "inked", why)


def isolation(profiles: Sequence[Profile], copies: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each slide's distance to its fifth nearest, as a multiple of the median slide's.

    Twice the sampling error of a small slide is taken off, so that a biopsy is not an outlier
    for its size alone. Copies count once.
    """
    from sklearn.neighbors import NearestNeighbors

    original = {slide: group[0] for group in copies for slide in group[1:]}
    own = [profile for profile in profiles if profile.slide.id not in original]
    if len(own) < FEW_FOR_OUTLIERS:
        return {}
    means = np.stack([profile.mean for profile in own])
    finder = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(own) // 3))
    squares = finder.fit(means - means.mean(axis=0)).kneighbors()[0][:, -1] ** 2
    counts = np.array([profile.averaged for profile in own])
    noise = np.median([profile.variance for profile in own]) / counts
    distances = np.sqrt(np.maximum(squares - 2 * np.maximum(noise - np.median(noise), 0), 0))
    if not (usual := np.median(distances)):
        return {}
    found = {p.slide.id: float(far / usual) for p, far in zip(own, distances, strict=True)}
    return found | {slide: found[first] for slide, first in original.items()}


def outlier_flags(isolations: Mapping[str, float]) -> Iterator[Flag]:
    deviation = 1.4826 * np.median([abs(value - 1) for value in isolations.values()] or [0])
    for slide, value in isolations.items():
        if value > max(_OUTLIER_RATIO, 1 + _OUTLIER_DEVIATIONS * deviation):
            why = f"Its features are {value:.1f} times as far from its nearest slides as is usual."
            yield Flag(slide, "outlier", why)
