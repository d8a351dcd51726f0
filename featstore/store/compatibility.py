"""Choosing among the feature sets of a store or model, and whether two hold the same features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from featstore.errors import FeatureSpaceError, SettingsError, UnknownNameError
from featstore.store.set_names import SetChoice, matching_sets, ordered_sets, scale_of
from featstore.store.space import PROBE_COSINE, FeatureSpace, lowest_cosine
from featstore.units import ScaleChoice, ordered_scales


class HasFeatures(Protocol):
    """A store or a model."""

    @property
    def name(self) -> str: ...
    @property
    def space(self) -> FeatureSpace: ...
    @property
    def probe(self) -> Mapping[str, np.ndarray]: ...


def choose_sets(
    owner: HasFeatures, sets: SetChoice | None = None, scales: ScaleChoice | None = None
) -> list[str]:
    """All its feature sets, or those named in `sets` that are at one of `scales`.

    Either may be a list, or text with commas.
    """
    known = chosen = owner.space.names
    if sets is not None:
        typed = sets.replace(",", " ").split() if isinstance(sets, str) else sets
        found = {
            t: matching_sets(t, known) for t in (typed if isinstance(typed, Iterable) else [typed])
        }
        if not found or not all(found.values()):
            unknown = ", ".join(str(name) for name, own in found.items() if not own) or "none"
            raise SettingsError(
                f"{owner.name} has the feature sets {', '.join(known)}. "
                f"Choose among them, not {unknown}."
            )
        chosen = ordered_sets(name for own in found.values() for name in own)
    if scales is None:
        return chosen
    wanted, had = ordered_scales(scales), ordered_scales(map(scale_of, chosen))
    if not wanted or set(wanted) - set(had):
        raise SettingsError(
            f"{owner.name} has the scales {', '.join(had)}. Choose among them, "
            f"not {', '.join(wanted) or 'none'}."
        )
    return [name for name in chosen if scale_of(name) in wanted]


def one_set(space: FeatureSpace, typed: str | float, whose: str) -> str:
    """The feature set that a name or a magnification means."""
    if len(found := matching_sets(typed, space.sets)) != 1:
        problem = f"several {typed} feature sets" if found else f"no {typed} features"
        raise UnknownNameError(f"{whose} has {problem}. Choose one of {', '.join(space.names)}.")
    return found[0]


def probe_cosines(owner: HasFeatures, probe: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Per set of `probe`, its lowest cosine with the owner's; -1 if that has other images."""
    stored = owner.probe
    comparable = {
        name for name in probe if name in stored and stored[name].shape == probe[name].shape
    }
    return {
        name: lowest_cosine(stored[name], rows) if name in comparable else -1.0
        for name, rows in probe.items()
    }


def require_probe(
    owner: HasFeatures, probe: Mapping[str, np.ndarray], who: str, advice: str
) -> None:
    for name, cosine in probe_cosines(owner, probe).items():
        if cosine < PROBE_COSINE:
            detail = f"cosine {cosine:.5f}, below {PROBE_COSINE}" if cosine > -1 else "other images"
            raise FeatureSpaceError(
                f"{who} does not reproduce the features of {owner.name}: they state the same "
                f"recipe, but their probes disagree at {name} ({detail}). {advice}"
            )


def require_same_features(owner: HasFeatures, other: HasFeatures, sets: Sequence[str]) -> None:
    """Refuse features whose recipe or probe is not that of `owner`."""
    again = f"Extract the slides again with `--like {owner.name}`"
    if all(recipe.pixel_rule is None for recipe in owner.space.sets.values()):
        again = "Compute the features again with the same settings"
    advice = f"{again}, or choose shared --sets or --scales."
    owner.space.require_same(other.space, names=(owner.name, other.name), advice=advice, sets=sets)
    ours, theirs = owner.probe, other.probe
    probed = (name for name in sets if name in ours or name in theirs)
    require_probe(owner, {n: theirs.get(n, np.empty(0)) for n in probed}, other.name, f"{again}.")
