"""The choices of a training run."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from pydantic import Field

from featstore.validated import Frozen

PathLike = str | os.PathLike[str]
Log = Callable[[str], None]
SplitBy = Literal["patient", "slide", "site"]

ENSEMBLE = "ensemble"
AUTO = "auto"
"""The region that a model's detector finds."""


class Settings(Frozen):
    """What was asked for. It holds no path, so that a model can be shared."""

    target: str
    """For survival, the column of times."""
    event: str | None = None
    covariates: tuple[str, ...] = ()
    preset: str | None
    split_by: SplitBy
    min_region_fraction: float = Field(ge=0, le=1)
    folds: int = Field(ge=2)
    repeats: int = Field(ge=1, le=100)
    epochs: int | None = Field(ge=1)
    seed: int = Field(ge=0)
    independent: bool = False


def as_list(values: Any) -> list[Any]:
    """One value or several."""
    many = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if many else [values]


def as_texts(values: Any) -> tuple[str, ...]:
    """None, one or several values, each once."""
    return () if values is None else tuple(dict.fromkeys(map(str, as_list(values))))


def silent(message: str) -> None:
    """The log of a caller who wants none."""
