"""Synthetic mosaic slides to pretrain on, made of pictures of real colon tissue."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from benchmarks.paving import samples

_QUARTER = 1792  # µm: two patches at 2.5×, and eight at 10×


def mosaics(folder: Path) -> Path:
    """Each quarter of a slide is one picture and its mirror images, so neighbours look alike.

    A pixel is a nominal micron, as in the sample cohort.
    """
    files = sorted((samples() / "tiles").rglob("*.jpeg"))
    order = np.random.default_rng(0).permutation(len(files))
    folder.mkdir(parents=True, exist_ok=True)
    for number, four in enumerate(order[: len(files) // 4 * 4].reshape(-1, 2, 2)):
        if not (path := folder / f"mosaic-{number:02}.svs").exists():
            tifffile.imwrite(
                path.with_suffix(".partial"),
                np.vstack([np.hstack([_mirrored(files[at]) for at in row]) for row in four]),
                tile=(256, 256),
                compression="jpeg",
                description="Aperio-style synthetic mosaic|MPP = 1.0",
                metadata=None,
            )
            path.with_suffix(".partial").rename(path)
    return folder


def _mirrored(file: Path) -> np.ndarray:
    picture = np.asarray(Image.open(file).convert("RGB"))
    return np.pad(picture, [(0, _QUARTER - n) for n in picture.shape[:2]] + [(0, 0)], "symmetric")
