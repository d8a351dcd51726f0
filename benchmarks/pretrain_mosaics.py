"""Synthetic mosaic slides to pretrain on, paved with pictures of real colon tissue."""

from pathlib import Path

from benchmarks.paving import paved_slide

_SIDE_UM = 2688  # three patches at 2.5×, and twelve at 10×


def mosaics(folder: Path, count: int = 12) -> Path:
    """Each slide is all tissue, and has its pictures in another order."""
    for seed in range(count):
        path = folder / f"mosaic-{seed:02}.svs"
        paved_slide(path, (_SIDE_UM, _SIDE_UM), 1.0, downsamples=(1, 4), tissue=2, seed=seed)
    return folder
