"""Whether two stores or models hold features that can be used together."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from featstore.errors import FeatureSpaceError, SettingsError
from featstore.store.space import (
    PROBE_COSINE,
    FeatureSpace,
    ScaleChoice,
    lowest_cosine,
    ordered_scales,
)


class HasFeatures(Protocol):
    """A store or a model."""

    @property
    def name(self) -> str: ...
    @property
    def space(self) -> FeatureSpace: ...
    @property
    def probe(self) -> Mapping[str, np.ndarray]: ...


def choose_scales(owner: HasFeatures, scales: ScaleChoice | None) -> list[str]:
    """All its scales, or those of them given as a list or as text such as `"5,10"`."""
    known = ordered_scales(owner.space.scales)
    if scales is None:
        return known
    chosen = ordered_scales(scales)
    if not chosen or set(chosen) - set(known):
        raise SettingsError(
            f"{owner.name} has the scales {', '.join(known)}. Choose among them, "
            f"not {', '.join(chosen) or 'none'}."
        )
    return chosen


def probe_cosine(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    """The lowest cosine between two probes; -1 if they are not of the same images."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return -1.0
    return lowest_cosine(ours, theirs)


def require_same_features(owner: HasFeatures, other: HasFeatures, scales: Sequence[str]) -> None:
    """Refuse features whose recipe or probe is not that of `owner`."""
    again = f"Extract the slides again with `--like {owner.name}`"
    if owner.space.pixel_rule is None:
        again = "Compute the features again with the same settings"
    owner.space.require_same(
        other.space,
        names=(owner.name, other.name),
        advice=f"{again}, or choose shared --scales.",
        scales=scales,
    )
    ours, theirs = owner.probe, other.probe
    for scale in (scale for scale in scales if scale in ours or scale in theirs):
        if (cosine := probe_cosine(ours.get(scale), theirs.get(scale))) < PROBE_COSINE:
            detail = f"cosine {cosine:.4f}, below {PROBE_COSINE}" if cosine > -1 else "other images"
            raise FeatureSpaceError(
                f"{owner.name} and {other.name} state the same recipe, but their probes disagree "
                f"at {scale} ({detail}), so the features were not computed alike. {again}."
            )
