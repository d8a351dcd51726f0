"""Draws synthetic slides that look a little like H&E. They show no real tissue and no disease."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFilter

MPP = 0.8
_SIZE = (1400, 1400)
_HAEMATOXYLIN, _EOSIN = np.array([0.62, 0.73, 0.28]), np.array([0.18, 0.92, 0.35])


def draw_slide(path: Path, infiltrate: float, seed: int) -> None:
    """Glands in stroma, with patches of small dark cells. `infiltrate` (0 to 1) says how many."""
    rng = np.random.default_rng(seed)
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in _SIZE[::-1])
    tissue = np.hypot(x, y[:, None]) + 0.25 * _clouds(rng, 400) < 1
    eosin = Image.fromarray((20 + 40 * _clouds(rng, 60) + 40 * _clouds(rng, 7)).astype(np.uint8))
    nuclei = Image.new("L", _SIZE, 12)
    pink, blue = ImageDraw.Draw(eosin), ImageDraw.Draw(nuclei)

    def cell(at: np.ndarray, radius: float, darkness: int) -> None:
        radii = radius * rng.uniform(0.75, 1.25, 2)
        blue.ellipse([*(at - radii), *(at + radii)], darkness + int(rng.integers(-25, 25)))

    for at in rng.uniform(0, _SIZE, (1700, 2)):
        cell(at, 3.5, 120)
    crowding = _clouds(rng, 300)
    for at in rng.integers(0, _SIZE, (int(29_000 * infiltrate), 2)):
        if rng.random() < crowding[at[1], at[0]] ** 3:
            cell(at, 3.2, 215)
    for at in rng.uniform(0, _SIZE, (rng.integers(43, 72), 2)):
        radii = rng.uniform(30, 65, 2)
        blue.ellipse([*(at - radii), *(at + radii)], 25)
        pink.ellipse([*(at - radii), *(at + radii)], 55)
        for stain in (pink, blue):
            stain.ellipse([*(at - radii / 2.4), *(at + radii / 2.4)], 3)
        for angle in np.linspace(0, 2 * np.pi, int(radii.sum() / 4), endpoint=False):
            cell(at + 0.82 * radii * [np.cos(angle), np.sin(angle)], 5, 150)

    # Each slide is stained a little differently, which normalisation has to undo.
    stains = np.array([_HAEMATOXYLIN, _EOSIN]) + rng.normal(0, 0.025, (2, 3))
    stains *= rng.uniform(0.75, 1.3, (2, 1)) / 110
    blur = ImageFilter.GaussianBlur(0.8)
    amounts = np.dstack([np.asarray(layer.filter(blur)) for layer in (nuclei, eosin)])
    density = (amounts * tissue[..., None]).astype(np.float32) @ stains.astype(np.float32)
    tifffile.imwrite(
        path,
        (246 * np.exp(-density)).astype(np.uint8),
        tile=(256, 256),
        compression="jpeg",
        resolution=(1e4 / MPP, 1e4 / MPP),
        resolutionunit="centimeter",
        description="Synthetic picture drawn by featstore demo",
        metadata=None,
    )


def _clouds(rng: np.random.Generator, grain: int) -> np.ndarray:
    """Smooth noise from 0 to 1, which changes over about `grain` pixels."""
    coarse = rng.random((_SIZE[1] // grain + 2, _SIZE[0] // grain + 2), dtype=np.float32)
    return np.asarray(Image.fromarray(coarse).resize(_SIZE, Image.Resampling.BICUBIC)).clip(0, 1)
