"""The feature space: everything that must match before two embeddings can be compared."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, PositiveFloat, model_validator

from featstore.errors import FeatureSpaceError
from featstore.store.set_names import SetName, ordered_sets
from featstore.units import MicronsPerPixel, PatchPixels
from featstore.validated import Frozen

PROBE_COSINE = 0.9995
"""How closely one machine must reproduce another's float32 probe."""

EQUAL_COSINE = 0.996
"""Two stores are equal when they have the same centres and all rows are this close."""

MAX_DIM = 2**16
MAX_PATCH_PX = 2**16

_TARGET_TOLERANCE = 2e-3  # two machines' fits of one target image differ in the last digits
_COMPARED_APART = ("encoder", "licence", "weights", "int8_ranges", "stain_target", "nominal")
_TITLES = {
    "mpp": "µm/px",
    "patch_px": "patch size",
    "resize_px": "resize",
    "crop_px": "crop",
    "dim": "vector width",
    "input_std": "input deviation",
    "stain": "stain method",
    "dense": "--dense",
    "numbers": "number type",
}
_WHEN_ABSENT = {
    "architecture": "the standard ResNet-50",
    "pooling": "ResNet-50's average",
    **dict.fromkeys(("resize_px", "interpolation", "crop_px"), "none"),
}

Rgb = tuple[float, float, float]
StainMethod = Literal["vahadane", "staintools", "none"]
Pooling = Literal["cls", "mean", "cls+mean", "model"]
Interpolation = Literal["bilinear", "bicubic"]


class _Complete(Frozen):
    """A field that this release does not know may change the features, so it is refused."""

    model_config = ConfigDict(extra="forbid")


class Stains(_Complete):
    """Two stains as unit vectors in optical density, and their 99th-percentile concentrations."""

    haematoxylin: Rgb
    eosin: Rgb
    strength: tuple[float, float]

    def numbers(self) -> tuple[float, ...]:
        return (*self.haematoxylin, *self.eosin, *self.strength)


def same_target(a: Stains | None, b: Stains | None) -> bool:
    if a is None or b is None:
        return a is b
    return np.allclose(a.numbers(), b.numbers(), rtol=0, atol=_TARGET_TOLERANCE)


class Recipe(_Complete):
    """How the vectors of one feature set are made. For vectors made elsewhere, parts are `None`."""

    mpp: MicronsPerPixel = Field(gt=0)
    patch_px: PatchPixels = Field(gt=0, le=MAX_PATCH_PX)
    dim: int = Field(gt=0, le=MAX_DIM)
    encoder: str
    weights: str | None = None
    """A hash of the encoder's tensors."""
    architecture: str | None = None
    """A hash of the encoder's layers. Like `pooling`, it is `None` for the standard ResNet-50."""
    pooling: Pooling | None = None
    resize_px: PatchPixels | None = Field(default=None, gt=0, le=MAX_PATCH_PX)
    """The side to which a patch is resized, if it is."""
    interpolation: Interpolation | None = None
    crop_px: PatchPixels | None = Field(default=None, gt=0, le=MAX_PATCH_PX)
    """The side of the middle part that is then kept, if it is not all."""
    licence: str | None = Field(default=None, max_length=200)
    """Of the encoder, where it is known."""
    int8_ranges: dict[str, PositiveFloat] | None = None
    """With the weights, these fix an int8 encoder: each layer's largest output."""
    pixel_rule: int | None = None
    input_mean: Rgb | None = None
    input_std: Rgb | None = None
    stain: StainMethod | None = None
    stain_target: Stains | None = None
    dense: bool = False
    """Whether the encoder ran over the whole canvas, so that a row sees beyond its patch."""
    numbers: Literal["float", "int8"] = "float"
    nominal: tuple[Literal["mpp", "patch_px"], ...] = ()
    """Those of the two that an import did not state. Their values only hold the place."""

    @property
    def side_um(self) -> float:
        return self.mpp * self.patch_px

    def describe_patches(self) -> str:
        size = "unknown size" if "patch_px" in self.nominal else f"{self.patch_px} px"
        text = f"{size} at {'unknown' if 'mpp' in self.nominal else format(self.mpp, 'g')} µm/px"
        return f"{text} (dense)" if self.dense else text

    def describe_encoder(self) -> str:
        pooled = f", pooling {self.pooling}" if self.pooling else ""
        return self.encoder + (f" (weights {self.weights[:12]}{pooled})" if self.weights else "")

    def differences(self, other: "Recipe") -> list[tuple[str, str]]:
        """What differs and how, ours first. Features can be used together if nothing does."""
        pairs: dict[str, tuple[object, ...]] = {}
        if (self.weights or self.encoder) != (other.weights or other.encoder):
            pairs["encoder"] = self.describe_encoder(), other.describe_encoder()
        for name in (name for name in Recipe.model_fields if name not in _COMPARED_APART):
            title = _TITLES.get(name, name.replace("_", " "))
            pairs[title] = getattr(self, name), getattr(other, name)
            if name in _WHEN_ABSENT and self.pixel_rule and other.pixel_rule:
                pairs[title] = tuple(side or _WHEN_ABSENT[name] for side in pairs[title])
        ours, theirs = self.stain_target, other.stain_target
        if ours and theirs and not same_target(ours, theirs):
            pairs["stain target"] = ours.numbers(), theirs.numbers()
        if self.int8_ranges and other.int8_ranges and self.int8_ranges != other.int8_ranges:
            pairs["int8 ranges"] = "measured on one lab's tissue", "another's (see --like)"
        return [
            (what, " against ".join("unknown" if side is None else str(side) for side in pair))
            for what, pair in pairs.items()
            if pair[0] != pair[1]
        ]


