"""Any `torch.nn.Module` as an `Encoder`: resize, crop and scale its input, and autocast it."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from featstore.encoders.encoder import Arithmetic, Encoder, Network
from featstore.encoders.settings import EncoderSettings
from featstore.errors import FeatstoreError, SettingsError
from featstore.runtime import torch_defaults
from featstore.store.space import MAX_DIM, Pooling, Recipe
from featstore.units import MicronsPerPixel, PatchPixels

_BATCH_TOLERANCE = 1e-3  # of a vector's length; the order of float32 sums moves it far less


@dataclass(frozen=True)
class Built:
    """`module` is float32 on the CPU, and takes scaled pixels to (N, D) by this `pooling`."""

    module: nn.Module
    pooling: Pooling
    architecture: str
    weights: str


class Model(ABC):
    """An architecture with its weights. This is what a Dask worker is sent."""

    brings_code: ClassVar[bool] = False

    @abstractmethod
    def build(self, side: PatchPixels, pooling: Pooling | None) -> Built:
        """For images of this side. Without a `pooling`, it chooses its usual one."""

    def to_bytes(self, name: str, settings: EncoderSettings) -> bytes:
        raise FeatstoreError(
            f"The encoder {name} needs code of its own, and a pack never holds code. "
            "Leave out --encoder, and tell the receiver where to get it."
        )


@dataclass(frozen=True, kw_only=True)
class TorchEncoder(Encoder):
    """Made by `torch_encoder`."""

    model: Model
    built: Built
    settings: EncoderSettings
    dim: int

    def recipe(self, mpp: MicronsPerPixel) -> Recipe:
        return Recipe(
            mpp=mpp,
            dim=self.dim,
            encoder=self.name,
            weights=self.digest,
            architecture=self.built.architecture,
            licence=self.licence,
            **self.settings.model_dump(),
        )

    def network(self, device: torch.device, how: Arithmetic) -> Network:
        return _Network(self.built.module, self.settings, device, how.dtype)

    def network_key(self) -> object:
        """Two modules with the same layers and weights may still run other code."""
        return super().network_key(), id(self.model)

    def to_bytes(self) -> bytes:
        return self.model.to_bytes(self.name, self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        # The receiver takes the digests again, from the model that really arrived.
        return torch_encoder, (self.name, self.model, self.settings, self.licence)


def torch_encoder(
    name: str, model: Model, settings: EncoderSettings, licence: str | None = None
) -> TorchEncoder:
    """Builds the model, and runs it to find its width."""
    settings = complete(name, settings)
    with explained(name), torch_defaults(), torch.random.fork_rng(devices=[]):
        built = model.build(settings.input_px, settings.pooling)
        built = replace(built, module=built.module.eval().requires_grad_(False))
        assert settings.patch_px is not None
        grey = torch.full((1, 3, settings.patch_px, settings.patch_px), 128.0)
        network = _Network(built.module, settings, grey.device, grey.dtype)
        shape = network(grey).shape
        if len(shape) != 2 or shape[0] != 1 or not 0 < shape[1] <= MAX_DIM:
            raise FeatstoreError(
                f"For one patch the encoder {name} gives the shape {tuple(shape)}, and (1, D) with "
                f"D up to {MAX_DIM:,} is needed. Choose another --pooling."
            )
        if model.brings_code:
            _require_own_rows(name, network, settings.patch_px)
    return TorchEncoder(
        name=name,
        digest=built.weights,
        model=model,
        built=built,
        settings=settings.model_copy(update={"pooling": built.pooling}),
        dim=shape[1],
        licence=licence,
    )


def _require_own_rows(name: str, network: Network, side: PatchPixels) -> None:
    """The probe cannot show this fault, since every machine gives it the same batch."""
    patches = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0)) * 127
    patches[0] += 128
    alone, together = network(patches[1:]), network(patches)
    if len(together) != 2 or (together[1] - alone).norm() > _BATCH_TOLERANCE * alone.norm():
        raise FeatstoreError(
            f"The encoder {name} gives a patch another vector in another batch. Look for batch "
            "normalisation without running statistics, attention without batch_first, or dropout "
            "that ignores evaluation mode."
        )


def complete(name: str, settings: EncoderSettings) -> EncoderSettings:
    """The settings in their simplest form, if they are enough to run a model."""
    if settings.input_mean is None or settings.input_std is None:
        raise SettingsError(
            f"The encoder {name} does not say how its input is scaled. Give --input-mean and "
            "--input-std, for RGB from 0 to 1. ImageNet's are 0.485,0.456,0.406 and "
            "0.229,0.224,0.225."
        )
    if settings.input_px > (side := settings.resize_px or settings.patch_px or 0):
        raise SettingsError(
            f"The encoder {name} cannot crop {settings.crop_px} px from {side} px. "
            "Give a smaller --crop-px."
        )
    return settings.simplified()


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Model code raises nearly anything when its configuration, weights or input do not fit."""
    try:
        yield
    except (FeatstoreError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise FeatstoreError(
            f"The encoder {name} cannot be built or run ({type(error).__name__}: {cause}). Check "
            "that its weights fit its configuration, and any --patch-px its architecture. Give a "
            "copy of a catalogue model as NAME=DIR; see `featstore encoders`."
        ) from error


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class _Network:
    def __init__(
        self, module: nn.Module, settings: EncoderSettings, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._module = _copy_for(module, device, dtype)
        self._settings, self._kind, self._dtype = settings, device.type, dtype
        scaling = torch.tensor([settings.input_mean, settings.input_std], device=device)
        self._mean, self._std = 255 * scaling[..., None, None]

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        settings = self._settings
        if settings.resize_px and settings.interpolation:
            pixels = functional.interpolate(
                pixels, settings.resize_px, mode=settings.interpolation, antialias=True
            ).clamp_(0, 255)
        if side := settings.crop_px:
            start = round((pixels.shape[-1] - side) / 2)
            pixels = pixels[..., start : start + side, start : start + side]
        scaled = (pixels - self._mean).div_(self._std)
        if self._dtype == torch.float32:
            return self._module(scaled).float()
        with torch.autocast(self._kind, self._dtype):
            return self._module(scaled).float()


def _copy_for(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy that shares each tensor it can. Weights that autocast would cast are cast once."""
    if (device.type, dtype) == ("cpu", torch.float32):
        return module
    tensors: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in module.buffers()}
    for layer in module.modules():
        cast = dtype if type(layer) in (nn.Linear, nn.Conv2d) else None
        for parameter in layer.parameters(recurse=False):
            tensors[id(parameter)] = nn.Parameter(parameter.to(device, cast), requires_grad=False)
    return copy.deepcopy(module, tensors)
