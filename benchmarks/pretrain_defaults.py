"""Short pretraining runs that differ in one setting, judged without labels.

    python -m benchmarks.pretrain_defaults DIR

Each run trains at 10× on synthetic mosaics. Its score is the share of the sample cohort's patches
whose nearest other patch, by standardised embeddings, is from the same slide.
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
from featstore.pretrain.augment import center_crop
from featstore.pretrain.cache import PatchCache, Patches, reading
from featstore.pretrain.sampling import side_by_side
from featstore.pretrain.sources import open_sources

BUDGET = {"scales": "10", "steps": 70, "batch_size": 64, "crop": 64}
RUNS = {
    "random start, no steps": {"init": "random", "steps": 0},
    "--init random": {"init": "random"},
    "--init random --learning-rate 0.06": {"init": "random", "learning_rate": 0.06},
    "--preset paper": {"preset": "paper"},
    "defaults": {},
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


def same_slide_share(encoder: str | Path, patches: Patches) -> float:
    device = pick_device("cpu")
    tensors = load_encoders(encoder, ["10x"])["10x"].tensors
    backbone = Backbone(tensors, device.torch, torch.float32)
    pixels = center_crop(patches.read(np.arange(len(patches)), device))
    rows = torch.cat([backbone(part.float()) for part in pixels.split(8)])
    rows = torch.nn.functional.normalize((rows - rows.mean(0)) / (rows.std(0) + 1e-6))
    nearest = (rows @ rows.T).fill_diagonal_(-1).argmax(1).numpy()
    return float((patches.slides[nearest] == patches.slides).mean())


def main(folder: Path) -> None:
    slides, cache = mosaics(folder / "mosaics"), folder / "patches"
    patches = held_out_patches(cache)
    print(f"{len(patches)} patches of {len(patches.entries)} slides", flush=True)
    print(f"{same_slide_share(DEFAULT_ENCODER, patches):.3f}  frozen ImageNet", flush=True)
    for number, (name, options) in enumerate(RUNS.items()):
        out = folder / f"run-{number}"
        pretrain(slides, out, cache=cache, **(BUDGET | options))
        print(f"{same_slide_share(out, patches):.3f}  {name}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
