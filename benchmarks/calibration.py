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

from benchmarks.paving import samples
from featstore.encoders.resnet50.mixed import calibration_file
from featstore.encoders.resnet50.network import STEM, Backbone, Layer, bottlenecks
from featstore.encoders.resnet50.weights import load_resnets
from featstore.stain.apply import Repainter
from featstore.stain.fit import DEFAULT_TARGET, fit_slide

PATCHES = 160
_PICTURES = ("tiles/*/*.jpeg", "stain/monuseg_*.png", "stain/torchstain_*.png")
# By stage. Rounding costs most in the early ones, and new tissue most often exceeds the last.
_HEADROOM = {"1": 1.0, "2": 1.1, "3": 1.4, "4": 2.0}


def patches(count: int) -> Iterator[Tensor]:
    """Real H&E at several resolutions: half of it normalised, some recoloured, blurred or cut."""
    rng = np.random.default_rng(0)
    groups = [sorted(samples().glob(pattern)) for pattern in _PICTURES]
    for number in range(count):
        files = groups[rng.choice(3, p=(0.5, 0.25, 0.25))]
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
        if rng.random() < 0.4:  # the edge of the tissue
            y, x = np.ogrid[:224, :224]
            outside = np.hypot(y - rng.integers(224), x - rng.integers(224)) > rng.uniform(60, 200)
            patch[:, torch.from_numpy(outside)] = float(rng.choice((240, 255)))
        yield patch


def calibrate(tensors: Mapping[str, Tensor], pixels: Tensor) -> dict[str, Tensor]:
    """A `Calibration`, from (N, 3, 224, 224) patches."""
    peaks, means = defaultdict(list), defaultdict(list)

    def watch(layer: Layer, output: Tensor) -> Tensor:
        peaks[layer.conv].append(output.amax((2, 3)))
        means[layer.conv].append(output.mean((2, 3)))
        return output

    backbone = Backbone(tensors, torch.device("cpu"), torch.float32, watch)
    for batch in pixels.split(4):
        backbone(batch)
    peak = {name: torch.cat(found).amax(0) for name, found in peaks.items()}
    found = {STEM.conv: torch.ones(2, 64)}  # its output stays float
    blocks = list(bottlenecks())
    for name in (layer.conv for block in blocks for layer in block[:3]):
        stage, own = name[len("layer")], peak[name]
        if name.endswith("conv3"):  # a stage adds to one sum; the very last is never rounded
            sums = [block[2].conv for block in blocks[:-1] if block[2].conv[:6] == name[:6]]
            own = torch.stack([peak[other] for other in sums]).amax(0)
        # Halfway to the layer's peak, since a channel that is quiet here may not be elsewhere.
        reach = (own.clamp(min=own.max() / 30) * own.max()).sqrt() * _HEADROOM[stage]
        found[name] = torch.stack([reach / 255, torch.cat(means[name]).mean(0)])
    return {name: values.half() for name, values in found.items()}


if __name__ == "__main__":
    encoder = load_resnets("timm/resnet50.tv_in1k", ["10x"])["10x"]
    calibration = calibrate(encoder.tensors, torch.stack(list(patches(PATCHES))))
    save_file(calibration, Path(sys.argv[1]) / calibration_file(encoder.digest))
