"""Synthetic stores with a weak signal, for timing heads and comparing their AUCs.

python -m benchmarks.heads_stores WORK_DIR SLIDES ROWS SIGNAL SCALES
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import featstore

SCALES = ("2.5x", "5x", "10x")
DIM = 2048
POSITIVE_SHARE = 0.08

_FACTORS = 128
_SLIDE_EFFECT = 0.3
_AFFECTED_ROWS = 0.5


def hard_store(
    folder: Path, slides: int, rows: int, *, scales=SCALES, signal: float = 1.0, seed: int = 3
) -> tuple[Path, Path]:
    """A store and its label table, made once. Each slide is its own patient.

    Like a ResNet's, the vectors are non-negative and dominated by a few directions. Each slide has
    an offset of its own, and half the rows of a positive slide are shifted a little.
    """
    stem = folder / f"hard-{slides}x{rows}x{len(scales)}-{signal:g}-{seed}"
    path, labels = stem.with_name(f"{stem.name}.zarr"), stem.with_name(f"{stem.name}.csv")
    if labels.exists():
        return path, labels
    torch.manual_seed(seed)
    strength = torch.arange(1, _FACTORS + 1) ** -0.5
    mixing = {scale: torch.randn(_FACTORS, DIM) * strength[:, None] * 0.15 for scale in scales}
    levels = {scale: torch.rand(DIM) * 0.6 - 0.1 for scale in scales}
    shifts = {
        scale: signal * (0.12 * torch.randn(_FACTORS) @ mixing[scale] + 0.008 * torch.randn(DIM))
        for scale in scales
    }
    positive = torch.randperm(slides) < round(POSITIVE_SHARE * slides)
    centers = np.stack(np.divmod(np.arange(rows), int(rows**0.5)), axis=1) * 448.0 + 224
    store = featstore.create_store(path, encoder="synthetic", dims=dict.fromkeys(scales, DIM))
    for index in range(slides):
        affected = (torch.rand(rows, 1) < _AFFECTED_ROWS) & positive[index]
        features = {}
        for scale in scales:
            factors = torch.randn(rows, _FACTORS) + _SLIDE_EFFECT * torch.randn(_FACTORS)
            values = torch.empty(rows, DIM).uniform_(-0.35, 0.35).addmm_(factors, mixing[scale])
            values += levels[scale] + _SLIDE_EFFECT * 0.05 * torch.randn(DIM)
            values += affected * shifts[scale]
            features[scale] = values.relu_().half().numpy()
        if f"s{index:04}" not in store:
            store.add_slide(f"s{index:04}", centers=centers, mpp=0.5, features=features)
    lines = (f"s{index:04},p{index:04},{int(label)}\n" for index, label in enumerate(positive))
    labels.write_text("slide,patient,label\n" + "".join(lines))
    return path, labels


if __name__ == "__main__":
    work, slides, rows, signal, scales, seed = sys.argv[1:]
    made = hard_store(
        Path(work),
        int(slides),
        int(rows),
        scales=SCALES[-int(scales) :],
        signal=float(signal),
        seed=int(seed),
    )
    print(json.dumps([str(path) for path in made]))
