"""ResNet-50 as stages without padding, for dense extraction."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from featstore.encoders.encoder import Stage
from featstore.encoders.resnet50.mixed import Calibration, MixedLayers, as_input
from featstore.encoders.resnet50.network import (
    STEM,
    Layer,
    bottlenecks,
    float_conv,
    folded,
    input_scaling,
    max_pool,
)

_Conv = Callable[..., Tensor]

_SHIFT = 16  # px: it puts the centre of each last cell in the middle of its 32 × 32 pixels


def float_stages(
    tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> list[Stage]:
    def conv(layer: Layer) -> _Conv:
        return float_conv(*folded(tensors, layer), layer._replace(padded=False), device, dtype)

    blocks = [[conv(layer) for layer in block] for block in bottlenecks()]
    return _stages(input_scaling(device, dtype), conv(STEM), blocks)


def mixed_stages(tensors: Mapping[str, Tensor], calibration: Calibration) -> list[Stage]:
    """Values beyond the calibrated range are clipped: no patch can be redone alone here."""
    layers = MixedLayers(tensors, calibration, padded=False)
    scaled = input_scaling(torch.device("cpu"), torch.float32)
    *stages, last = _stages(scaled, layers.stem, layers.blocks)
    return [*stages, last._replace(run=lambda x: last.run(x).mul_(layers.gain[:, None, None]))]


def _stages(scaled: _Conv, stem: _Conv, blocks: Sequence[Sequence[_Conv]]) -> list[Stage]:
    def start(pixels: Tensor) -> Tensor:
        return max_pool(stem(scaled(pixels)))[:, :, 1:, 1:]  # less what its padding touched

    strides = (layers[1].stride for layers in bottlenecks())
    return [
        Stage(start, 4, _SHIFT - 7, _SHIFT + 6),
        *(Stage(partial(_block, b), s, -1, 2) for b, s in zip(blocks, strides, strict=True)),
    ]


def _block(convs: Sequence[_Conv], x: Tensor) -> Tensor:
    narrow, spatial, widen, *shortcut = convs
    given = as_input(narrow, x)
    inner = as_input(widen, spatial(as_input(spatial, narrow(given))))
    inside = (given if shortcut else x)[:, :, 1:-1, 1:-1]
    inside = inside.clone(memory_format=torch.channels_last)
    return widen(inner, onto=shortcut[0](inside, relu=False) if shortcut else inside)
