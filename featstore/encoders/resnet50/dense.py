"""ResNet-50 as stages without padding, for dense extraction."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from featstore.encoders.encoder import Stage
from featstore.encoders.resnet50.mixed import MAX_CLIPPED, Calibration, MixedLayers, as_input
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
    layers = MixedLayers(tensors, calibration, padded=False)
    scaled = input_scaling(torch.device("cpu"), torch.float32)
    *stages, last = _stages(scaled, layers.stem, layers.blocks, watched=True)

    def finish(*maps: Tensor) -> list[Tensor]:
        x, clipped = last.run(*maps)
        return [x.mul_(layers.gain[:, None, None]), clipped / MAX_CLIPPED]

    return [*stages, last._replace(run=finish)]


def _stages(
    scaled: _Conv, stem: _Conv, blocks: Sequence[Sequence[_Conv]], *, watched: bool = False
) -> list[Stage]:
    """A stage ends before a 3 × 3 layer, so only that layer's narrow input needs a margin.

    The maps are that input, the block's own, and if `watched` the share of clipped values.
    """

    def enter(convs: Sequence[_Conv], x: Tensor, *clipped: Tensor) -> list[Tensor]:
        narrow, spatial, _, *shortcut = convs
        given = as_input(narrow, x, *clipped)
        return [as_input(spatial, narrow(given), *clipped), given if shortcut else x, *clipped]

    def start(pixels: Tensor) -> list[Tensor]:
        x = max_pool(stem(scaled(pixels)))[:, :, 1:, 1:]  # less what its padding touched
        return enter(blocks[0], x, *[x.new_zeros(1, 1, *x.shape[2:])] * watched)

    def leave(at: int, stride: int, inner: Tensor, x: Tensor, *maps: Tensor) -> list[Tensor]:
        _, spatial, widen, *shortcut = blocks[at]
        clipped = [avg_pool2d(shares, 3, stride) for shares in maps]
        inner = as_input(widen, spatial(inner), *clipped)
        x = widen(inner, onto=shortcut[0](x, relu=False) if shortcut else x)
        return enter(blocks[at + 1], x, *clipped) if at + 1 < len(blocks) else [x, *clipped]

    strides = (layers[1].stride for layers in bottlenecks())
    return [
        Stage(start, 4, _SHIFT - 7, _SHIFT + 6),
        *(Stage(partial(leave, at, s), s, -1, 2, (0, 1, 0)) for at, s in enumerate(strides)),
    ]
