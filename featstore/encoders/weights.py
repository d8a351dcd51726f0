"""Finds ResNet-50 weights by name, file or folder, and reads them whole or not at all."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from featstore.encoders.resnet import INPUT_MEAN, INPUT_STD, tensor_shapes
from featstore.errors import FeatstoreError
from featstore.store import documents
from featstore.store.records import Pretraining
from featstore.units import scale_name

DEFAULT_ENCODER = "timm/resnet50.tv_in1k"

EncoderName = str | os.PathLike[str]
EncoderChoice = EncoderName | Mapping[str, EncoderName]

_HUB_FILE = "model.safetensors"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pth.tar")
_RECORD = "featstore"
_LAST = "layer4.2.conv3.weight"


@dataclass(frozen=True)
class Encoder:
    """Float32 tensors under torchvision's names. `name` holds no path, since stores keep it."""

    name: str
    tensors: dict[str, torch.Tensor]
    digest: str
    pretraining: Pretraining | None = None
    int8_ranges: dict[str, float] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # For Dask. The receiver takes the digest again, from the tensors that really arrived.
        data = safetensors.torch.save(self.tensors)
        return _received, (self.name, data, self.pretraining, self.int8_ranges)


def _received(name: str, data: bytes, *rest: Any) -> Encoder:
    tensors = safetensors.torch.load(data)
    return Encoder(name, tensors, _digest(tensors), *rest)


def load_encoders(choice: EncoderChoice, scales: Sequence[str]) -> dict[str, Encoder]:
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


def encoder_bytes(tensors: Mapping[str, torch.Tensor], record: Pretraining | None) -> bytes:
    """A weights file that `load_encoders` reads: the backbone's tensors, and its record."""
    backbone = {key: tensors[key].detach().float().cpu().contiguous() for key in tensor_shapes()}
    metadata = {_RECORD: documents.encode(record).decode()} if record else None
    return safetensors.torch.save(backbone, metadata)


def is_hub_name(name: EncoderName) -> bool:
    """Whether it reads as `owner/model`, and as no file's name."""
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(shaped) and not str(name).endswith(_SUFFIXES)


def short_name(choice: EncoderChoice) -> str:
    """For a feature set: the last part of a hub name or a path, without a file's extension."""
    name = (
        Path(next(iter(choice.values())) if isinstance(choice, Mapping) else choice).resolve().name
    )
    stem = re.sub(f"({'|'.join(map(re.escape, _SUFFIXES))})$", "", name)
    return re.sub(r"[^A-Za-z0-9._-]+", "_", stem).strip("._-")[:64] or "encoder"


def _locate(name: EncoderName, scale: str) -> tuple[Path, str]:
    path = Path(name).expanduser()
    if path.is_file():
        return path, path.name
    if path.is_dir():
        for file in (*(path / f"{scale}{suffix}" for suffix in _SUFFIXES), path / _HUB_FILE):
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
    weights = _download(str(name), _HUB_FILE)
    _check_hub_config(str(name), json.loads(_download(str(name), "config.json").read_bytes()))
    return weights, str(name)


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cache comes first: no waiting on the network, and no new weights between two runs.
    if isinstance(cached := try_to_load_from_cache(name, file), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the types depend on the hub library's HTTP client
        raise FeatstoreError(
            f"Cannot download {file} of {name} from Hugging Face ({type(error).__name__}). Check "
            f"the name. Without a network, fetch https://huggingface.co/{name}/resolve/main/"
            f"{_HUB_FILE} on another machine, and give that file to --encoder."
        ) from error


def _check_hub_config(name: str, config: dict[str, Any]) -> None:
    """Some variants have ResNet-50's tensors and yet compute something else."""
    timm = config.get("pretrained_cfg", {})
    scaling = timm.get("mean", INPUT_MEAN), timm.get("std", INPUT_STD)
    if (
        config.get("architecture", "resnet50") != "resnet50"
        or config.get("downsample_in_bottleneck")
        or not np.allclose(scaling, (INPUT_MEAN, INPUT_STD))
    ):
        raise FeatstoreError(
            f"{name} is not a standard ResNet-50 with ImageNet input scaling. Choose one that is, "
            "or compute its vectors yourself and store them with `featstore.create_store`."
        )


def _read(path: Path, name: str) -> Encoder:
    found = _backbone_tensors(_load_file(path), name)
    shapes = tensor_shapes()
    advice = "Give the weights of a standard ResNet-50."
    for key, shape in shapes.items():
        if key not in found:
            raise FeatstoreError(f"The encoder {name} lacks the tensor {key}. {advice}")
        if (actual := tuple(found[key].shape)) != shape:
            raise FeatstoreError(f"In {name}, {key} has shape {actual}, not {shape}. {advice}")
    for key in found.keys() - shapes.keys():
        if key.startswith("layer") and not key.endswith("num_batches_tracked"):
            raise FeatstoreError(f"The encoder {name} has an extra layer, {key}. {advice}")
    tensors = {key: found[key].detach().float().contiguous() for key in sorted(shapes)}
    for key, tensor in tensors.items():
        if not np.isfinite(tensor.numpy()).all():
            raise FeatstoreError(f"In {name}, {key} holds NaN or infinity. Give sound weights.")
    return Encoder(name, tensors, _digest(tensors), _pretraining(path))


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(key.encode())
        digest.update(tensors[key].numpy().data)
    return digest.hexdigest()


def _pretraining(path: Path) -> Pretraining | None:
    if path.suffix.lower() != ".safetensors":
        return None
    with safetensors.safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(_RECORD)
    return documents.decode(text.encode(), Pretraining, str(path)) if text else None


def _load_file(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # an unpickler raises nearly anything on a foreign file
        raise FeatstoreError(
            f"Cannot read {path} as weights: it is damaged, is another kind of file, or holds "
            "Python objects, which are never run. Give a safetensors file or a plain state dict."
        ) from error


def _backbone_tensors(content: Any, name: str) -> dict[str, torch.Tensor]:
    """The tensors without the prefixes and wrappers that training code puts around them."""
    flat = {_from_transformers(key): value for key, value in _flatten(content).items()}
    prefixes = [key.removesuffix(_LAST) for key in flat if key.endswith(_LAST)]
    # MoCo saves two networks, and its query encoder is the one to keep.
    prefixes = [p for p in prefixes if p.endswith("encoder_q.")] or prefixes or [""]
    if len(prefixes) > 1:
        raise FeatstoreError(
            f"The encoder {name} holds several networks ({', '.join(prefixes)}). "
            "Save the one you want on its own."
        )
    return {k.removeprefix(prefixes[0]): v for k, v in flat.items() if k.startswith(prefixes[0])}


def _flatten(content: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    if isinstance(content, torch.Tensor):
        return {prefix.removesuffix("."): content}
    children = content.items() if isinstance(content, Mapping) else ()
    return {k: v for key, child in children for k, v in _flatten(child, f"{prefix}{key}.").items()}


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
