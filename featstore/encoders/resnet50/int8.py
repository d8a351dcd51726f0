"""ResNet-50 in 8-bit integers, for CPUs with VNNI.

The quantised model follows from the weights and from one range per layer, by plain arithmetic. A
store keeps the ranges in its feature space, so every lab that adds to it builds the same model.
"""

from collections import defaultdict
from collections.abc import Mapping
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
from featstore.runtime import has_int8, torch_defaults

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


class _Conv:
    def __init__(self, tensors: Mapping[str, Tensor], layer: Layer, reach: float) -> None:
        weight, self._bias = folded(tensors, layer)
        self._steps = (weight.abs().amax((1, 2, 3)) / 127).clamp(min=1e-10)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._geometry = [layer.stride] * 2, [layer.shape[-1] // 2] * 2, [1, 1], 1
        self._reach = reach
        self._weight = torch.ops.onednn.qconv_prepack(
            (weight / self._steps[:, None, None, None]).round().to(torch.int8),
            self._steps,
            0.5,  # only whether the input has a step and a zero matters here
            _INPUT_ZERO if layer == STEM else 0,
            *self._geometry,
            [CPU_BATCH, layer.shape[1], layer.side, layer.side],
        )

    def __call__(
        self, x: _Quantised, *, relu: bool = True, onto: _Quantised | None = None
    ) -> _Quantised:
        ops, weights = torch.ops.onednn, (self._weight, self._steps, self._zeros)
        step, zero = (self._reach / 255, 0) if relu else (self._reach / 127, 128)
        rest = self._bias, *self._geometry, step, zero, None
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
        if not has_int8() or ranges.keys() != {layer.conv for layer in layers}:
            raise FeatureSpaceError(
                "These int8 features cannot be computed here: that needs a CPU with AVX-512 VNNI, "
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
