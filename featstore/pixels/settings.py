"""The options of extraction, checked before any work."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from featstore.errors import FeatureSpaceError, SettingsError
from featstore.stain.fit import DEFAULT_TARGET, fit_target
from featstore.store.records import Pretraining
from featstore.store.space import StainMethod, Stains, same_target
from featstore.units import ScaleChoice, ordered_scales

SCALES = ("2.5x", "5x", "10x")
"""The default ones, and those that an encoder can be trained at."""
ALL_SCALES = (*SCALES, "20x", "40x")
MAX_OVERLAP = 0.9

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class StainChoice:
    """`target` is `None` exactly when the method is `none`."""

    method: StainMethod
    target: Stains | None


NO_STAIN = StainChoice("none", None)


def choose_scales(scales: ScaleChoice, allowed: tuple[str, ...] = SCALES) -> list[str]:
    names = ordered_scales(scales)
    if not names or not set(names) <= set(allowed):
        *others, last = (name.removesuffix("x") for name in allowed)
        raise SettingsError(
            f"Scales must be among {', '.join(others)} and {last}, "
            f"not {', '.join(names) or 'none'}."
        )
    return names


def choose_stain(method: str, target: PathLike | None) -> StainChoice:
    require_one_of("stain", method, ("vahadane", "staintools", "none"))
    if method == "none":
        if target is not None:
            raise SettingsError("A stain target has no effect with --stain none. Drop one of them.")
        return NO_STAIN
    fitted = fit_target(target, with_glass=method == "staintools") if target else DEFAULT_TARGET
    return StainChoice(cast(StainMethod, method), fitted)


def stain_for(
    method: str | None, target: PathLike | None, trained: Iterable[Pretraining]
) -> StainChoice:
    """Self-trained encoders get the stain that they were trained with, and no other."""
    known = {StainChoice(record.stain, record.stain_target) for record in trained}
    if not known:
        return choose_stain(method or "vahadane", target)
    choice = known.pop()
    if known:
        raise FeatureSpaceError(
            "The encoders were trained with different stain settings, and a store has only one. "
            "Extract their scales into separate stores."
        )
    asked = choose_stain(method or choice.method, target)
    if asked.method != choice.method or (target and not same_target(asked.target, choice.target)):
        raise FeatureSpaceError(
            f"The encoder was trained with --stain {choice.method} and its own target, which this "
            "run would change. Leave out --stain and --stain-target."
        )
    return choice


def check_overlap(overlap: float) -> float:
    if not 0 <= overlap <= MAX_OVERLAP:
        raise SettingsError(f"The overlap is a fraction from 0 to {MAX_OVERLAP}, not {overlap:g}.")
    return overlap


def require_one_of(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise SettingsError(f"The {name} must be one of {', '.join(allowed)}, not {value!r}.")
