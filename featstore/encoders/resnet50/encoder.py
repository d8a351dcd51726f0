"""ResNet-50 as an `Encoder`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from featstore.encoders.checkpoints import weights_digest
from featstore.encoders.device import Device
from featstore.encoders.encoder import INT8, MIXED, Arithmetic, Encoder, Network, Stage
from featstore.encoders.resnet50.dense import float_stages, mixed_stages
from featstore.encoders.resnet50.int8 import Int8Backbone
from featstore.encoders.resnet50.mixed import MixedBackbone, calibration_of
from featstore.encoders.resnet50.network import (
    INPUT_MEAN,
    INPUT_STD,
    WIDTH,
    Backbone,
    FusedBackbone,
    tensor_shapes,
)
from featstore.runtime import has_onednn
from featstore.store import documents
from featstore.store.records import Pretraining
from featstore.store.space import Recipe
from featstore.units import PATCH_PX, MicronsPerPixel

RECORD = "featstore"
"""The key of a weights file's metadata that holds its `Pretraining`."""


@dataclass(frozen=True, kw_only=True)
class ResNet50(Encoder):
    tensors: dict[str, Tensor]
    """Float32, under torchvision's names."""
    normalised: bool = True

    def recipe(self, mpp: MicronsPerPixel) -> Recipe:
        return Recipe(
            mpp=mpp,
            patch_px=PATCH_PX,
            dim=WIDTH,
            encoder=self.name,
            weights=self.digest,
            int8_ranges=self.int8_ranges,
            dense=self.dense,
            input_mean=INPUT_MEAN,
            input_std=INPUT_STD,
        )

    def network(self, device: torch.device, how: Arithmetic) -> Network:
        if how == INT8:
            return Int8Backbone(self.tensors, self.int8_ranges or {})
        if how == MIXED:
            return MixedBackbone(self.tensors, calibration_of(self.digest))
        return (FusedBackbone if how.fused else Backbone)(self.tensors, device, how.dtype)

    def as_dense(self) -> Self:
        return replace(self, dense=True)

    def stages(self, device: torch.device, how: Arithmetic) -> list[Stage]:
        if how == MIXED:
            return mixed_stages(self.tensors, calibration_of(self.digest))
        return float_stages(self.tensors, device, how.dtype)

    def faster(self, device: Device) -> list[Arithmetic]:
        fusions = (True, False) if device.is_gpu and not self.dense else (False,)
        floats = [Arithmetic(dtype, fused) for dtype in device.fast_types for fused in fusions]
        mixed = device.torch.type == "cpu" and has_onednn() and calibration_of(self.digest)
        return [MIXED, *floats] if mixed else floats

    def to_bytes(self) -> bytes:
        return encoder_bytes(self.tensors, self.pretraining and self.pretraining.anonymous())

    def __reduce__(self) -> tuple[Any, ...]:
        # The receiver takes the digest again, from the tensors that really arrived.
        rest = {name: value for name, value in vars(self).items() if name != "tensors"}
        return _received, (safetensors.torch.save(self.tensors), rest)


def _received(data: bytes, rest: dict[str, Any]) -> ResNet50:
    tensors = safetensors.torch.load(data)
    return replace(ResNet50(tensors=tensors, **rest), digest=weights_digest(tensors))


def encoder_bytes(tensors: Mapping[str, Tensor], record: Pretraining | None) -> bytes:
    """A weights file that `load_resnets` reads: the backbone's tensors, and its record."""
    backbone = {key: tensors[key].detach().float().cpu().contiguous() for key in tensor_shapes()}
    metadata = {RECORD: documents.encode(record).decode()} if record else None
    return safetensors.torch.save(backbone, metadata)
