"""What one run computes: an encoder and a stain normalisation for each feature set."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from featstore.encoders.encoder import Encoder
from featstore.encoders.loading import (
    NO_OVERRIDES,
    EncoderChoice,
    load_encoders,
    own_scale,
    short_name,
)
from featstore.encoders.resnet50.encoder import ResNet50
from featstore.encoders.resnet50.mixed import calibration_of
from featstore.encoders.resnet50.weights import DEFAULT_ENCODER
from featstore.encoders.settings import EncoderSettings
from featstore.errors import FeatureSpaceError, SettingsError
from featstore.pixels import settings
from featstore.pixels.canvas import PIXEL_RULE
from featstore.pixels.patches import View
from featstore.pixels.settings import NO_STAIN, PathLike, StainChoice
from featstore.store import FeatureSpace
from featstore.store.records import Pretraining
from featstore.store.set_names import prefix_of, scale_of, set_name
from featstore.store.space import Recipe
from featstore.text import Names, listed
from featstore.units import ScaleChoice, ordered_scales, scale_mpp

EncoderChoices = EncoderChoice | Sequence[EncoderChoice]
PRECISIONS = ("auto", "float32", "mixed", "int8")


@dataclass(frozen=True)
class Pipeline:
    """`encoders` is by feature set. All sets get the `stain`, except the `unstained` ones."""

    encoders: dict[str, Encoder]
    stain: StainChoice
    precision: str = "auto"
    unstained: frozenset[str] = frozenset()

    @property
    def sets(self) -> list[str]:
        return list(self.encoders)

    @property
    def scales(self) -> list[str]:
        return ordered_scales(map(scale_of, self.encoders))

    @property
    def pretraining(self) -> dict[str, Pretraining]:
        return {name: e.pretraining for name, e in self.encoders.items() if e.pretraining}

    @property
    def space(self) -> FeatureSpace:
        recipes = {
            name: _recipe(encoder, scale_of(name), self.stain_of(name), self.precision)
            for name, encoder in self.encoders.items()
        }
        return FeatureSpace(sets=recipes)

    @property
    def views(self) -> dict[str, View]:
        """By feature set. Sets with equal views share their patches."""
        recipes = self.space.sets.items()
        return {name: View(r.mpp, r.patch_px, self.stain_of(name)) for name, r in recipes}

    @property
    def could_be_dense(self) -> bool:
        patchwise = all(isinstance(e, ResNet50) and not e.dense for e in self.encoders.values())
        return patchwise and self.stain.method != "staintools"

    def stain_of(self, name: str) -> StainChoice:
        return NO_STAIN if name in self.unstained else self.stain

    def with_ranges(self, ranges: Mapping[str, dict[str, float] | None]) -> "Pipeline":
        encoders = {name: replace(e, int8_ranges=ranges[name]) for name, e in self.encoders.items()}
        return replace(self, encoders=encoders)


def _recipe(encoder: Encoder, scale: str, stain: StainChoice, precision: str) -> Recipe:
    pixels = {
        "pixel_rule": PIXEL_RULE,
        "stain": stain.method,
        "stain_target": stain.target,
        "numbers": "int8" if precision == "int8" else "float",
    }
    return encoder.recipe(scale_mpp(scale)).model_copy(update=pixels)


def encoder_choices(encoder: EncoderChoices | None) -> list[EncoderChoice]:
    if isinstance(encoder, str | os.PathLike | Mapping | nn.Module):
        return [encoder]
    return [*(encoder or ())]


def choose_pipeline(
    scales: ScaleChoice | None = None,
    encoder: EncoderChoices | None = None,
    stain: str | None = None,
    stain_target: PathLike | None = None,
    precision: str = "auto",
    *,
    names: Names = (),
    existing: FeatureSpace | None = None,
    add: bool = False,
    dense: bool = False,
    overrides: EncoderSettings = NO_OVERRIDES,
    trust_remote_code: bool = False,
) -> Pipeline:
    """From the options of `extract`. The sets are named to fit the `existing` ones of a store."""
    settings.require_one_of("precision", precision, PRECISIONS)
    choices, prefixes = encoder_choices(encoder) or [DEFAULT_ENCODER], listed(names)
    if len(prefixes) not in (0, len(choices)):
        raise SettingsError("Give one --name for each --encoder, each another, or give none.")
    asked = None if scales is None else settings.choose_scales(scales, settings.ALL_SCALES)
    loaded = [
        load_encoders(
            choice,
            asked or ordered_scales(own_scale(choice) or settings.SCALES),
            overrides,
            trust_remote_code=trust_remote_code,
        )
        for choice in choices
    ]
    trained = [e.pretraining for own in loaded for e in own.values() if e.pretraining]
    chosen = settings.stain_for(stain, stain_target, trained)
    if dense:
        loaded = [{scale: e.as_dense() for scale, e in own.items()} for own in loaded]
        precision = _dense_precision([e for own in loaded for e in own.values()], chosen, precision)
    by_default = stain is None and stain_target is None
    encoders: dict[str, Encoder] = {}
    for at, (choice, own) in enumerate(zip(choices, loaded, strict=True)):
        recipes = {
            scale: _recipe(
                e, scale, NO_STAIN if by_default and not e.normalised else chosen, precision
            )
            for scale, e in own.items()
        }
        candidates = prefixes[at : at + 1] or [*[""] * (len(choices) == 1), short_name(choice)]
        if dense and not prefixes:  # for a store that has patchwise sets under those names
            candidates.insert(1, "dense" if len(choices) == 1 else f"{candidates[0][:58]}-dense")
        prefix = _prefix(recipes, candidates, existing.sets if existing else {}, not prefixes, add)
        if any(prefix_of(name).casefold() == prefix.casefold() for name in encoders):
            raise SettingsError(f"Two encoders would be named {prefix}. Give each its own --name.")
        encoders |= {set_name(prefix, scale): e for scale, e in own.items()}
    unstained = frozenset(name for name, e in encoders.items() if by_default and not e.normalised)
    return Pipeline(
        encoders, NO_STAIN if unstained == {*encoders} else chosen, precision, unstained
    )


def _dense_precision(encoders: list[Encoder], stain: StainChoice, precision: str) -> str:
    """The only 8-bit arithmetic of a dense set is that of `mixed`."""
    if stain.method == "staintools":
        raise SettingsError(
            "StainTools fits each patch, and --dense has none. Use --stain vahadane."
        )
    if precision == "int8" and not all(calibration_of(e.digest) for e in encoders):
        raise SettingsError(
            "With --dense, only the default encoder runs in 8 bits. Leave out --precision int8."
        )
    return "mixed" if precision == "int8" else precision


def _prefix(
    recipes: Mapping[str, Recipe],
    candidates: list[str],
    existing: Mapping[str, Recipe],
    reuse: bool,
    add: bool,
) -> str:
    """The first candidate under which no other recipe is stored. `recipes` is by scale.

    With `reuse`, a prefix that already stands for these recipes comes first.
    """

    def agreeing(prefix: str) -> list[bool]:
        stored = ((existing.get(set_name(prefix, scale)), own) for scale, own in recipes.items())
        return [not other.differences(own) for other, own in stored if other]

    # Some disks ignore letter case, so a prefix keeps the spelling that it has.
    spellings = {prefix_of(name).casefold(): prefix_of(name) for name in sorted(existing)}
    candidates = [spellings.get(prefix.casefold(), prefix) for prefix in candidates]
    known = [prefix for prefix in (*candidates, *spellings.values()) if any(agreeing(prefix))]
    for prefix in [*known * reuse, *candidates[: None if add else 1]]:
        if all(agreeing(prefix)):
            return prefix
    if add:
        taken = ", ".join(set_name(candidates[-1], scale) for scale in recipes)
        raise FeatureSpaceError(
            f"The store has other features under one of the names {taken}. Give another --name."
        )
    return candidates[0]  # the store refuses it, and names the difference
