"""The whole comparison at a budget that two CPU cores can meet, or at a larger one on a GPU.

    python -m benchmarks.pretrain_learning DIR [--gpu-steps N]

It pretrains from torchvision's random weights, as the paper does, on synthetic mosaics of colon
tissue, and evaluates on the sample cohort of breast images.
With --gpu-steps it runs at 10× alone, with full-sized crops, and the MoCo methods side by side.
A rerun resumes, and the tables end up in DIR/results.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import safetensors.torch
import torch
import torchvision

from benchmarks.paving import samples
from benchmarks.pretrain_mosaics import mosaics
from featstore.pretrain import pretrain
from featstore_cli.workflows.compare import compare

BASELINES = ["imagenet", "finetune", "start"]
MOCO = ["mocov1", "mocov2", "neighbor"]
ON_A_CPU = """\
steps = 550
batch_size = 64
crop = 64

[finetune]
epochs = 2
crop = 64
max_patches = 8
learning_rate = 0.01
"""
EXPERIMENT = """\
methods = {methods}
scales = "{scales}"

[pretrain]
slides = "mosaics"
init = "torchvision-random.safetensors"
{budget}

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


def train(folder: Path, method: str, start: Path, steps: int) -> None:
    out = folder / "results/encoders" / method
    result = pretrain(folder / "mosaics", out, method=method, init=start, scales="10", steps=steps)
    print(f"{method} took {result.seconds:.0f} s.", flush=True)


def main(folder: Path, gpu_steps: int | None) -> None:
    def run(methods: list[str]) -> None:
        scales, budget = ("10", f"steps = {gpu_steps}") if gpu_steps else ("2.5,5,10", ON_A_CPU)
        plan, cohort = folder / "experiment.toml", samples().resolve() / "cohort"
        plan.write_text(
            EXPERIMENT.format(methods=methods, scales=scales, budget=budget, cohort=cohort)
        )
        compare(plan, folder / "results", log=print)

    mosaics(folder / "mosaics")
    start = random_start(folder)
    if gpu_steps:
        with ProcessPoolExecutor(len(MOCO), get_context("spawn")) as pool:
            training = [pool.submit(train, folder, method, start, gpu_steps) for method in MOCO]
            run(BASELINES)
            for job in training:
                job.result()
    run(BASELINES + MOCO)
    print((folder / "results/comparison.md").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu-steps", type=int)
    main(**vars(parser.parse_args()))
