"""The paper's augmentations, on a whole batch at once, with parameters drawn per image."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from featstore.encoders.resnet50.network import INPUT_MEAN, INPUT_STD
from featstore.units import PATCH_PX, PatchPixels

CACHED_PX = PatchPixels(320)
"""A patch with its margin, in which a 224 px crop can turn by any angle."""

_CPU_RUN = 8  # images whose float copies stay in a CPU's cache
_LUMA = (0.299, 0.587, 0.114)


class Views(NamedTuple):
    """Per image: the crop's (x, y) shift in pixels, its angle, its (x, y) flips as ±1, and the
    factors of brightness, contrast and saturation."""

    shifts: np.ndarray
    angles: np.ndarray
    flips: np.ndarray
    colours: np.ndarray

    def of(self, images: np.ndarray | slice) -> "Views":
        return Views(*(values[images] for values in self))


def draw_views(
    count: int, crop: int, jitter: float, rng: np.random.Generator
) -> tuple[Views, Views]:
    """Two views of each image. Small crops share a random spot, and overlap as full ones do."""
    spots = rng.uniform(-1, 1, (count, 2)) * (PATCH_PX - crop) / 2
    reach = (CACHED_PX - PATCH_PX) / 2 * crop / PATCH_PX

    def draw() -> Views:
        return Views(
            spots + rng.uniform(-reach, reach, (count, 2)),
            rng.uniform(0, 2 * np.pi, count),
            rng.choice([-1.0, 1.0], (count, 2)),
            rng.uniform(1 - jitter, 1 + jitter, (count, 3)),
        )

    return draw(), draw()


def augment(patches: Tensor, views: Views, crop: int) -> Tensor:
    """(N, 3, S, S) uint8 to (N, 3, crop, crop) float32 from 0 to 255, on the same device.

    A corner that turns past the margin is filled with the mirror image of the tissue beside it.
    """
    if patches.is_cpu and len(patches) > _CPU_RUN:
        runs = (slice(start, start + _CPU_RUN) for start in range(0, len(patches), _CPU_RUN))
        return torch.cat([augment(patches[run], views.of(run), crop) for run in runs])
    if patches.is_cpu:
        patches, views = _surroundings(patches, views, crop)
    cos, sin = np.cos(views.angles), np.sin(views.angles)
    turn = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2) * views.flips[:, None]
    affine = np.concatenate([turn * crop, 2 * views.shifts[..., None]], axis=2) / patches.shape[-1]
    numbers = np.column_stack([affine.reshape(-1, 6), views.colours])
    sent = _like(numbers, patches)
    size = [len(patches), 3, crop, crop]
    grid = functional.affine_grid(sent[:, :6].reshape(-1, 2, 3), size, align_corners=False)
    x = functional.grid_sample(
        patches.float(), grid, padding_mode="reflection", align_corners=False
    )
    brightness, contrast, saturation = sent[:, 6:].T[..., None, None, None]
    x = x.mul_(brightness).clamp_(0, 255)
    x = x.lerp_(_grey(x).mean((2, 3), keepdim=True), 1 - contrast).clamp_(0, 255)
    return x.lerp_(_grey(x), 1 - saturation).clamp_(0, 255)


def _surroundings(patches: Tensor, views: Views, crop: int) -> tuple[Tensor, Views]:
    """Only the pixels that each crop can reach, and the views as seen from there."""
    middle = patches.shape[-1] // 2
    reach = int(crop / 2**0.5) + 3
    if reach >= middle:  # a full-sized crop, which can reach all of them
        return patches, views
    centers = views.shifts.round().astype(int).clip(reach - middle, middle - reach)
    corners = (centers + middle - reach).tolist()
    parts = [
        patch[:, y : y + 2 * reach, x : x + 2 * reach]
        for patch, (x, y) in zip(patches, corners, strict=True)
    ]
    return torch.stack(parts), views._replace(shifts=views.shifts - centers)


def center_crop(patches: Tensor) -> Tensor:
    """The 224 px that extraction would encode."""
    start = (patches.shape[-1] - PATCH_PX) // 2
    return patches[..., start : start + PATCH_PX, start : start + PATCH_PX]


def network_input(pixels: Tensor) -> Tensor:
    """Pixels from 0 to 255, scaled as extraction scales them."""
    mean, std = _like(255 * np.array([INPUT_MEAN, INPUT_STD]), pixels)[..., None, None]
    return (pixels - mean).div_(std).contiguous(memory_format=torch.channels_last)


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _like(values: np.ndarray, other: Tensor) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(other.device, non_blocking=True)
