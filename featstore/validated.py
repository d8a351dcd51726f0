"""Validated values, and errors that name the option that a user typed."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from featstore.errors import SettingsError

Checked = TypeVar("Checked", bound=BaseModel)


class Frozen(BaseModel):
    """A validated value that cannot be changed."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def checked(kind: type[Checked], **values: Any) -> Checked:
    """Settings, or an error that names the option as the command line spells it."""
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise SettingsError(f"--{option} {first['input']!r}: {first['msg']}.") from error
