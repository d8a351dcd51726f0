"""The choices of a training run."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from featstore.errors import SettingsError
from featstore.store.space import Frozen

PathLike = str | os.PathLike[str]
Log = Callable[[str], None]
Checked = TypeVar("Checked", bound=BaseModel)
SplitBy = Literal["patient", "slide", "site"]

ENSEMBLE = "ensemble"
AUTO = "auto"
"""The region that a model's detector finds."""


class Settings(Frozen):
    """What was asked for. It holds no path, so that a model can be shared."""

    target: str
    preset: str | None
    split_by: SplitBy
    min_region_fraction: float = Field(ge=0, le=1)
    folds: int = Field(ge=3)
    repeats: int = Field(ge=1, le=100)
    epochs: int | None = Field(ge=1)
    seed: int = Field(ge=0)


def checked(kind: type[Checked], **values: Any) -> Checked:
    """Settings, or an error that names the option as the command line spells it."""
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise SettingsError(f"--{option} {first['input']!r}: {first['msg']}.") from error


def as_list(values: Any) -> list[Any]:
    """One value or several."""
    many = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if many else [values]


def silent(message: str) -> None:
    """The log of a caller who wants none."""
