"""Finds ResNet-50 weights by name, file or folder, and reads them whole or not at all."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featstore.encoders.checkpoints import (
    SUFFIXES,
    read_metadata,
    read_tensors,
    require_finite,
    weights_digest,
)
from featstore.encoders.hub import CONFIG_FILE, WEIGHTS_FILE, Repository, is_hub_name
from featstore.encoders.resnet50.encoder import RECORD, ResNet50
from featstore.encoders.resnet50.network import INPUT_MEAN, INPUT_STD, tensor_shapes
from featstore.errors import FeatstoreError
from featstore.store import documents
from featstore.store.records import Pretraining
from featstore.units import scale_name

DEFAULT_ENCODER = "timm/resnet50.tv_in1k"

EncoderName = str | os.PathLike[str]
ResNetChoice = EncoderName | Mapping[str, EncoderName]

_LAST = "layer4.2.conv3.weight"


def load_resnets(choice: ResNetChoice, scales: Sequence[str]) -> dict[str, ResNet50]:
    """An encoder for each scale. Scales that share weights share the object."""
    if not isinstance(choice, Mapping):
        choice = dict.fromkeys(scales, choice)
    named = {scale_name(scale): name for scale, name in choice.items()}
    if missing := [scale for scale in scales if scale not in named]:
        raise FeatstoreError(f"No encoder is given for {missing[0]}. Add one, or drop that scale.")
    places = {scale: _locate(named[scale], scale) for scale in scales}
    loaded = {place: _read(*place) for place in set(places.values())}
    for scale, place in places.items():
        if (record := loaded[place].pretraining) and record.scale != scale:
            raise FeatstoreError(
                f"The encoder {place[0]} was trained for {record.scale}, not for {scale}. "
                "Give the folder that `pretrain` wrote, or choose its scale with --scales."
            )
    return {scale: loaded[place] for scale, place in places.items()}


def _locate(name: EncoderName, scale: str) -> tuple[Path, str]:
    path = Path(name).expanduser()
    if path.is_file():
        return path, path.name
    if path.is_dir():
        for file in (*(path / f"{scale}{suffix}" for suffix in SUFFIXES), path / WEIGHTS_FILE):
            if file.is_file():
                return file, file.name
        raise FeatstoreError(
            f"The encoder folder {path} has no weights for {scale}. "
            f"Add {scale}.safetensors, or leave that scale out of --scales."
        )
    if not is_hub_name(name):
        raise FeatstoreError(
            f"There is no encoder at {name}. Give a weights file, a folder of them, or a Hugging "
            "Face name such as timm/resnet50.tv_in1k."
        )
    repository = Repository(str(name))
    if not is_standard_config(repository.json(CONFIG_FILE)):
        raise FeatstoreError(
            f"{name} is not a standard ResNet-50 with ImageNet input scaling. Choose one that is."
        )
    return repository.file(WEIGHTS_FILE), str(name)


def is_standard_config(config: dict[str, Any]) -> bool:
    """Some variants have ResNet-50's tensors and yet compute something else."""
    timm = config.get("pretrained_cfg", {})
    scaling = timm.get("mean", INPUT_MEAN), timm.get("std", INPUT_STD)
    return (
        config.get("architecture", "resnet50") == "resnet50"
        and not config.get("downsample_in_bottleneck")
        and np.allclose(scaling, (INPUT_MEAN, INPUT_STD))
    )


def has_resnet50(path: Path) -> bool:
    """Whether a safetensors file holds a ResNet-50's tensors, and no further layers."""
    try:
        _whole_backbone(path, path.name)
    except FeatstoreError:
        return False
    return True


def _whole_backbone(path: Path, name: str) -> dict[str, torch.Tensor]:
    found = _backbone_tensors(read_tensors(path), name)
    shapes = tensor_shapes()
    advice = (
        "Give the weights of a standard ResNet-50, or another model's folder with its config.json."
    )
    for key, shape in shapes.items():
        if key not in found:
            raise FeatstoreError(f"The encoder {name} lacks the tensor {key}. {advice}")
        if (actual := tuple(found[key].shape)) != shape:
            raise FeatstoreError(f"In {name}, {key} has shape {actual}, not {shape}. {advice}")
    for key in found.keys() - shapes.keys():
        if key.startswith("layer") and not key.endswith("num_batches_tracked"):
            raise FeatstoreError(f"The encoder {name} has an extra layer, {key}. {advice}")
    return {key: found[key] for key in sorted(shapes)}


def _read(path: Path, name: str) -> ResNet50:
    tensors = {k: v.detach().float().contiguous() for k, v in _whole_backbone(path, name).items()}
    require_finite(tensors, name)
    text = read_metadata(path).get(RECORD)
    record = documents.decode(text.encode(), Pretraining, str(path)) if text else None
    return ResNet50(name=name, tensors=tensors, digest=weights_digest(tensors), pretraining=record)


def _backbone_tensors(content: Mapping[str, torch.Tensor], name: str) -> dict[str, torch.Tensor]:
    """The tensors without the prefixes and wrappers that training code puts around them."""
    flat = {_from_transformers(key): value for key, value in content.items()}
    prefixes = [key.removesuffix(_LAST) for key in flat if key.endswith(_LAST)]
    # MoCo saves two networks, and its query encoder is the one to keep.
    prefixes = [p for p in prefixes if p.endswith("encoder_q.")] or prefixes or [""]
    if len(prefixes) > 1:
        raise FeatstoreError(
            f"The encoder {name} holds several networks ({', '.join(prefixes)}). "
            "Save the one you want on its own."
        )
    return {k.removeprefix(prefixes[0]): v for k, v in flat.items() if k.startswith(prefixes[0])}


def _from_transformers(key: str) -> str:
    """The transformers library has the same network under other names."""
    pattern = (
        r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\."
        r"(?:shortcut|layer\.(\d)))\.(convolution|normalization)\.(\w+)"
    )
    if not (match := re.fullmatch(pattern, key)):
        return key
    stage, block, layer, kind, part = match.groups()
    conv = kind == "convolution"
    if stage is None:
        return f"{'conv' if conv else 'bn'}1.{part}"
    name = f"{'conv' if conv else 'bn'}{int(layer) + 1}" if layer else f"downsample.{int(not conv)}"
    return f"layer{int(stage) + 1}.{block}.{name}.{part}"
