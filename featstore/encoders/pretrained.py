"""Encoders from a timm or transformers repository, or from a file that `pack` wrote.

timm and transformers take seconds to load, so each is imported only for its own models.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from featstore.encoders.catalogue import Entry
from featstore.encoders.checkpoints import read_metadata, read_tensors
from featstore.encoders.code_models import Conch, RemoteModel
from featstore.encoders.hub import CONFIG_FILE, Repository
from featstore.encoders.library_model import BLUEPRINT, Blueprint, Library, LibraryModel
from featstore.encoders.settings import EncoderSettings
from featstore.encoders.torch_encoder import TorchEncoder, complete, explained, torch_encoder
from featstore.errors import FeatstoreError
from featstore.units import PATCH_PX


def from_repository(
    repository: Repository,
    name: str,
    overrides: EncoderSettings,
    trust_remote_code: bool,
) -> TorchEncoder:
    """The configuration is proven before the weights are fetched."""
    entry = repository.entry
    if entry and entry.loader == "conch" and entry.file:
        model = Conch(repository, entry.file)
        return torch_encoder(name, model, overrides.over(entry.settings), entry.licence)
    config = {} if entry and entry.file else repository.json(CONFIG_FILE)
    architecture, arguments = (entry.architecture, entry.arguments) if entry else (None, {})
    titan = bool(entry and entry.loader == "titan")
    remote = titan or ("AutoModel" in config.get("auto_map", ()) and not architecture)
    if remote and not trust_remote_code:
        raise FeatstoreError(
            f"The encoder {name} runs Python code from its repository, {repository.place}. Read "
            f"that code and, if you trust it, give both --encoder and --trust-remote-code."
        )
    library = _library(config, entry, name)
    with explained(name):
        own = entry.settings if entry else _own_settings(repository, config, library)
        settings = complete(name, overrides.over(own))
        licence = entry.licence if entry else config.get("pretrained_cfg", {}).get("license")
        if remote:
            return torch_encoder(name, RemoteModel(str(repository.place), titan), settings, licence)
        empty = model_class(library).from_config(config, architecture, arguments)
        empty.skeleton(settings.input_px)
        tensors = repository.tensors(entry.file if entry else None)
        whole = empty.with_tensors(tensors, settings.input_px, name)
    return torch_encoder(name, whole, settings, licence)


def is_packed(path: Path) -> bool:
    return BLUEPRINT in read_metadata(path)


def from_packed(path: Path, overrides: EncoderSettings) -> TorchEncoder:
    with explained(path.name):
        blueprint = Blueprint.model_validate_json(read_metadata(path)[BLUEPRINT])
        settings = complete(path.name, overrides.over(blueprint.settings))
        empty = model_class(blueprint.library)(blueprint.architecture, blueprint.arguments)
        model = empty.with_tensors(read_tensors(path), settings.input_px, path.name)
    return torch_encoder(path.name, model, settings)


def model_class(library: Library) -> type[LibraryModel]:
    if library == "timm":
        from featstore.encoders.timm_model import TimmModel

        return TimmModel
    from featstore.encoders.transformers_model import TransformersModel

    return TransformersModel


def _library(config: dict[str, Any], entry: Entry | None, name: str) -> Library:
    if entry.loader == "timm" if entry else "architecture" in config:
        return "timm"
    if entry or "model_type" in config:
        return "transformers"
    raise FeatstoreError(
        f"The {CONFIG_FILE} of {name} is neither timm's nor transformers'. Load the model in "
        "Python, and pass it to `extract` as a torch.nn.Module."
    )


def _own_settings(
    repository: Repository, config: dict[str, Any], library: Library
) -> EncoderSettings:
    if library == "timm":
        from featstore.encoders.timm_model import timm_settings

        return timm_settings(config)
    from featstore.encoders.transformers_model import PROCESSOR_FILE, transformers_settings

    processor = {}
    with suppress(FeatstoreError):  # then the user is asked for the scaling
        processor = repository.json(PROCESSOR_FILE)
    if not processor and "auto_map" not in config:  # of a text model, say that it is one
        model_class(library).from_config(config, None, {}).skeleton(PATCH_PX)
    return transformers_settings(config, processor)
