"""Measures the calibration that is built in for 8-bit convolutions, and writes its file.

python -m benchmarks.calibration featstore/encoders/resnet50
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from benchmarks.paving import samples
from featstore.encoders.resnet50.mixed import FLOAT_LAYERS, calibration_file, wiring
from featstore.encoders.resnet50.network import STEM, Backbone, Layer, folded
from featstore.encoders.resnet50.weights import load_resnets
from featstore.stain.apply import Repainter
from featstore.stain.fit import DEFAULT_TARGET, fit_slide

PATCHES = 768
_PICTURES = {  # with their shares of the patches
    "tiles/*/*.jpeg": 0.3,
    "stain/monuseg_*.png": 0.25,
    "stain/torchstain_*.png": 0.15,
    "stain/kather_Ref.png": 0.05,
    "stain/tcga-green-pen.png": 0.05,
    "slides/CMU-1-Small-Region.svs": 0.2,
}
# By stage. Rounding costs most in the early ones, and new tissue most often exceeds the last.
_HEADROOM = {"1": 1.0, "2": 1.0, "3": 1.1, "4": 1.35}
_QUIETEST = 0.1  # of a layer's range: a channel that is quiet here may not be elsewhere
_POOLED_WEIGHT = 4  # errors that are alike over an area count more, since pooling keeps them
_DAMPING = 0.1


def patches(count: int) -> Iterator[Tensor]:
    """Real H&E at several resolutions: half of it normalised, some recoloured, blurred or cut."""
    rng = np.random.default_rng(0)
    groups = [sorted(samples().glob(pattern)) for pattern in _PICTURES]
    for number in range(count):
        files = groups[rng.choice(len(groups), p=[*_PICTURES.values()])]
        picture = Image.open(files[rng.integers(len(files))]).convert("RGB")
        picture = picture.reduce(int(rng.choice((1, 2, 2, 4, 4, 8))))
        if rng.random() < 0.15:
            picture = picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2)))
        rgb = np.pad(np.asarray(picture), ((0, 224), (0, 224), (0, 0)), "symmetric")
        top, left = (rng.integers(side - 224) for side in rgb.shape[:2])
        rgb = np.rot90(rgb[top : top + 224, left : left + 224], number // 2)
        patch = torch.tensor(rgb.copy()).permute(2, 0, 1)
        if number % 2:
            fit = fit_slide(rgb.reshape(-1, 3), DEFAULT_TARGET)
            patch = Repainter(fit, DEFAULT_TARGET, torch.device("cpu"))(patch).float()
        else:
            density = torch.tensor(np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.15, (3, 1, 1))))
            patch = (255 * (patch / 255) ** density).round().float()
        if rng.random() < 0.5:  # the edge of the tissue, or of the scan
            offsets = np.indices((224, 224)) - rng.integers(224, size=(2, 1, 1))
            distance = np.linalg.norm(offsets, rng.choice((2, np.inf)), axis=0)
            outside = distance > rng.uniform(50, 200)
            patch[:, torch.from_numpy(outside)] = float(rng.choice((240, 255)))
        yield patch


class Inputs:
    """Statistics of what a layer is given."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._rng = layer, np.random.default_rng(0)
        self._windows: list[Tensor] = []
        self._peaks: list[Tensor] = []
        self._means: list[Tensor] = []
        self.scatter = torch.zeros(1)
        """Of the values under its kernel, up to a factor."""

    def note(self, x: Tensor) -> None:
        self._peaks.append(x.amax((2, 3)))
        self._means.append(x.mean((2, 3)))
        pooled = functional.avg_pool2d(x, 5, 1, 2, count_include_pad=False)
        self._windows += [self._sample(x, 1), self._sample(pooled, _POOLED_WEIGHT)]
        if len(self._windows) >= 16:
            self.gather()

    def gather(self) -> None:
        for windows in filter(None, (self._windows[::2], self._windows[1::2])):
            values = torch.cat(windows)
            values -= values.mean(0)
            self.scatter = self.scatter + values.T @ values
        self._windows = []

    @property
    def peak(self) -> Tensor:
        return torch.cat(self._peaks).amax(0)

    @property
    def mean(self) -> Tensor:
        return torch.cat(self._means).mean(0)

    def _sample(self, x: Tensor, weight: int) -> Tensor:
        """Windows at random places. The weightier they are, the fewer are taken."""
        size, stride = self._layer.shape[-1], self._layer.stride
        padded = functional.pad(x, [size // 2] * 4).permute(0, 2, 3, 1)
        windows = padded.unfold(1, size, stride).unfold(2, size, stride)
        places = self._rng.choice(windows.shape[1] ** 2, 48 // weight, replace=False)
        return weight * windows[:, *np.divmod(places, windows.shape[1])].flatten(2).flatten(0, 1)


def weight_steps(weight: Tensor) -> Tensor:
    """(O,) for (O, I, H, W).

    Without VNNI the products of input channels 2k and 2k + 1 are added in 16 bits. That cannot
    saturate while neither weight nor their sum passes 128, whichever way each is rounded.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    peak = torch.maximum(weight.abs().amax((1, 2, 3)), pairs.abs().amax((1, 2, 3)))
    return (peak / 126.5).clamp(min=1e-12)


def round_up(weight: Tensor, scatter: Tensor) -> Tensor:
    """Which of (O, K) to round up, so that the outputs change least, given the inputs' (K, K).

    Inputs are taken in turn, strongest first, and each weight makes up for the errors before it,
    as in GPTQ (Frantar et al. 2023).
    """
    spread = scatter.diag()
    order = spread.argsort(descending=True)
    damped = (scatter + torch.diag(_DAMPING * spread + 1e-3 * spread.mean()))[order][:, order]
    factor = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)  # upper, times its transpose
    feedback = (factor / factor.diag()).T.contiguous()
    fractions = (weight - weight.floor()).T[order]
    up, errors = torch.zeros_like(fractions), torch.zeros_like(fractions)
    for start in range(0, len(order), 128):
        block = slice(start, start + 128)
        aims = fractions[block] + feedback[block, :start] @ errors[:start]
        for at, aim in enumerate(aims, start):
            up[at] = aim + feedback[at, start:at] @ errors[start:at] > 0.5
            errors[at] = fractions[at] - up[at]
    return up[order.argsort()].T.bool()


def calibrate(tensors: Mapping[str, Tensor], pixels: Tensor) -> dict[str, Tensor]:
    """A `Calibration`, from (N, 3, 224, 224) patches."""
    wired = [own for block in wiring() for own in block if own[0].conv not in FLOAT_LAYERS]
    inputs = {layer: Inputs(layer) for layer, _, _ in wired}

    def watch(done: Layer, output: Tensor) -> Tensor:
        for layer, source, _ in wired:
            if source == done:
                inputs[layer].note(output)
        return output

    backbone = Backbone(tensors, torch.device("cpu"), torch.float32, watch)
    for batch in pixels.split(4):
        backbone(batch)

    def shared(source: Layer) -> str:  # the blocks of a stage add to one sum
        return source.conv[: len("layer1")] if source.conv.endswith("conv3") else source.conv

    peaks = defaultdict(list)
    for layer, source, _ in wired:
        peaks[shared(source)].append(inputs[layer].peak)
    found = {f"{STEM.conv}.steps": torch.ones(STEM.shape[0])}
    for _, _, unit in (own for block in wiring() for own in block):
        steps = torch.ones(unit.shape[0])  # where only a float32 layer reads it
        if own := peaks.get(shared(unit)):
            peak = torch.stack(own).amax(0)
            headroom = _HEADROOM[unit.conv[len("layer")]]
            steps = peak.clamp(min=_QUIETEST * peak.max()) * headroom / 255
        found[f"{unit.conv}.steps"] = steps

    for layer, source, _ in wired:
        (weight, bias), given = folded(tensors, layer), inputs.pop(layer)
        given.gather()
        steps = found[f"{source.conv}.steps"]
        own_steps = weight_steps(weight * steps[:, None, None])
        scaled = weight * (steps / own_steps[:, None])[..., None, None]
        spaced = steps.repeat_interleave(layer.shape[-1] ** 2)
        up = round_up(scaled.flatten(1), given.scatter / spaced / spaced[:, None])
        lost = (scaled - scaled.floor() - up.view_as(scaled).float()).sum((2, 3))
        found[f"{layer.conv}.weight_steps"] = own_steps
        found[f"{layer.conv}.round_up"] = torch.from_numpy(np.packbits(up.numpy()))
        found[f"{layer.conv}.bias"] = bias + own_steps * (lost @ (given.mean / steps))
    return found


if __name__ == "__main__":
    encoder = load_resnets("timm/resnet50.tv_in1k", ["10x"])["10x"]
    calibration = calibrate(encoder.tensors, torch.stack(list(patches(PATCHES))))
    save_file(calibration, Path(sys.argv[1]) / calibration_file(encoder.digest))
