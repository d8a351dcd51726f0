"""The names of feature sets: a scale, such as `10x`, or a prefix and a scale, as in `dino-10x`."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from featstore.errors import SettingsError
from featstore.units import SCALE_PATTERN, scale_mpp, scale_name

_PREFIX = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

SetName = Annotated[str, Field(pattern=f"^({_PREFIX}-)?{SCALE_PATTERN}$")]
SetChoice = str | float | Iterable[str | float]


def set_name(prefix: str, scale: str | float) -> str:
    if prefix and not re.fullmatch(_PREFIX, prefix):
        raise SettingsError(
            f"{prefix!r} cannot name a feature set. Use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit."
        )
    return f"{prefix}-{scale_name(scale)}".removeprefix("-")


def parse_set_name(text: str | float) -> str:
    """The name as stores spell it: `10` gives `10x`, and `dino-20X` gives `dino-20x`."""
    prefix, _, scale = str(text).strip().rpartition("-")
    return set_name(prefix, scale)


def is_set_name(text: str) -> bool:
    return bool(re.fullmatch(f"({_PREFIX}-)?{SCALE_PATTERN}", text))


def prefix_of(name: str) -> str:
    return name.rpartition("-")[0]


def scale_of(name: str) -> str:
    return name.rpartition("-")[2]


def set_title(name: str) -> str:
    """For pages: `dino-20x` gives `dino 20×`. Other names stay as they are."""
    return f"{prefix_of(name)} {scale_of(name)[:-1]}×".lstrip() if is_set_name(name) else name


def ordered_sets(names: Iterable[str]) -> list[str]:
    """Each name once: by prefix, and then from the coarsest scale to the finest."""
    return sorted(set(names), key=lambda name: (prefix_of(name), -scale_mpp(scale_of(name))))


def named_sets(typed: str | float, known: Collection[str]) -> list[str]:
    """The set of that name, or else those with that prefix."""
    text, name = str(typed).strip().casefold(), _as_name(typed)
    exact = [own for own in known if own.casefold() == name]
    return ordered_sets(exact or [o for o in known if text and prefix_of(o).casefold() == text])


def matching_sets(typed: str | float, known: Collection[str]) -> list[str]:
    """What a user means: the `named_sets`, or else those at that scale."""
    name = _as_name(typed)
    return named_sets(typed, known) or ordered_sets(own for own in known if scale_of(own) == name)


def _as_name(typed: str | float) -> str:
    text = str(typed).strip().casefold()
    with suppress(SettingsError):
        return parse_set_name(text)
    return text
