"""ResNet-50 with 8-bit convolutions, close enough to float32 to share its feature space.

The stem, most of the first block and every residual sum stay in float32. The other convolutions
take bytes, and each channel has a step of its own. Activations are held in units of that step, so
that all scaling folds into the weights. The steps come from a calibration that is built in.
"""

from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from itertools import pairwise

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from featstore.encoders.device import CPU_BATCH
from featstore.encoders.resnet50.network import (
    STEM,
    Backbone,
    Layer,
    bottlenecks,
    float_conv,
    folded,
    input_scaling,
    max_pool,
)

Calibration = Mapping[str, Tensor]
"""By layer name, (2, C): the step of each output channel, and its mean."""

MIN_TEXTURE = 2
"""The least mean difference between neighbouring pixels, of 255, that a patch needs for 8 bits.

In a flatter one the rounding errors are alike everywhere, and pooling does not average them out.
"""

MAX_CLIPPED = 3e-4
"""The share of a layer's values that may be clipped, summed over the layers of one patch."""

_TOP = 255
_CPU = torch.device("cpu")
_FLOAT_LAYERS = ("conv1", "layer1.0.conv1", "layer1.0.conv2", "layer1.0.downsample.0")


def calibration_file(digest: str) -> str:
    return f"calibration-{digest[:16]}.safetensors"


@cache
def calibration_of(digest: str) -> Calibration:
    """That of the weights with this digest. It is empty unless they are proven in 8 bits."""
    file = files(__package__).joinpath(calibration_file(digest))
    found = safetensors.torch.load(file.read_bytes()) if file.is_file() else {}
    return {name: values.float() for name, values in found.items()}


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(O, I, H, W) as whole numbers, and the (O,) steps that they stand for.

    Without VNNI the products of input channels 2k and 2k + 1 are added in 16 bits. That cannot
    saturate while neither weight nor their sum passes 128, which costs far less than a whole bit.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    peak = torch.maximum(weight.abs().amax((1, 2, 3)), pairs.abs().amax((1, 2, 3)))
    steps = (peak / 127).clamp(min=1e-12)
    return (weight / steps[:, None, None, None]).round(), steps


class _ByteConv:
    """Takes bytes. It gives bytes, or float32 where its output is part of a residual sum."""

    def __init__(self, weight: Tensor, bias: Tensor, layer: Layer, mean_input: Tensor) -> None:
        whole, steps = quantise_weight(weight)
        lost = (weight - whole * steps[:, None, None, None]).sum((2, 3))
        bias = bias + (lost * mean_input).sum(1)  # what rounding takes from the mean output
        geometry = [layer.stride] * 2, [layer.padding] * 2, [1, 1], 1
        usual = [CPU_BATCH, layer.shape[1], layer.side, layer.side]
        packed = torch.ops.onednn.qconv_prepack(whole.char(), steps, 1.0, 0, *geometry, usual)
        self._weights = 1.0, 0, packed, steps, torch.zeros(len(weight), dtype=torch.int64)
        self._rest = bias, *geometry, 1.0, 0

    def __call__(self, x: Tensor, *, relu: bool = True, onto: Tensor | None = None) -> Tensor:
        ops = torch.ops.onednn
        if onto is not None:
            summed = torch.float32, 1.0, 0, "sum", 1.0, "relu", (), ""
            return ops.qconv2d_pointwise.binary(x, *self._weights, onto, *self._rest, *summed)
        output = (None, "relu") if relu else (torch.float32, "none")
        return ops.qconv_pointwise(x, *self._weights, *self._rest, *output, [], "")


def _to_bytes(x: Tensor) -> Tensor:
    """Rounds and clips (N, C, H, W) that is not negative. NumPy does it in one pass."""
    values = x.permute(0, 2, 3, 1).numpy()
    if values.max() > _TOP:
        values = np.minimum(values, _TOP)
    rounded = np.add(values, 0.5, out=np.empty(values.shape, np.uint8), casting="unsafe")
    return torch.from_numpy(rounded).permute(0, 3, 1, 2)


def as_input(conv: Callable[..., Tensor], x: Tensor) -> Tensor:
    """`x` in the type that `conv` takes."""
    return _to_bytes(x) if isinstance(conv, _ByteConv) and x.is_floating_point() else x


class MixedLayers:
    """A convolution for each layer, to be called like those of `Backbone`."""

    def __init__(
        self, tensors: Mapping[str, Tensor], calibration: Calibration, *, padded: bool = True
    ) -> None:
        def conv(layer: Layer, source: Layer | None, unit: Layer) -> Callable[..., Tensor]:
            """Its input is in the steps of `source`, and its output in those of `unit`."""
            weight, bias = folded(tensors, layer)
            into = calibration[unit.conv][0]
            steps, means = calibration[source.conv] if source else torch.ones(2, 3)
            weight, bias = weight * (steps / into[:, None])[..., None, None], bias / into
            layer = layer._replace(padded=padded)
            if layer.conv in _FLOAT_LAYERS:
                return float_conv(weight, bias, layer, _CPU, torch.float32)
            return _ByteConv(weight, bias, layer, means / steps)

        blocks = list(bottlenecks())
        sums = [STEM, *(block[2] for block in blocks)]
        self.stem = conv(STEM, None, STEM)
        self.blocks = [
            [
                conv(narrow, before, narrow),
                conv(spatial, narrow, spatial),
                conv(widen, spatial, after),
                *(conv(layer, before, after) for layer in shortcut),
            ]
            for (narrow, spatial, widen, *shortcut), (before, after) in zip(
                blocks, pairwise(sums), strict=True
            )
        ]
        self.gain = calibration[sums[-1].conv][0]
        """(2048,): turns the last block's output into features."""


class MixedBackbone:
    """Called like a `Backbone`. A patch that is flat, or leaves the ranges, runs in float32."""

    def __init__(self, tensors: Mapping[str, Tensor], calibration: Calibration) -> None:
        self._layers = MixedLayers(tensors, calibration)
        self._scaled = input_scaling(_CPU, torch.float32)
        self._exact = cache(lambda: Backbone(tensors, _CPU, torch.float32))

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        rows = pixels.new_empty(len(pixels), len(self._layers.gain))
        done = texture(pixels) >= MIN_TEXTURE
        if done.any():
            (tried,) = done.nonzero(as_tuple=True)
            rows[tried], done[tried] = self.in_8_bits(pixels[tried])
        if not done.all():
            rows[~done] = self._exact()(pixels[~done])
        return rows

    def in_8_bits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The rows, and (N,) whether each patch stayed within the calibrated range."""
        clipped = np.zeros(len(pixels))

        def fed(conv: Callable[..., Tensor], x: Tensor) -> Tensor:
            x = as_input(conv, x)
            if not x.is_floating_point():
                values = x.permute(0, 2, 3, 1).flatten(1).numpy()
                for at in np.flatnonzero(values.max(1) == _TOP):
                    clipped[at] += np.count_nonzero(values[at] == _TOP) / values.shape[1]
            return x

        x = max_pool(self._layers.stem(self._scaled(pixels)))
        for narrow, spatial, widen, *shortcut in self._layers.blocks:
            given = fed(narrow, x)
            inner = fed(widen, spatial(fed(spatial, narrow(given))))
            x = widen(inner, onto=shortcut[0](given, relu=False) if shortcut else x)
        return x.mean((2, 3)) * self._layers.gain, torch.from_numpy(clipped <= MAX_CLIPPED)


def texture(pixels: Tensor) -> Tensor:
    """(N,) mean differences between the green of neighbouring pixels in a row."""
    return pixels[:, 1].diff().abs_().mean((1, 2))
