"""Short pretraining runs that differ in one setting, judged without labels.

    python -m benchmarks.pretrain_defaults DIR

Each run trains at 10× on synthetic mosaics, and is scored on patches of the sample cohort by the
cosine of standardised embeddings. Same patch: how often a view's nearest, among other views of all
patches, is of its own patch. Same slide: how often a patch's nearest other patch is from its slide.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.paving import samples
from benchmarks.pretrain_mosaics import mosaics
from featstore.encoders.device import pick_device
from featstore.encoders.resnet import Backbone
from featstore.encoders.weights import load_encoders
from featstore.extract.inputs import gather
from featstore.extract.settings import DEFAULT_ENCODER, choose_stain
from featstore.pretrain import pretrain
from featstore.pretrain.augment import augment, center_crop, draw_views
from featstore.pretrain.cache import PatchCache, Patches, reading
from featstore.pretrain.recipe import JITTER
from featstore.pretrain.sampling import side_by_side
from featstore.pretrain.sources import open_sources

BUDGET = {"scales": "10", "steps": 700, "batch_size": 64, "crop": 64}
RUNS = {
    "start": {"init": "random", "steps": 0},
    "mocov1": {"init": "random", "method": "mocov1"},
    "mocov2": {"init": "random", "method": "mocov2"},
    "neighbor": {"init": "random"},
    "neighbor-from-imagenet": {"steps": 150},
}


def held_out_patches(cache: Path) -> Patches:
    device = pick_device("cpu")
    patches = PatchCache(cache, choose_stain("vahadane", None), device)
    with reading(device) as readers:
        entries = [
            patches.fill(source, ["10x"], 6, lambda s, _: side_by_side(s.centers, 1, 6), readers)
            for source in open_sources(gather(samples() / "cohort" / "slides"))[0]
        ]
    return Patches([entry["10x"] for entry in entries], "10x")


def scores(encoder: str | Path, patches: Patches) -> str:
    device = pick_device("cpu")
    tensors = load_encoders(encoder, ["10x"])["10x"].tensors
    backbone = Backbone(tensors, device.torch, (*device.fast_types, torch.float32)[0])

    def embedded(pixels: torch.Tensor) -> torch.Tensor:
        rows = torch.cat([backbone(part.float()) for part in pixels.split(8)])
        return torch.nn.functional.normalize((rows - rows.mean(0)) / (rows.std(0) + 1e-6))

    numbers = np.arange(len(patches))
    pixels = patches.read(numbers, device)
    views = draw_views(len(patches), 112, JITTER, np.random.default_rng(0))
    first, second = embedded(torch.cat([augment(pixels, own, 112) for own in views])).chunk(2)
    same_patch = (first @ second.T).argmax(1).numpy() == numbers
    plain = embedded(center_crop(pixels))
    nearest = (plain @ plain.T).fill_diagonal_(-1).argmax(1).numpy()
    return f"{same_patch.mean():.1%} | {(patches.slides[nearest] == patches.slides).mean():.1%}"


def main(folder: Path) -> None:
    slides, cache = mosaics(folder / "mosaics"), folder / "patches"
    patches = held_out_patches(cache)
    print(f"| {len(patches)} patches | Same patch | Same slide |\n|---|---|---|")
    print(f"| frozen ImageNet | {scores(DEFAULT_ENCODER, patches)} |", flush=True)
    for name, options in RUNS.items():
        out = folder / "results" / "encoders" / name  # where pretrain_learning leaves its own
        pretrain(slides, out, cache=cache, **(BUDGET | options))
        print(f"| {name} | {scores(out, patches)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
