"""Short pretraining runs from each kind of start, and what they make of the sample cohort.

    python -m benchmarks.pretrain_defaults DIR

Each trains the neighbour method at 10× on synthetic mosaics, and is judged by a linear head. A
rerun resumes.
"""

import sys
from pathlib import Path

from benchmarks.cohort import cohort_auc
from benchmarks.pretrain_learning import random_start
from benchmarks.pretrain_mosaics import mosaics
from featstore.pretrain import pretrain

BUDGET = {"scales": "10", "batch_size": 64, "crop": 64}


def aucs(folder: Path, name: str, **options: object) -> str:
    own, slides = folder / "defaults" / name, mosaics(folder / "mosaics")
    pretrain(slides, own / "encoder", cache=folder / "patches", **BUDGET, **options)
    found = cohort_auc(own, encoder=own / "encoder", scales="10")["10x"]
    return f"{found['patch']:.3f}, {found['slide']:.3f}"


def main(folder: Path) -> None:
    runs = {
        "torchvision": {"init": random_start(folder), "steps": 550},
        "identity": {"init": "random", "steps": 700},
        "imagenet": {"steps": 150},
    }
    print("| Run | Steps | Before | After |\n|---|---|---|---|")
    for name, options in runs.items():
        before = aucs(folder, f"{name}-start", **options | {"steps": 0})
        print(f"| {name} | {options['steps']} | {before} | {aucs(folder, name, **options)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
