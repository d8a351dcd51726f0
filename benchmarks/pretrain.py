"""Queries a second in `pretrain`, beside a plain MoCo v2 loop on the same device.

    python -m benchmarks.pretrain DIR [--device cuda] [--batch-sizes 128] [--steps 100]

Both train a ResNet-50 on 224 px crops of synthetic mosaics, with a queue of 65,536. The plain loop
has PIL augmentations and float32; its patches are decoded beforehand, and it does not pay for split
batch norm. It runs in a process of its own. The first step of each is left out.
"""

import argparse
import copy
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import openslide
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision import transforms

from benchmarks.pretrain_mosaics import mosaics
from featstore.pretrain import pretrain

QUEUE = 65_536


def plain_rate(slides: Path, device: str, batch: int, steps: int) -> float:
    slide = openslide.OpenSlide(next(slides.glob("*.svs")))
    corners = [(224 * (n % 11), 224 * (n // 11 % 11)) for n in range(batch)]
    patches = [slide.read_region(corner, 0, (320, 320)).convert("RGB") for corner in corners]
    view = transforms.Compose(
        [
            transforms.RandomRotation(180, transforms.InterpolationMode.BILINEAR),
            transforms.RandomCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.RandomVerticalFlip(),
            transforms.ColorJitter(0.4, 0.4, 0.4),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    learner = torchvision.models.resnet50()
    learner.fc = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 128))
    follower = copy.deepcopy(learner.to(device))
    optimiser = torch.optim.SGD(learner.parameters(), 0.015, 0.9, weight_decay=1e-4)
    old_keys = functional.normalize(torch.randn(QUEUE, 128, device=device))
    ends = []
    for _ in range(steps + 1):
        first, second = (torch.stack([view(p) for p in patches]).to(device) for _ in range(2))
        with torch.no_grad():
            for slow, fast in zip(follower.parameters(), learner.parameters(), strict=True):
                slow.lerp_(fast, 0.001)
            keys = functional.normalize(follower(second))
        queries = functional.normalize(learner(first))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ old_keys.T], 1) / 0.2
        loss = -logits.log_softmax(1)[:, 0].mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        old_keys = torch.cat([old_keys[batch:], keys])
        loss.item()
        ends.append(time.perf_counter())
    return batch * steps / (ends[-1] - ends[0])


def our_rate(slides: Path, device: str, batch: int, steps: int) -> float:
    seen = []
    with tempfile.TemporaryDirectory(dir=slides.parent) as out:
        pretrain(
            slides,
            out,
            preset="paper",
            scales="10",
            steps=steps + 1,
            batch_size=batch,
            queue_size=QUEUE,
            device=device,
            cache=slides.parent / "patches",
            progress=lambda now: seen.append((now.step, time.perf_counter())),
        )
    (first, started), (last, ended) = seen[0], seen[-1]
    return batch * (last - first) / (ended - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--steps", type=int, help="per run; on a CPU, 256 queries' worth")
    asked = parser.parse_args()
    slides = mosaics(asked.folder / "mosaics")
    print("| MocoBatch | Plain loop | `pretrain` | Ratio |\n|---|---|---|---|")
    for batch in asked.batch_sizes:
        steps = asked.steps or (-(-256 // batch) if asked.device == "cpu" else 100)
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            plain = fresh.submit(plain_rate, slides, asked.device, batch, steps).result()
        ours = our_rate(slides, asked.device, batch, steps)
        print(f"| {batch} | {plain:.1f} | {ours:.1f} | {ours / plain:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
