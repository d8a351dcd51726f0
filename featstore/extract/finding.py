"""The encoders that a store's or a model's recipes name, each proven by its hashes."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from featstore.encoders.catalogue import catalogue
from featstore.encoders.encoder import Encoder
from featstore.encoders.hub import is_hub_name
from featstore.encoders.loading import EncoderChoice, load_encoders
from featstore.encoders.settings import EncoderSettings
from featstore.errors import FeatstoreError, FeatureSpaceError
from featstore.extract.pipeline import EncoderChoices, encoder_choices
from featstore.store import Store
from featstore.store.layout import encoder_file
from featstore.store.models import ModelFiles
from featstore.store.set_names import scale_of
from featstore.store.space import Recipe

Owner = Store | ModelFiles

_IDENTITY = {"weights", "architecture", *EncoderSettings.model_fields}
_Found = dict[str, Encoder]
"""By `_identity`."""


def encoders_like(
    owner: Owner,
    sets: Sequence[str],
    given: EncoderChoices | None,
    trust_remote_code: bool = False,
    *,
    optional: Sequence[str] = (),
) -> dict[str, Encoder]:
    """The very encoders of `owner`: those `given`, those packed with it, or those on the hub.

    Only one that is `given` may run remote code. The `optional` sets are left out unless given.
    """
    wanted = {name: owner.space.sets[name] for name in sets}
    found: _Found = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for choice in encoder_choices(given):
                found |= _fitting(choice, wanted, trust_remote_code)
            for name, recipe in wanted.items():
                if _identity(recipe) not in found and name not in optional:
                    found |= _fitting(_source(owner, name, Path(folder)), {name: recipe}, False)
        except FeatstoreError as error:
            raise _weights_needed(owner, sets, str(error)) from error
    # Under the owner's name, whatever the file is called here.
    return {
        name: replace(found[_identity(r)], name=r.encoder, licence=r.licence, dense=r.dense)
        for name, r in wanted.items()
        if _identity(r) in found
    }


def _identity(recipe: Recipe) -> str:
    return recipe.model_dump_json(include=_IDENTITY)


def _fitting(choice: EncoderChoice, wanted: Mapping[str, Recipe], trust: bool) -> _Found:
    """The encoders of `choice` that a set wants. It is an error if none does."""
    found: _Found = {}
    problem = None
    for name, recipe in wanted.items():
        try:
            if _identity(recipe) not in found:
                found[_identity(recipe)] = _load(choice, scale_of(name), recipe, trust)
        except FeatstoreError as error:
            problem = problem or error
    if problem and not found:
        raise problem
    return found


def _load(choice: EncoderChoice, scale: str, recipe: Recipe, trust: bool) -> Encoder:
    is_folder = isinstance(choice, str | os.PathLike) and Path(choice).is_dir()
    if is_folder and recipe.architecture and recipe.encoder in catalogue():
        choice = f"{recipe.encoder}={choice}"
    try:
        settings = EncoderSettings.of(recipe)
    except ValidationError as error:
        raise FeatstoreError("Its patch size or input scaling is out of range.") from error
    (encoder,) = load_encoders(choice, [scale], settings, trust_remote_code=trust).values()
    if encoder.digest != recipe.weights:
        raise FeatstoreError(f"{encoder.name} has weights {encoder.digest}.")
    if encoder.recipe(recipe.mpp).architecture != recipe.architecture:
        raise FeatstoreError(f"{encoder.name} has those weights in another architecture.")
    return encoder


def _source(owner: Owner, name: str, folder: Path) -> str | Path:
    """A received name is never taken as a path on this machine."""
    if (packed := encoder_file(name)) in owner.attachments:
        path = folder / Path(packed).name
        path.write_bytes(owner.read(packed))
        return path
    encoder = owner.space.sets[name].encoder
    if not (encoder in catalogue() or is_hub_name(encoder)) or Path(encoder).exists():
        raise FeatstoreError("They were not packed with it.")
    return encoder


def _weights_needed(owner: Owner, sets: Sequence[str], cause: str) -> FeatureSpaceError:
    wanted = owner.space.at(sets).sets
    lines = [f"  {name}: {r.encoder}, weights {r.weights}" for name, r in wanted.items()]
    return FeatureSpaceError(
        "\n".join([f"{owner.name} needs these weights:", *lines, cause])
        + "\nGet them from whoever made it, and give their file or folder to --encoder."
    )
