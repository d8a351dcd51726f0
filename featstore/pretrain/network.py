"""A ResNet-50 that can be trained, and the arithmetic that it is trained in."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import resnet50

from featstore.encoders.device import Device
from featstore.encoders.resnet50.network import WIDTH, tensor_shapes
from featstore.pretrain.augment import network_input
from featstore.pretrain.hyperparameters import SGD_MOMENTUM, Descent, Precision
from featstore.resources import keep_freed_memory
from featstore.runtime import Shared, overridden, torch_defaults, torch_threads, usable_cores
from featstore.units import PATCH_PX

_CPU_PASS = 16  # more 224 px images than this at once are no faster, and take more memory


class SplitBatchNorm(nn.BatchNorm2d):
    """With `group` set, normalises each run of that many images alone, as several GPUs would.

    It then leaves its running statistics as they are.
    """

    group: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return super().forward(x)
        groups = len(x) // self.group
        if groups == 1 or x.is_cpu:
            parts = [self._normalise(part, 1) for part in x.split(self.group)]
            return torch.cat(parts) if groups > 1 else parts[0]
        return self.folded(x, groups)

    def folded(self, x: Tensor, groups: int) -> Tensor:
        """The groups side by side as channels, so that a GPU gets one call for all of them."""
        count, channels, height, width = x.shape
        pixels = x.permute(0, 2, 3, 1).reshape(groups, -1, channels)
        wide = pixels.transpose(0, 1).reshape(-1, height, width, groups * channels)
        wide = self._normalise(wide.permute(0, 3, 1, 2), groups).permute(0, 2, 3, 1)
        pixels = wide.reshape(-1, groups, channels).transpose(0, 1)
        return pixels.reshape(count, height, width, channels).permute(0, 3, 1, 2)

    def _normalise(self, x: Tensor, repeats: int) -> Tensor:
        weight, bias = (p.repeat(repeats) if repeats > 1 else p for p in (self.weight, self.bias))
        return functional.batch_norm(x, None, None, weight, bias, training=True, eps=self.eps)


class Network(nn.Module):
    """The backbone, and a head whose layers have these `widths`. It takes pixels from 0 to 255.

    With `quick_start` each residual block starts as the identity, and each stage's shortcut at a
    tenth of its usual gain, so that a short run's small changes to the blocks count for more.
    """

    def __init__(
        self,
        widths: Iterable[int],
        start: Mapping[str, Tensor] | None,
        device: Device,
        seed: int,
        *,
        precision: Precision = "auto",
        quick_start: bool = False,
    ) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.backbone = resnet50(norm_layer=SplitBatchNorm, zero_init_residual=quick_start)
            layers = [nn.Linear(*sizes) for sizes in pairwise([WIDTH, *widths])]
        self.backbone.fc = nn.Identity()
        for name, parameter in self.backbone.named_parameters():
            if quick_start and name.endswith("downsample.1.weight"):
                nn.init.constant_(parameter, 0.1)
        self.head = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
        if start is not None:
            self.backbone.load_state_dict(self.backbone.state_dict() | dict(start))
        self.dtype = arithmetic(device, precision)
        self.to(device.torch, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(pixels))

    def features(self, pixels: Tensor) -> Tensor:
        x = network_input(pixels)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.backbone(x).float()

    def split_norms(self, group: int | None) -> None:
        for norm in self._norms():
            norm.group = group

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Tensor]) -> None:
        """Set batch norm's statistics to those of these pixels, for use after training."""
        self.split_norms(None)
        for norm in self._norms():
            norm.reset_running_stats()
            norm.momentum = None
        self.train()
        for pixels in batches:
            self.features(pixels)

    def backbone_tensors(self) -> dict[str, Tensor]:
        state = self.backbone.state_dict()
        return {name: state[name] for name in tensor_shapes()}

    def _norms(self) -> list[SplitBatchNorm]:
        return [module for module in self.modules() if isinstance(module, SplitBatchNorm)]


class Optimiser:
    """SGD with momentum, or AdamW. Float16 gradients are scaled, so that they do not underflow."""

    def __init__(self, network: Network, descent: Descent, weight_decay: float) -> None:
        self._parameters = every = list(network.parameters())
        self._torch: torch.optim.Optimizer
        if descent == "sgd":
            self._torch = torch.optim.SGD(every, 0.0, SGD_MOMENTUM, 0, weight_decay, fused=True)
        else:  # the gains and biases do not decay
            matrices = {"params": [p for p in every if p.ndim > 1], "weight_decay": weight_decay}
            others = {"params": [p for p in every if p.ndim == 1], "weight_decay": 0}
            self._torch = torch.optim.AdamW([matrices, others], 0.0, fused=True)
        # Made now and not in the first step, so that every checkpoint has the same parts.
        for parameter in every:
            names = ["momentum_buffer"] if descent == "sgd" else ["exp_avg", "exp_avg_sq"]
            self._torch.state[parameter] = {name: torch.zeros_like(parameter) for name in names}
            if descent == "adamw":
                self._torch.state[parameter]["step"] = parameter.new_zeros(())
        kind = every[0].device.type
        self.scaler = torch.amp.GradScaler(kind, enabled=network.dtype == torch.float16)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, rate: float) -> None:
        for group in self._torch.param_groups:
            group["lr"] = rate
        self.scaler.step(self._torch)
        self.scaler.update()
        self._torch.zero_grad()

    def state(self) -> list[Tensor]:
        return [tensor for p in self._parameters for tensor in self._torch.state[p].values()]


def arithmetic(device: Device, precision: Precision) -> torch.dtype:
    """For the convolutions. Weights, heads and losses are always float32."""
    if precision == "float32" or not device.fast_types:
        return torch.float32
    return torch.bfloat16 if torch.bfloat16 in device.fast_types else device.fast_types[0]


def images_per_pass(device: Device, crop: int = PATCH_PX) -> int:
    return (device.batch if device.is_gpu else _CPU_PASS) * PATCH_PX**2 // crop**2


@Shared
@contextmanager
def _deterministic_cudnn() -> Iterator[None]:
    """Left alone, cuDNN picks algorithms whose sums come out in another order on each run."""
    cudnn = torch.backends.cudnn
    with overridden(cudnn, "deterministic", True), overridden(cudnn, "benchmark", False):
        yield


@contextmanager
def repeatable(device: Device) -> Iterator[None]:
    """Sets the process up for training."""
    keep_freed_memory(2**31 - 1)  # each pass frees its activations, and the next one wants them
    with (
        torch_defaults(),
        torch_threads(usable_cores()),
        _deterministic_cudnn,
        torch.cuda.device(device.torch if device.is_gpu else -1),
    ):
        yield