class FeatureSpace(_Complete):
    """The feature sets of a store or a model, each with its recipe."""

    sets: dict[SetName, Recipe] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        """There a set was a scale, and all scales shared the rest of the recipe."""
        if not (isinstance(data, dict) and "scales" in data):
            return data
        shared = {name: value for name, value in data.items() if name != "scales"}
        return {"sets": {name: {**own, **shared} for name, own in data["scales"].items()}}

    @property
    def names(self) -> list[str]:
        return ordered_sets(self.sets)

    def at(self, names: Iterable[str]) -> "FeatureSpace":
        """The same space with only these sets."""
        return FeatureSpace(sets={name: self.sets[name] for name in names})

    def differences(self, other: "FeatureSpace", sets: Iterable[str] | None = None) -> list[str]:
        """Each difference in plain words, ours first. `sets` limits the comparison to those."""
        wanted = ordered_sets([*self.sets, *other.sets] if sets is None else sets)
        shared = [name for name in wanted if name in self.sets and name in other.sets]
        places = defaultdict(list)
        for name in shared:
            for difference in self.sets[name].differences(other.sets[name]):
                places[difference].append(name)
        found = [f"{what} at {', '.join(names)}: {how}" for (what, how), names in places.items()]
        if shared != wanted:
            sides = " against ".join(", ".join(space.names) for space in (self, other))
            found.insert(0, f"feature sets (scales): {sides}")
        return found

    def require_same(
        self,
        other: "FeatureSpace",
        *,
        names: tuple[str, str],
        advice: str,
        sets: Iterable[str] | None = None,
    ) -> None:
        """Refuse another feature space. `names` says whose the two spaces are, ours first."""
        if found := self.differences(other, sets):
            heading = f"The feature space of {names[0]} differs from that of {names[1]}:"
            raise FeatureSpaceError("\n".join([heading, *(f"  {line}" for line in found), advice]))


def lowest_cosine(a: np.ndarray, b: np.ndarray) -> float:
    """The lowest cosine between matching rows of two (N, D) arrays; -1 if one is not finite."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return -1.0
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(axis=1) / np.maximum(norms, 1e-300)
    return float(np.where((a == b).all(axis=1), 1.0, cosines).min())
