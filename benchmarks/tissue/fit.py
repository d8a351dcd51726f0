"""Fits the segmenter: `python -m benchmarks.tissue.fit FOLDER OUT.safetensors`."""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tissue.pictures import read_pictures
from benchmarks.tissue.scenes import Scenes
from featstore.pixels.segmenter import Segmenter

BATCH = 10


def loss_of(logits: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """Both are (N, 3, H, W). Of all mistakes, taking tissue for ink costs the most."""
    shares = logits.contiguous().softmax(dim=1)
    any_mistake = -((shares * allowed).sum(dim=1) + 1e-4).log()
    as_ink = -(1 + 1e-4 - shares[:, 2]).log()
    is_tissue, is_ink = allowed[:, 1] & ~allowed[:, 2], ~allowed[:, :2].any(dim=1)
    return (any_mistake * (1 + is_ink) + 2 * as_ink * is_tissue).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rate", type=float, default=6e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=Path, help="weights to go on from, with fixed batch norm")
    options = parser.parse_args()

    pictures = list(read_pictures(options.folder))
    scenes = Scenes(pictures, options.seed)
    torch.manual_seed(options.seed)
    network = Segmenter()
    if options.start:
        network.load_state_dict(load_file(options.start))
        network.eval()  # the noise of batch statistics is larger than the signal of fat
    network.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, options.rate, options.steps, pct_start=0.05
    )
    losses = []
    for step in range(1, options.steps + 1):
        batch = zip(*(scenes.draw() for _ in range(BATCH)), strict=True)
        density, allowed = (torch.from_numpy(np.stack(part)).permute(0, 3, 1, 2) for part in batch)
        loss = loss_of(network(density), allowed.contiguous())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0 or step == options.steps:
            print(f"step {step}: loss {np.mean(losses[-100:]):.4f}", flush=True)
            weights = copy.deepcopy(network).half().state_dict()
            save_file({name: values.contiguous() for name, values in weights.items()}, options.out)


if __name__ == "__main__":
    main()
