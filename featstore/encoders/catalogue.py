"""The named encoders of catalogue.toml. Reading it needs no torch."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from pydantic import ConfigDict, Field

from featstore.encoders.settings import EncoderSettings
from featstore.store.space import Recipe
from featstore.units import ScaleName
from featstore.validated import Frozen


class Entry(Frozen):
    """One encoder as its maker runs it. catalogue.toml explains the fields."""

    model_config = ConfigDict(extra="forbid")

    name: str
    hub: str
    dim: int
    scale: ScaleName
    licence: str
    gated: bool
    settings: EncoderSettings
    loader: Literal["timm", "transformers", "conch", "titan"]
    architecture: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    file: str | None = None
    needs: str | None = None


@cache
def catalogue() -> dict[str, Entry]:
    """By name."""
    data = tomllib.loads(files("featstore.encoders").joinpath("catalogue.toml").read_text("utf-8"))
    entries = {}
    for name, own in data["encoders"].items():
        values = data["defaults"] | own
        values |= data["scalings"][values.pop("scaling")]
        settings = {key: values.pop(key) for key in EncoderSettings.model_fields if key in values}
        entries[name] = Entry(name=name, settings=EncoderSettings(**settings), **values)
    return entries


def find_entry(name: str) -> Entry | None:
    """By its own name or its hub name, in any letter case.

    The hub name of a ResNet-50 stands for the standard network, and not for an entry.
    """
    by_hub = {e.hub.casefold(): e for e in catalogue().values() if e.architecture != "resnet50"}
    return (by_hub | catalogue()).get(name.casefold())


def entry_of_folder(name: str) -> Entry | None:
    """The entry that a folder is named after: by its own name, or as `git clone` names it."""
    by_clone = {e.hub.partition("/")[2].casefold(): e for e in catalogue().values()}
    return (by_clone | catalogue()).get(name.casefold())


def is_public(recipe: Recipe) -> bool:
    """Whether a receiver can fetch its encoder by name."""
    return "/" in recipe.encoder or recipe.encoder in catalogue()


def licence_of(recipe: Recipe) -> str | None:
    by_hub = {entry.hub: entry.licence for entry in catalogue().values()}
    return recipe.licence or by_hub.get(recipe.encoder)
