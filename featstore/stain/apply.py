"""Repaints pixels with the target's stains, on whichever device they are."""

import numpy as np
import torch

from featstore.stain.fit import DENSITY, stain_vectors
from featstore.stain.unmix import CONCENTRATION_PENALTY, unmix, unmixing
from featstore.store.records import StainFit
from featstore.store.space import Stains

_CPU_PIXELS = 1 << 15  # a CPU is fastest on runs that stay in its cache


class Repainter:
    """One slide's fit as a function of pixels. Each pixel's result depends on that pixel alone."""

    def __init__(self, fit: StainFit, target: Stains, device: torch.device) -> None:
        unmixer = unmixing(stain_vectors(fit.stains), CONCENTRATION_PENALTY)
        mixer = -stain_vectors(target).T * np.array(fit.gain) / np.log(2)  # for exp2
        self._unmixer = torch.tensor(unmixer, dtype=torch.float32, device=device)
        self._density = torch.tensor(DENSITY, dtype=torch.float32, device=device)
        self._mixer = torch.tensor(mixer, dtype=torch.float32, device=device)

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """(3, H, W) uint8 to the same."""
        pixels = image.reshape(3, -1)
        result = torch.empty(pixels.shape, dtype=torch.uint8, device=image.device)
        run = _CPU_PIXELS if image.is_cpu else pixels.shape[1]
        for part, out in zip(pixels.split(run, 1), result.split(run, 1), strict=True):
            density = self._density.index_select(0, part.int().reshape(-1)).view(3, -1)
            light = (self._mixer @ unmix(density, self._unmixer)).exp2_().mul_(255).round_()
            out.copy_(light.short())  # on a CPU, floats become bytes fastest by way of int16
        return result.view(image.shape)
