"""The feature space: everything that must match before two embeddings can be compared."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from featstore.errors import FeatureSpaceError, SettingsError
from featstore.validated import Frozen

PROBE_COSINE = 0.9995
"""How closely one machine must reproduce another's float32 probe."""

EQUAL_COSINE = 0.996
"""Two stores are equal when they have the same centres and all rows are this close."""

MAX_DIM = 2**16
MAX_PATCH_PX = 2**16

_TARGET_TOLERANCE = 2e-3  # two machines' fits of one target image differ in the last digits

Rgb = tuple[float, float, float]
StainMethod = Literal["vahadane", "staintools", "none"]
ScaleChoice = str | float | Iterable[str | float]
ScaleName = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?x$")]


def scale_name(scale: str | float) -> str:
    """The name that stores use: `10`, `"10X"` and `"10×"` all give `"10x"`."""
    try:
        power = float(str(scale).strip().lower().rstrip("x×"))
    except ValueError:
        power = math.nan
    if not 0.01 <= power <= 1000:
        raise SettingsError(f"{scale!r} is not a scale. Give a magnification, such as 10x or 2.5x.")
    return f"{power:g}x"


def scale_mpp(name: str) -> float:
    """Microns per pixel at a scale: 10x is 1 µm/px."""
    return 10 / float(name.removesuffix("x"))


def ordered_scales(scales: ScaleChoice) -> list[str]:
    """The scales' names, once each, from the coarsest to the finest. Text may list several."""
    if isinstance(scales, str):
        scales = scales.replace(",", " ").split()
    names = {scale_name(s) for s in (scales if isinstance(scales, Iterable) else [scales])}
    return sorted(names, key=scale_mpp, reverse=True)


class Stains(Frozen):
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


class ScaleSpace(Frozen):
    """How the vectors of one scale are made. `weights` is a hash of the backbone's tensors."""

    mpp: PositiveFloat
    patch_px: int = Field(gt=0, le=MAX_PATCH_PX)
    dim: int = Field(gt=0, le=MAX_DIM)
    encoder: str
    weights: str | None = None
    int8_ranges: dict[str, PositiveFloat] | None = None
    """With the weights, these fix an int8 encoder: each layer's largest output."""

    @property
    def side_um(self) -> float:
        return self.mpp * self.patch_px

    def describe_encoder(self) -> str:
        return f"{self.encoder} (weights {self.weights[:12]})" if self.weights else self.encoder


class FeatureSpace(Frozen):
    """The recipe of a store. Parts that are unknown for vectors made elsewhere are `None`."""

    scales: dict[ScaleName, ScaleSpace] = Field(min_length=1)
    pixel_rule: int | None = None
    input_mean: Rgb | None = None
    input_std: Rgb | None = None
    stain: StainMethod | None = None
    stain_target: Stains | None = None
    numbers: Literal["float", "int8"] = "float"

    def at(self, scales: Iterable[str]) -> "FeatureSpace":
        """The same space with only these scales."""
        return self.model_copy(update={"scales": {name: self.scales[name] for name in scales}})

    def differences(self, other: "FeatureSpace", scales: Iterable[str] | None = None) -> list[str]:
        """Each difference in plain words, ours first. `scales` limits the comparison to those."""
        found = []

        def compare(what: str, ours: object, theirs: object) -> None:
            if ours != theirs:
                ours, theirs = ("unknown" if side is None else side for side in (ours, theirs))
                found.append(f"{what}: {ours} against {theirs}")

        wanted = ordered_scales([*self.scales, *other.scales] if scales is None else scales)
        shared = [name for name in wanted if name in self.scales and name in other.scales]
        if shared != wanted:
            found.append(
                f"scales: {', '.join(ordered_scales(self.scales))} "
                f"against {', '.join(ordered_scales(other.scales))}"
            )
        for name in shared:
            a, b = self.scales[name], other.scales[name]
            if (a.weights or a.encoder) != (b.weights or b.encoder):
                compare(f"encoder at {name}", a.describe_encoder(), b.describe_encoder())
            if a.int8_ranges and b.int8_ranges and a.int8_ranges != b.int8_ranges:
                found.append(f"int8 ranges at {name}: measured on other tissue (see --like)")
            compare(f"vector width at {name}", a.dim, b.dim)
            compare(f"µm/px at {name}", a.mpp, b.mpp)
            compare(f"patch size at {name}", a.patch_px, b.patch_px)
        compare("pixel rule", self.pixel_rule, other.pixel_rule)
        compare("input mean", self.input_mean, other.input_mean)
        compare("input deviation", self.input_std, other.input_std)
        compare("stain method", self.stain, other.stain)
        compare("number type", self.numbers, other.numbers)
        targets = self.stain_target, other.stain_target
        if all(targets) and not same_target(*targets):
            compare("stain target", *(target.numbers() for target in targets if target))
        return found

    def require_same(
        self,
        other: "FeatureSpace",
        *,
        names: tuple[str, str],
        advice: str,
        scales: Iterable[str] | None = None,
    ) -> None:
        """Refuse another feature space. `names` says whose the two spaces are, ours first."""
        if found := self.differences(other, scales):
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
