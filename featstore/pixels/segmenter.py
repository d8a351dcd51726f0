"""A small U-Net that tells glass, tissue and ink apart. `benchmarks/tissue/fit.py` fits it."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

SEGMENTER_MPP = 32
"""So coarse that a sharp scan, a blurred one and an enlarged thumbnail look alike."""

STRIDE = 8
"""The sides of a picture are multiples of this."""
REACH = 88
"""No pixel further away than this changes a pixel's result."""
LEAST_SIDE = 128
"""The side of the scenes that it is fitted on. A smaller picture is mirrored up to it."""
WEIGHTS = Path(__file__).with_suffix(".safetensors")


def _layer(inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    padding = dilation * (size - 1) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [
                _layer(6, 16, 3),
                nn.Sequential(_layer(16, 24, 2, 2), _layer(24, 24, 3)),
                nn.Sequential(_layer(24, 32, 2, 2), _layer(32, 32, 3)),
                nn.Sequential(
                    _layer(32, 48, 2, 2), _layer(48, 48, 3), _layer(48, 48, 3, dilation=2)
                ),
            ]
        )
        # Only from afar does a dark node differ from a stroke of the same colour.
        self.context = nn.Sequential(
            nn.Conv2d(48, 48, 3, padding=4, dilation=4), nn.ReLU(), nn.Conv2d(48, 48, 1)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in ((48, 32), (32, 24), (24, 16)))
        self.up = nn.ModuleList([_layer(32, 32, 3), _layer(24, 24, 1), nn.ReLU()])
        self.classes = nn.Conv2d(16, 3, 1)

    def forward(self, density: torch.Tensor) -> torch.Tensor:
        """(N, 3, H, W) logits from (N, 3, H, W) optical densities above the glass's."""
        mean = density.mean(dim=1, keepdim=True)
        hue = 2 * (density[:, ::2] - density[:, 1:2]) / (mean.abs() + 0.06)
        # Fat absorbs a hundredth of what ink does, and both have to show.
        compressed = density.sign() * (density.abs() / 0.03).log1p() / 2
        x = torch.cat([compressed, hue, mean], dim=1).contiguous(memory_format=torch.channels_last)
        skips = []
        for level in self.down:
            x = level(x)
            skips.append(x)
        x = x + self.context(x)
        for narrow, up, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            x = up(skip + functional.interpolate(narrow(x), scale_factor=2))
        return self.classes(x)


@cache
def _fitted() -> Segmenter:
    with torch.device("meta"):  # so that no random numbers are drawn from the caller's generator
        network = Segmenter()
    network.load_state_dict(load_file(WEIGHTS), assign=True)
    return network.float().eval()


def mirrored(picture: np.ndarray) -> np.ndarray:
    """An (H, W, C) picture, continued to the right and down to a size that the network takes."""
    more = [(0, max(-side % STRIDE, LEAST_SIDE - side)) for side in picture.shape[:2]]
    return np.pad(picture, [*more, (0, 0)], "symmetric")


def class_scores(density: np.ndarray) -> np.ndarray:
    """(3, H, W) logits of glass, tissue and ink, from (H, W, 3) float32 optical densities."""
    height, width = density.shape[:2]
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        logits = _fitted()(torch.from_numpy(mirrored(density)).permute(2, 0, 1)[None])
    return logits[0, :, :height, :width].contiguous().numpy()
