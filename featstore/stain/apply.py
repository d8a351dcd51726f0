"""Repaints pixels with the target's stains, on whichever device they are."""

import numpy as np
import torch

from featstore.stain.fit import stain_vectors
from featstore.stain.unmix import CONCENTRATION_PENALTY, unmix, unmixing
from featstore.store.records import StainFit
from featstore.store.space import Stains

_CPU_PIXELS = 1 << 15  # a CPU is fastest on runs that stay in its cache


class Repainter:
    """One slide's fit as a function of pixels. Each pixel's result depends on that pixel alone."""

    def __init__(self, fit: StainFit, target: Stains, device: torch.device) -> None:
        unmixer = unmixing(stain_vectors(fit.stains), CONCENTRATION_PENALTY)
        mixer = -stain_vectors(target).T * np.array(fit.gain)
        self._unmixer = torch.tensor(unmixer, dtype=torch.float32, device=device)
        self._mixer = torch.tensor(mixer, dtype=torch.float32, device=device)

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """(3, H, W) uint8 to the same."""
        pixels = image.reshape(3, -1)
        result = torch.empty(pixels.shape, dtype=torch.uint8, device=image.device)
        run = _CPU_PIXELS if image.is_cpu else pixels.shape[1]
        for part, out in zip(pixels.split(run, 1), result.split(run, 1), strict=True):
            light = part.to(torch.float32, memory_format=torch.contiguous_format)
            density = light.clamp_(min=1).div_(255).log_().neg_()
            out.copy_((self._mixer @ unmix(density, self._unmixer)).exp_().mul_(255).round_())
        return result.view(image.shape)
