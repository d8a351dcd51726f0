"""ResNet-50's convolutional layers for inference, with batch norm folded into the weights.

This computes what torchvision's ResNet-50 does, from the same tensors. It is spelled out because
fusing each ReLU and residual sum into its convolution takes a CPU to its arithmetic limit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from featstore.encoders.device import CPU_BATCH
from featstore.runtime import has_onednn

WIDTH = 2048
INPUT_MEAN = (0.485, 0.456, 0.406)
INPUT_STD = (0.229, 0.224, 0.225)

Value = TypeVar("Value")

_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_NORM_EPSILON = 1e-5


class Layer(NamedTuple):
    """A convolution and its batch norm, under torchvision's names."""

    conv: str
    norm: str
    shape: tuple[int, int, int, int]
    side: int
    """Of its input, for a 224 px patch."""
    stride: int = 1
    padded: bool = True
    """False if the input brings a margin of its own."""

    @property
    def padding(self) -> int:
        return self.shape[-1] // 2 if self.padded else 0


STEM = Layer("conv1", "bn1", (64, 3, 7, 7), 224, 2)


def bottlenecks() -> Iterator[list[Layer]]:
    """Each block's three layers, and a fourth where its shortcut has one."""
    inputs, side = 64, 56
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width, outputs = 64 << stage, 256 << stage
        for block in range(blocks):
            at, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            down = f"{at}.downsample"
            layers = [
                Layer(f"{at}.conv1", f"{at}.bn1", (width, inputs, 1, 1), side),
                Layer(f"{at}.conv2", f"{at}.bn2", (width, width, 3, 3), side, stride),
                Layer(f"{at}.conv3", f"{at}.bn3", (outputs, width, 1, 1), side // stride),
                Layer(f"{down}.0", f"{down}.1", (outputs, inputs, 1, 1), side, stride),
            ]
            yield layers[:3] if block else layers
            inputs, side = outputs, side // stride


def tensor_shapes() -> dict[str, tuple[int, ...]]:
    """The tensors that make up a backbone."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in (STEM, *(layer for block in bottlenecks() for layer in block)):
        shapes[f"{layer.conv}.weight"] = layer.shape
        shapes |= {f"{layer.norm}.{part}": layer.shape[:1] for part in _NORM_PARTS}
    return shapes


def folded(tensors: Mapping[str, Tensor], layer: Layer) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the batch norm's work too."""
    gamma, beta, mean, variance = (tensors[f"{layer.norm}.{part}"] for part in _NORM_PARTS)
    gain = gamma / torch.sqrt(variance + _NORM_EPSILON)
    return tensors[f"{layer.conv}.weight"] * gain[:, None, None, None], beta - mean * gain


def through_blocks(x: Value, blocks: Sequence[Sequence[Callable[..., Value]]]) -> Value:
    """The residual stages, given a convolution for each layer of `bottlenecks`."""
    for narrow, spatial, widen, *shortcut in blocks:
        inner = spatial(narrow(x))
        x = widen(inner, onto=shortcut[0](x, relu=False) if shortcut else x)
    return x


def max_pool(x: Tensor) -> Tensor:
    """3 × 3 with stride 2, of (N, C, H, W) with even sides, after a ReLU.

    On a CPU torch's own also finds indices, and takes several times as long.
    """
    if not x.is_cpu:
        return functional.max_pool2d(x, 3, 2, 1)
    if x.dtype == torch.bfloat16:  # numbers that are not negative have the order of their bits
        return max_pool(x.view(torch.int16)).view(x.dtype)
    for _ in range(2):
        pooled = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        torch.maximum(pooled[:, :, 1:], x[:, :, 1:-1:2], out=pooled[:, :, 1:])
        x = pooled.transpose(2, 3)
    return x.contiguous(memory_format=torch.channels_last)


class _Conv:
    def __init__(
        self, weight: Tensor, bias: Tensor, layer: Layer, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.weight = weight.to(device, dtype, memory_format=torch.channels_last)
        self.bias = bias.to(device, dtype)
        self.stride, self.padding = [layer.stride] * 2, [layer.padding] * 2

    def __call__(self, x: Tensor, *, relu: bool = True, onto: Tensor | None = None) -> Tensor:
        """With `onto`, that tensor is added before the ReLU, and may be overwritten."""
        y = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        if onto is not None:
            y += onto
        return y.relu_() if relu else y


class _OneDnnConv(_Conv):
    """The operators that `torch.compile` emits on a CPU, without its compiler or its wait."""

    def __init__(
        self, weight: Tensor, bias: Tensor, layer: Layer, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(weight, bias, layer, device, dtype)
        self._geometry = self.padding, self.stride, [1, 1], 1
        usual = [CPU_BATCH, layer.shape[1], layer.side, layer.side]
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(
            self.weight, *self._geometry, usual
        )

    def __call__(self, x: Tensor, *, relu: bool = True, onto: Tensor | None = None) -> Tensor:
        ops, layer = torch.ops.mkldnn, (x, self.weight, self.bias, *self._geometry)
        if onto is None:
            return ops._convolution_pointwise(*layer, "relu" if relu else "none", [], "")
        return ops._convolution_pointwise_.binary(onto, *layer, "add", 1.0, "relu", [], "")


class _CudnnConv(_Conv):
    """Bias, sum and ReLU in the convolution's own kernel. Apart, they take longer than it does."""

    def __call__(self, x: Tensor, *, relu: bool = True, onto: Tensor | None = None) -> Tensor:
        geometry = self.stride, self.padding, [1, 1], 1
        if onto is not None:
            return torch.cudnn_convolution_add_relu(x, self.weight, onto, 1, self.bias, *geometry)
        if relu:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *geometry)
        return functional.conv2d(x, self.weight, None, *geometry)


def float_conv(
    weight: Tensor, bias: Tensor, layer: Layer, device: torch.device, dtype: torch.dtype
) -> Callable[..., Tensor]:
    kind = _OneDnnConv if device.type == "cpu" and has_onednn() else _Conv
    return kind(weight, bias, layer, device, dtype)


def input_scaling(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """From (N, 3, H, W) pixels of 0 to 255 to the stem's input."""
    mean, std = 255 * torch.tensor([INPUT_MEAN, INPUT_STD], device=device)[..., None, None]
    return lambda x: (x - mean).div_(std).to(dtype).contiguous(memory_format=torch.channels_last)


class Backbone:
    """(N, 3, 224, 224) float32 pixels from 0 to 255, to (N, 2048) float32. Safe across threads."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
        watch: Callable[[Layer, Tensor], Tensor] | None = None,
    ) -> None:
        """`watch` is shown each layer's output, and returns it."""

        def conv(layer: Layer) -> Callable[..., Tensor]:
            run = float_conv(*folded(tensors, layer), layer, device, dtype)
            return (lambda x, **how: watch(layer, run(x, **how))) if watch else run

        self.dtype = dtype
        self._stem = conv(STEM)
        self._blocks = [[conv(layer) for layer in block] for block in bottlenecks()]
        self._scaled = input_scaling(device, dtype)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        x = self._stem(self._scaled(pixels))
        return through_blocks(max_pool(x), self._blocks).mean((2, 3), dtype=torch.float32)


class FusedBackbone(Backbone):
    """The same through cuDNN's fused kernels, which not every GPU and build of torch has."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self._stem = stem = _CudnnConv(*folded(tensors, STEM), STEM, device, dtype)
        # Tensor cores cannot use 3 channels. So each 2 × 2 pixels become 12 channels of 16, and
        # the 7 × 7 kernel of stride 2 a 4 × 4 kernel of stride 1.
        weight = functional.pixel_unshuffle(functional.pad(stem.weight, (1, 0, 1, 0)), 2)
        weight = functional.pad(weight, (0, 0, 0, 0, 0, 4))
        stem.weight = weight.contiguous(memory_format=torch.channels_last)
        stem.stride, stem.padding = [1, 1], [0, 0]
        blocks = [
            [_CudnnConv(*folded(tensors, c), c, device, dtype) for c in block]
            for block in bottlenecks()
        ]
        for _, _, widen, *shortcut in blocks:
            if shortcut:  # it has no ReLU to be fused with, so its bias goes into the sum
                widen.bias += shortcut[0].bias
        self._blocks = [[*block] for block in blocks]
        mean, std = torch.tensor([INPUT_MEAN, INPUT_STD], device=device)[..., None, None]
        self._gain, self._shift = 1 / (255 * std), -mean / std

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        count, _, height, width = pixels.shape
        x = pixels.new_zeros((count, height // 2 + 3, width // 2 + 3, 16), dtype=self.dtype)
        inside = x[:, 2:-1, 2:-1, :12].unflatten(3, (3, 2, 2))
        squares = pixels.unfold(2, 2, 2).unfold(3, 2, 2).permute(0, 2, 3, 1, 4, 5)
        torch.addcmul(self._shift, squares, self._gain, out=inside)
        x = self._stem(x.permute(0, 3, 1, 2))
        return through_blocks(max_pool(x), self._blocks).mean((2, 3), dtype=torch.float32)
