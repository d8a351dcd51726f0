"""The whole comparison at a budget that two CPU cores can meet.

    python -m benchmarks.pretrain_learning DIR

It pretrains from torchvision's random weights, as the paper does, on synthetic mosaics of colon
tissue, and evaluates on the sample cohort of breast images.
A rerun resumes, and the tables end up in DIR/results.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import torchvision

from benchmarks.paving import samples
from benchmarks.pretrain_mosaics import mosaics
from featstore_cli.workflows.compare import compare

EXPERIMENT = """\
methods = ["imagenet", "finetune", "start", "mocov1", "mocov2", "neighbor"]

[pretrain]
slides = "mosaics"
init = "torchvision-random.safetensors"
steps = 550
batch_size = 64
crop = 64

[finetune]
epochs = 2
crop = 64
max_patches = 8
learning_rate = 0.01

[heads]
head = "linear"

[cohorts.breast]
slides = '{cohort}/slides'
labels = '{cohort}/labels.csv'
target = "diagnosis"
positive = "malignant"
split_by = "slide"
"""


def random_start(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    path = folder / "torchvision-random.safetensors"
    safetensors.torch.save_file(torchvision.models.resnet50().state_dict(), path)
    return path


def main(folder: Path) -> None:
    mosaics(folder / "mosaics")
    random_start(folder)
    plan = folder / "experiment.toml"
    plan.write_text(EXPERIMENT.format(cohort=samples().resolve() / "cohort"))
    result = compare(plan, folder / "results", log=print)
    print((result.out / "comparison.md").read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
