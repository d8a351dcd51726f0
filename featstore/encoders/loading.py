"""From what the user names to encoders."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from featstore.encoders.catalogue import Entry, entry_of_folder, find_entry
from featstore.encoders.checkpoints import SUFFIXES
from featstore.encoders.code_models import OwnModule, is_timm
from featstore.encoders.encoder import Encoder
from featstore.encoders.hub import CONFIG_FILE, WEIGHTS_FILE, Repository, is_hub_name
from featstore.encoders.pretrained import from_packed, from_repository, is_packed, model_class
from featstore.encoders.resnet50.encoder import ResNet50
from featstore.encoders.resnet50.weights import (
    EncoderName,
    ResNetChoice,
    has_resnet50,
    is_standard_config,
    load_resnets,
)
from featstore.encoders.settings import EncoderSettings
from featstore.encoders.torch_encoder import torch_encoder
from featstore.errors import FeatstoreError, SettingsError
from featstore.units import PATCH_PX, MicronsPerPixel

EncoderChoice = ResNetChoice | nn.Module
NO_OVERRIDES = EncoderSettings()


def load_encoders(
    choice: EncoderChoice,
    scales: Sequence[str],
    overrides: EncoderSettings = NO_OVERRIDES,
    *,
    trust_remote_code: bool = False,
) -> dict[str, Encoder]:
    """An encoder for each scale. Scales that share weights share the object."""
    if isinstance(choice, nn.Module):
        return dict.fromkeys(scales, _from_module(choice, overrides))
    if not isinstance(choice, Mapping):
        entry, place = resolve(choice)
        if entry is None and isinstance(place, Path) and place.is_file() and is_packed(place):
            return dict.fromkeys(scales, from_packed(place, overrides))
        repository = Repository(place, entry)
        if entry or not _is_resnet50(repository):
            name = (
                entry.name if entry else place if isinstance(place, str) else place.resolve().name
            )
            encoder = from_repository(repository, name, overrides, trust_remote_code)
            return dict.fromkeys(scales, encoder)
    resnets = load_resnets(choice, scales)
    changed = {id(resnet): _overridden(resnet, overrides) for resnet in resnets.values()}
    return {scale: changed[id(resnet)] for scale, resnet in resnets.items()}


def resolve(choice: EncoderName) -> tuple[Entry | None, str | Path]:
    """Its catalogue entry if it has one, and its hub name or path. A model on disk wins."""
    text = os.fspath(choice)
    path = Path(text).expanduser()
    entry = entry_of_folder(path.absolute().name) if path.is_dir() else None
    if entry and not _resnet_files(path):
        if (path / (entry.file or CONFIG_FILE)).is_file():
            return entry, path
        if choice == entry.name:  # a folder that only shares the name, such as one of results
            return entry, entry.hub
    if path.exists():
        return None, path
    name, _, folder = text.partition("=")
    if isinstance(choice, str) and (entry := find_entry(name)):
        if folder and not Path(folder).expanduser().is_dir():
            raise FeatstoreError(f"There is no folder {folder}. Give a copy of {entry.hub}.")
        return entry, Path(folder).expanduser() if folder else entry.hub
    if is_hub_name(choice):
        return None, text
    raise FeatstoreError(
        f"There is no encoder at {text}. Give a name from `featstore encoders`, a Hugging Face "
        "name such as timm/resnet50.tv_in1k, a model's folder, or a file of ResNet-50 weights."
    )


def own_scale(choice: EncoderChoice) -> str | None:
    """The magnification of a catalogue encoder."""
    entry = None if isinstance(choice, nn.Module | Mapping) else resolve(choice)[0]
    return entry.scale if entry else None


def short_name(choice: EncoderChoice) -> str:
    """For a feature set: an entry's name, or the last part of a name without its extension."""
    choice = next(iter(choice.values())) if isinstance(choice, Mapping) else choice
    if isinstance(choice, nn.Module):
        name = type(choice).__name__
    else:
        entry, place = resolve(choice)
        name = entry.name if entry and not is_hub_name(choice) else Path(place).resolve().name
    stem = re.sub(f"({'|'.join(map(re.escape, SUFFIXES))})$", "", name)
    return re.sub(r"[^A-Za-z0-9._-]+", "_", stem).strip("._-")[:64] or "encoder"


def _is_resnet50(repository: Repository) -> bool:
    """Whether it is for the fused ResNet-50, which also names the fault in what is no model."""
    place = repository.place
    if isinstance(place, Path):
        return not (place / CONFIG_FILE).is_file() or _resnet_files(place)
    config = repository.json(CONFIG_FILE)
    other_model = "model_type" in config and "resnet" not in json.dumps(config).lower()
    if other_model or not is_standard_config(config):
        return False
    if not config.keys() & {"architecture", "model_type"}:
        return True
    with suppress(FeatstoreError):
        return has_resnet50(repository.file(WEIGHTS_FILE))
    return False


def _resnet_files(folder: Path) -> bool:
    """Whether it has a file per scale, as `pretrain` writes them, or a ResNet-50's own file."""
    per_scale = any(any(folder.glob(f"[0-9]*x{suffix}")) for suffix in SUFFIXES)
    return per_scale or has_resnet50(folder / WEIGHTS_FILE)


def _overridden(resnet: ResNet50, overrides: EncoderSettings) -> Encoder:
    """The fused network has one input size and scaling, so timm runs any other."""
    own = EncoderSettings.of(resnet.recipe(MicronsPerPixel(1))).simplified()
    own = own.model_copy(update={"pooling": "model"})
    if (settings := overrides.over(own).simplified()) == own:
        return resnet
    if resnet.pretraining:
        raise SettingsError(
            f"The encoder {resnet.name} was trained with its own patch size, scaling and pooling. "
            "Leave out the options that change them."
        )
    model = model_class("timm")("resnet50", {}, resnet.tensors)
    return replace(torch_encoder(resnet.name, model, settings), normalised=True)


def _from_module(module: nn.Module, overrides: EncoderSettings) -> Encoder:
    own = EncoderSettings(patch_px=PATCH_PX)
    if is_timm(module):
        from featstore.encoders.timm_model import timm_settings

        size = getattr(getattr(module, "patch_embed", None), "img_size", None)
        config = {"pretrained_cfg": module.pretrained_cfg, "model_args": {"img_size": size}}
        own = timm_settings(config)
    return torch_encoder(type(module).__name__, OwnModule(module), overrides.over(own))
