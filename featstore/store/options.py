"""Settings that a user typed, with errors that name the option."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from featstore.errors import SettingsError

Checked = TypeVar("Checked", bound=BaseModel)


def checked(kind: type[Checked], **values: Any) -> Checked:
    """Settings, or an error that names the option as the command line spells it."""
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise SettingsError(f"--{option} {first['input']!r}: {first['msg']}.") from error
