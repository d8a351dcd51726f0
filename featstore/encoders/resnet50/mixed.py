"""ResNet-50 with 8-bit convolutions, close enough to float32 to share its feature space.

The stem, most of the first block and every residual sum stay in float32. The other convolutions
take bytes, and each channel has a step of its own. Activations are held in units of that step, so
that all scaling folds into the weights. The steps come from a calibration that is built in.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files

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
"""By the name of a layer and one of these endings. `benchmarks/calibration.py` measures it.

- `.steps`, (O,): what one unit of each output channel stands for.
- `.weight_steps`, (O,): the same for its weights, where the layer takes bytes.
- `.round_up`: a bit for each of those weights, chosen so that their errors cancel on tissue.
- `.bias`, (O,): with what rounding takes from the mean output put back.
"""

MIN_TEXTURE = 2
"""The least mean difference between neighbouring pixels, of 255, that a patch needs for 8 bits.

In a flatter one the rounding errors are alike everywhere, and pooling does not average them out.
"""

MAX_CLIPPED = 1e-3
"""The share of a layer's values that may be clipped, summed over the layers of one patch."""

_TOP = 255
_TRIAL_COSINE = 0.995  # a regular pattern repeats its rounding errors, and keeps only 0.9989
_CPU = torch.device("cpu")
FLOAT_LAYERS = ("conv1", "layer1.0.conv1", "layer1.0.conv2", "layer1.0.downsample.0")


def calibration_file(digest: str) -> str:
    return f"calibration-{digest[:16]}.safetensors"


@cache
def calibration_of(digest: str) -> Calibration:
    """That of the weights with this digest. It is empty unless they are proven in 8 bits."""
    file = files(__package__).joinpath(calibration_file(digest))
    return safetensors.torch.load(file.read_bytes()) if file.is_file() else {}


def whole_weights(weight: Tensor, calibration: Calibration, layer: Layer, source: Layer) -> Tensor:
    """A layer's folded (O, I, H, W) weight as int8, for an input in the steps of `source`."""
    units = calibration[f"{source.conv}.steps"] / calibration[f"{layer.conv}.weight_steps"][:, None]
    up = np.unpackbits(calibration[f"{layer.conv}.round_up"].numpy()).view(np.int8)
    return (
        (weight * units[..., None, None]).floor_().char().add_(torch.from_numpy(up).view_as(weight))
    )


def wiring() -> list[list[tuple[Layer, Layer, Layer]]]:
    """By block: each layer, the one in whose steps its input is, and the same for its output."""
    blocks, before = [], STEM
    for narrow, spatial, widen, *shortcut in bottlenecks():
        inner = [(narrow, before, narrow), (spatial, narrow, spatial), (widen, spatial, widen)]
        blocks.append(inner + [(layer, before, widen) for layer in shortcut])
        before = widen
    return blocks


class _ByteConv:
    """Takes bytes. It gives bytes, or float32 where its output is part of a residual sum."""

    def __init__(self, whole: Tensor, steps: Tensor, bias: Tensor, layer: Layer) -> None:
        geometry = [layer.stride] * 2, [layer.padding] * 2, [1, 1], 1
        usual = [CPU_BATCH, layer.shape[1], layer.side, layer.side]
        packed = torch.ops.onednn.qconv_prepack(whole, steps, 1.0, 0, *geometry, usual)
        self._weights = 1.0, 0, packed, steps, torch.zeros(len(whole), dtype=torch.int64)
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


def as_input(conv: Callable[..., Tensor], x: Tensor, clipped: Tensor | None = None) -> Tensor:
    """(N, C, H, W) in the type that `conv` takes.

    Its share of clipped values is added to `clipped`, which is (N,) or (N, 1, H, W).
    """
    if isinstance(conv, _ByteConv) and x.is_floating_point():
        x = _to_bytes(x)
    if clipped is not None and not x.is_floating_point():
        values = x.permute(0, 2, 3, 1).numpy().reshape(clipped.numel(), -1)
        if values.max() == _TOP:
            places = np.flatnonzero(values == _TOP) // values.shape[1]
            np.add.at(clipped.view(-1).numpy(), places, np.float32(1 / values.shape[1]))
    return x


class MixedLayers:
    """A convolution for each layer, to be called like those of `Backbone`."""

    def __init__(
        self, tensors: Mapping[str, Tensor], calibration: Calibration, *, padded: bool = True
    ) -> None:
        def conv(layer: Layer, source: Layer, unit: Layer) -> Callable[..., Tensor]:
            weight, bias = folded(tensors, layer)
            into = calibration[f"{unit.conv}.steps"]
            layer = layer._replace(padded=padded)
            if layer.conv in FLOAT_LAYERS:
                weight = weight / into[:, None, None, None]
                return float_conv(weight, bias / into, layer, _CPU, torch.float32)
            steps, bias = (calibration[f"{layer.conv}.{part}"] for part in ("weight_steps", "bias"))
            whole = whole_weights(weight, calibration, layer, source)
            return _ByteConv(whole, steps / into, bias / into, layer)

        blocks = wiring()
        self.stem = conv(STEM, STEM, STEM)
        self.blocks = [[conv(*wired) for wired in block] for block in blocks]
        self.gain = calibration[f"{blocks[-1][2][0].conv}.steps"]
        """(2048,): turns the last block's output into features."""


class MixedBackbone:
    """Called like a `Backbone`. A patch that is flat, or leaves the ranges, runs in float32.

    Building it raises `RuntimeError` if this machine computes it wrongly.
    """

    def __init__(self, tensors: Mapping[str, Tensor], calibration: Calibration) -> None:
        self._layers = MixedLayers(tensors, calibration)
        self._scaled = input_scaling(_CPU, torch.float32)
        self._exact = Backbone(tensors, _CPU, torch.float32)
        waves = (torch.arange(STEM.side) / torch.tensor([2.0, 3.0, 5.0])[:, None]).sin()
        trial = 170 + 30 * waves[None, :, :, None] * waves.roll(1, 0)[None, :, None]
        cosine = torch.cosine_similarity(self.in_8_bits(trial)[0], self._exact(trial))
        if not cosine >= _TRIAL_COSINE:
            raise RuntimeError("8-bit convolutions give wrong results on this machine")

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        rows = pixels.new_empty(len(pixels), len(self._layers.gain))
        done = texture(pixels) >= MIN_TEXTURE
        if done.any():
            (tried,) = done.nonzero(as_tuple=True)
            rows[tried], done[tried] = self.in_8_bits(pixels[tried])
        if not done.all():
            rows[~done] = self._exact(pixels[~done])
        return rows

    def in_8_bits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The rows, and (N,) whether each patch stayed within the calibrated range."""
        clipped = pixels.new_zeros(len(pixels))
        fed = partial(as_input, clipped=clipped)
        x = max_pool(self._layers.stem(self._scaled(pixels)))
        for narrow, spatial, widen, *shortcut in self._layers.blocks:
            given = fed(narrow, x)
            inner = fed(widen, spatial(fed(spatial, narrow(given))))
            x = widen(inner, onto=shortcut[0](given, relu=False) if shortcut else x)
        return x.mean((2, 3)) * self._layers.gain, clipped <= MAX_CLIPPED


def texture(pixels: Tensor) -> Tensor:
    """(N,) mean differences between the green of neighbouring pixels in a row."""
    return pixels[:, 1].diff().abs_().mean((1, 2))
