"""What extraction needs of an encoder: its part of the recipe, and a network for a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from featstore.encoders.device import Device
from featstore.errors import SettingsError
from featstore.store.records import Pretraining
from featstore.store.space import Recipe
from featstore.units import MicronsPerPixel

Network = Callable[[Tensor], Tensor]
"""(N, 3, H, W) float32 pixels from 0 to 255, to (N, D) float32. Several threads call it at once."""


class Arithmetic(NamedTuple):
    """A number type, and whether to use fused kernels that a GPU may lack or run slowly."""

    dtype: torch.dtype
    fused: bool = False

    @property
    def name(self) -> str:
        return "int8+float32" if self == MIXED else str(self.dtype).removeprefix("torch.")


FLOAT32, INT8 = Arithmetic(torch.float32), Arithmetic(torch.int8)
MIXED = Arithmetic(torch.uint8)
"""8-bit convolutions among float32 ones, whose rows stand in for those of float32."""


class Stage(NamedTuple):
    """Layers without padding, from some (1, C, H, W) maps of one area to others.

    Output cell i reads the input from `stride * i + start` up to `stride * i + stop`. The first
    stage takes pixels of 0 to 255. The last gives the features, and in 8 bits also a map whose mean
    is above 1 over a window that has to be redone in float32.
    """

    run: Callable[..., Sequence[Tensor]]
    stride: int
    start: int
    stop: int
    insets: tuple[int, ...] = (0,)
    """For each input map, the cells at every edge that it goes without."""


@dataclass(frozen=True, kw_only=True)
class Encoder(ABC):
    """Weights and the way to run them. It is pickled for Dask workers."""

    name: str
    """Never a path, since stores keep it."""
    digest: str
    """Of the weights."""
    licence: str | None = None
    normalised: bool = False
    """Whether its patches get stain normalisation unless the user says otherwise."""
    pretraining: Pretraining | None = None
    int8_ranges: dict[str, float] | None = None
    dense: bool = False
    """Whether it runs over a whole canvas, as `stages`."""

    @abstractmethod
    def recipe(self, mpp: MicronsPerPixel) -> Recipe:
        """Its recipe at this resolution, without the pixel rule and the stain."""

    @abstractmethod
    def network(self, device: torch.device, how: Arithmetic) -> Network:
        """`how` is `FLOAT32`, one of `faster`, or `INT8` if there are `int8_ranges`."""

    @abstractmethod
    def to_bytes(self) -> bytes:
        """A weights file for a pack, which `load_encoders` reads. It names no slide or patient."""

    def network_key(self) -> object:
        """Encoders of one process whose keys are equal may share a network."""
        return self.recipe(MicronsPerPixel(1))

    def as_dense(self) -> Self:
        raise SettingsError(
            f"--dense is for the standard ResNet-50 on 224 px patches, not {self.name}. "
            "Leave it out, or give this encoder a run of its own with --add."
        )

    def stages(self, device: torch.device, how: Arithmetic) -> list[Stage]:
        """Only where `as_dense` succeeds."""
        raise NotImplementedError

    def faster(self, device: Device) -> list[Arithmetic]:
        """What to try in place of float32, best first. Each is checked on real patches."""
        return [Arithmetic(dtype) for dtype in device.fast_types]
