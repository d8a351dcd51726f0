"""Synthetic slides of any size: Aperio-style pyramids, paved with pictures of real tissue."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

TILE = 240
_PICTURE, _ACROSS = 720, 8  # the paving repeats after a whole number of tiles at every level
_GLASS = 243


def samples() -> Path:
    if not (folder := os.environ.get("FEATSTORE_SAMPLES")):
        raise SystemExit("Set FEATSTORE_SAMPLES to a folder with H&E pictures under tiles/.")
    return Path(folder)


@cache
def paving_of(seed: int) -> Image.Image:
    files = sorted((samples() / "tiles").rglob("*.jpeg"))
    paving = Image.new("RGB", (_PICTURE * _ACROSS,) * 2)
    for place, index in enumerate(np.random.default_rng(seed).permutation(len(files))[:64]):
        corner = place % _ACROSS * _PICTURE, place // _ACROSS * _PICTURE
        paving.paste(Image.open(files[index]).crop((0, 0, _PICTURE, _PICTURE)), corner)
    return paving


def paved_slide(
    path: Path,
    size: tuple[int, int],
    mpp: float,
    *,
    downsamples: tuple[int, ...] = (1, 4, 16),
    tissue: float = 0.9,
    jpeg2000: bool = False,
    seed: int = 0,
) -> Path:
    """Write the slide unless it exists. Its tissue is an ellipse, `tissue` of the width across."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with tifffile.TiffWriter(partial, bigtiff=True) as file:
        for downsample in downsamples:
            width, height = (side // downsample for side in size)
            period = _PICTURE * _ACROSS * round(0.5 / mpp * 2) // 2 // downsample
            paving = np.asarray(paving_of(seed).resize((period, period), Image.Resampling.LANCZOS))
            file.write(
                _tiles(paving, width, height, tissue, jpeg2000),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                photometric="rgb",
                compression=33005 if jpeg2000 else "jpeg",
                description=f"Aperio Image Library\n{width}x{height}|MPP = {mpp}",
                metadata=None,
            )
    return partial.rename(path)


def _tiles(
    paving: np.ndarray, width: int, height: int, tissue: float, jpeg2000: bool
) -> Iterator[bytes]:
    def encode(rgb: np.ndarray) -> bytes:
        if jpeg2000:
            return imagecodecs.jpeg2k_encode(rgb, level=38, codecformat="j2k", reversible=False)
        return imagecodecs.jpeg8_encode(rgb, level=80, subsampling=(2, 2))

    def pixels(left: int, top: int) -> np.ndarray:
        rows, columns = (np.arange(at, at + TILE) % len(paving) for at in (top, left))
        return paving[rows[:, None], columns]

    whole = cache(lambda left, top: encode(pixels(left, top)))
    glass = encode(np.full((TILE, TILE, 3), _GLASS, np.uint8))
    for top in range(0, height, TILE):
        y = ((np.arange(top, top + TILE) / height * 2 - 1) / tissue) ** 2
        for left in range(0, width, TILE):
            x = ((np.arange(left, left + TILE) / width * 2 - 1) / tissue) ** 2
            if x.min() + y.min() >= 1:
                yield glass
            elif x.max() + y.max() < 1:
                yield whole(left % len(paving), top % len(paving))
            else:
                inside = (x + y[:, None] < 1)[..., None]
                yield encode(np.where(inside, pixels(left, top), np.uint8(_GLASS)))
