"""`--precision int8`: ResNet-50 in 8-bit integers throughout, which is fast with VNNI.

The quantised model follows from the weights and from one range per layer, by plain arithmetic. A
store keeps the ranges in its feature space, so every lab that adds to it builds the same model.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.encoders.device import CPU_BATCH
from featstore.encoders.resnet50.network import (
    INPUT_MEAN,
    INPUT_STD,
    STEM,
    Backbone,
    Layer,
    bottlenecks,
    folded,
    max_pool,
    through_blocks,
)
from featstore.errors import FeatureSpaceError
from featstore.runtime import has_onednn, torch_defaults

Ranges = Mapping[str, float]
"""By layer name, the largest output that is kept; larger ones are clipped."""

_INPUT_STEP, _INPUT_ZERO = 0.0187, 114  # scaled pixels lie from -2.12 to 2.64
_PERCENTILE = 95


class _Quantised(NamedTuple):
    """A quantised tensor, whose real values are `(values - zero) * step`."""

    values: Tensor
    step: float
    zero: int = 0


@torch_defaults()
def calibrate(tensors: Mapping[str, Tensor], patches: Tensor) -> dict[str, float]:
    """Each layer's range on (N, 3, 224, 224) real patches: a high one of the patches' peaks."""
    peaks: dict[str, list[float]] = defaultdict(list)

    def watch(layer: Layer, output: Tensor) -> Tensor:
        peaks[layer.conv] += output.abs().amax((1, 2, 3)).tolist()
        return output

    backbone = Backbone(tensors, torch.device("cpu"), torch.float32, watch)
    for batch in patches.split(CPU_BATCH):
        backbone(batch)
    return {
        name: float(f"{max(np.percentile(p, _PERCENTILE), 1e-6):.3g}") for name, p in peaks.items()
    }


@cache
def pairs_saturate() -> bool:
    """Without VNNI, oneDNN adds the products of two neighbouring channels in 16 bits.

    Trying it follows ONEDNN_MAX_CPU_ISA, which the CPU's own flags do not.
    """
    ops, geometry = torch.ops.onednn, ([1, 1], [0, 0], [1, 1], 1)
    steps, zeros = torch.ones(64, dtype=torch.float32), torch.zeros(64, dtype=torch.int64)
    x = torch.full((1, 8, 8, 64), 255, dtype=torch.uint8).permute(0, 3, 1, 2)
    weight = torch.full((64, 64, 1, 1), 127, dtype=torch.int8)
    weight = ops.qconv_prepack(weight, steps, 1.0, 0, *geometry, x.shape)
    output = 1.0, 0, torch.float32, "none", (), ""
    y = ops.qconv_pointwise(x, 1.0, 0, weight, steps, zeros, None, *geometry, *output)
    return bool((y != 64 * 255 * 127).any())


def _spaced(x: Tensor) -> Tensor:
    """A zero after each channel of (N, C, H, W): the same sums, in twice the time, on any CPU."""
    return (
        x.permute(0, 2, 3, 1)
        .short()
        .bitwise_and_(255)
        .contiguous()
        .view(x.dtype)
        .permute(0, 3, 1, 2)
    )


class _Conv:
    def __init__(self, tensors: Mapping[str, Tensor], layer: Layer, reach: float) -> None:
        weight, self._bias = folded(tensors, layer)
        self._steps = (weight.abs().amax((1, 2, 3)) / 127).clamp(min=1e-10)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._geometry = [layer.stride] * 2, [layer.padding] * 2, [1, 1], 1
        self._reach = reach
        weight = (weight / self._steps[:, None, None, None]).round().to(torch.int8)
        weight = _spaced(weight).contiguous() if pairs_saturate() else weight
        self._weight = torch.ops.onednn.qconv_prepack(
            weight,
            self._steps,
            0.5,  # only whether the input has a step and a zero matters here
            _INPUT_ZERO if layer == STEM else 0,
            *self._geometry,
            [CPU_BATCH, weight.shape[1], layer.side, layer.side],
        )

    def __call__(
        self, x: _Quantised, *, relu: bool = True, onto: _Quantised | None = None
    ) -> _Quantised:
        ops, weights = torch.ops.onednn, (self._weight, self._steps, self._zeros)
        step, zero = (self._reach / 255, 0) if relu else (self._reach / 127, 128)
        rest = self._bias, *self._geometry, step, zero, None
        if pairs_saturate():
            x = x._replace(values=_spaced(x.values))
        if onto is None:
            y = ops.qconv_pointwise(*x, *weights, *rest, "relu" if relu else "none", [], "")
        else:
            summed = onto.step, onto.zero, "sum", 1.0, "relu", (), ""
            y = ops.qconv2d_pointwise.binary(*x, *weights, onto.values, *rest, *summed)
        return _Quantised(y, step, zero)


class Int8Backbone:
    """Called like a `Backbone`."""

    def __init__(self, tensors: Mapping[str, Tensor], ranges: Ranges) -> None:
        layers = (STEM, *(layer for block in bottlenecks() for layer in block))
        if not has_onednn() or ranges.keys() != {layer.conv for layer in layers}:
            raise FeatureSpaceError(
                "These int8 features cannot be computed here: that needs an x86 CPU with AVX2, "
                "and a range for each layer. Use another machine, or a store of float features."
            )
        self._stem = _Conv(tensors, STEM, ranges[STEM.conv])
        self._blocks = [
            [_Conv(tensors, layer, ranges[layer.conv]) for layer in block]
            for block in bottlenecks()
        ]
        mean, std = (torch.tensor(values)[:, None, None] for values in (INPUT_MEAN, INPUT_STD))
        self._gain = 1 / (255 * std * _INPUT_STEP)
        self._offset = _INPUT_ZERO - mean / (std * _INPUT_STEP)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        scaled = (pixels * self._gain).add_(self._offset).round_().short().byte()
        x = self._stem(
            _Quantised(
                scaled.contiguous(memory_format=torch.channels_last), _INPUT_STEP, _INPUT_ZERO
            )
        )
        x = through_blocks(x._replace(values=max_pool(x.values)), self._blocks)
        return x.values.float().mean((2, 3)) * x.step
