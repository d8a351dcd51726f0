"""Trains one scale's encoder, from its checkpoint if there is one."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featstore.errors import FeatstoreError
from featstore.pretrain.augment import center_crop
from featstore.pretrain.batches import Batches
from featstore.pretrain.cache import CachedPatches
from featstore.pretrain.hyperparameters import Hyperparameters, Schedule, norm_groups, whole_batch
from featstore.pretrain.moco import MEASURES, Moco, projection_widths
from featstore.pretrain.network import Network, images_per_pass
from featstore.pretrain.output import Output
from featstore.pretrain.processes import ProcessGroup
from featstore.store.documents import digest

COLLAPSED_SPREAD = 0.01

_WATCHED_STEPS = 20
_CALIBRATION_BATCH = 32
_CALIBRATION_PATCHES = 1024


class CollapseError(FeatstoreError):
    """Training has reached a state from which nothing can be learned."""


@dataclass(frozen=True)
class TrainingProgress:
    """`history` is (step, 3): the loss, contrastive accuracy and spread of each step so far.

    `seconds_left` is for this scale.
    """

    scale: str
    step: int
    steps: int
    queries_per_second: float
    seconds_left: float
    history: np.ndarray


@dataclass(frozen=True)
class Trainer:
    recipe: Hyperparameters
    processes: ProcessGroup
    output: Output
    checkpoint_seconds: float
    log: Callable[[str], None]
    progress: Callable[[TrainingProgress], None]

    def network(self, start: Mapping[str, Tensor] | None) -> Network:
        recipe = self.recipe
        return Network(
            projection_widths(recipe.method),
            start,
            self.processes.device,
            recipe.seed,
            precision=recipe.precision,
            quick_start=not recipe.preset,
        )

    def queries_per_second(self, network: Network) -> float:
        """A rough figure, from a trial on noise that leaves the network as it was."""
        processes, crop = self.processes, self.recipe.crop
        batch = whole_batch(self.recipe.batch_size, processes.size)
        group = batch // norm_groups(batch, processes.size)
        count = min(
            batch // processes.size,
            max(1, images_per_pass(processes.device, crop) // group) * group,
        )
        noise = np.random.default_rng(0).integers(256, size=(count, 3, crop, crop), dtype=np.uint8)
        pixels = processes.device.upload(noise)
        network.split_norms(group)
        for _ in range(2):  # the first pass plans its convolutions
            started = time.perf_counter()
            with torch.no_grad():
                network(pixels)
            network(pixels).sum().backward()
            network.zero_grad()
            pixels.max().item()  # waits for a GPU
        return batch * count / (batch // processes.size) / (time.perf_counter() - started)

    def train(
        self, network: Network, scale: str, patches: CachedPatches, schedule: Schedule
    ) -> None:
        processes, output = self.processes, self.output
        moco = Moco(network, schedule, self.recipe.crop, processes)
        slides = digest([[e.source.identity, e.index.centers] for e in patches.entries])
        earlier = output.restore(scale, moco, slides)
        done = first = len(earlier)
        processes.require_same([scale, slides, schedule.model_dump(), first])
        if first:
            self.log(f"{scale}: resuming at step {first:,} of {schedule.steps:,}.")
        history = np.empty((schedule.steps, len(MEASURES)), np.float32)
        history[:first] = earlier
        started = saved = time.monotonic()
        waiting: list[Tensor] = []
        batches = Batches(patches, self.recipe, schedule, processes).starting_at(first)
        for step, batch in enumerate(batches, start=first + 1):
            waiting.append(moco.step(batch, schedule.rate(step - 1)))
            # Reading a result makes the host wait for a GPU, so that is done only now and then.
            if processes.device.is_gpu and step % _WATCHED_STEPS and step < schedule.steps:
                continue
            history[done:step] = torch.stack(waiting).cpu().numpy()
            done, waiting = step, []
            if problem := collapse(history[:done], schedule.steps):
                if processes.leads:
                    output.write_curves(scale, history[:done])
                raise CollapseError(
                    f"Training at {scale} collapsed by step {done:,}: {problem}. Its curves are in "
                    f"{output.root}. Check the slides with `featstore preview`, and try a lower "
                    "--learning-rate or another --init, with a new --out."
                )
            due = time.monotonic() - saved >= self.checkpoint_seconds
            if processes.leads and due and done < schedule.steps:
                output.save(scale, moco, history[:done], slides)
                output.write_curves(scale, history[:done])
                saved = time.monotonic()
            pace = (time.monotonic() - started) / (done - first)
            left = pace * (schedule.steps - done)
            self.progress(
                TrainingProgress(
                    scale, done, schedule.steps, schedule.batch / pace, left, history[:done]
                )
            )
        if processes.leads:
            if done:
                output.write_curves(scale, history)
            self._calibrate(network, patches, schedule)

    def _calibrate(self, network: Network, patches: CachedPatches, schedule: Schedule) -> None:
        """Extraction sees plain 224 px patches, so batch norm gets their statistics."""
        device = self.processes.device
        count = _CALIBRATION_PATCHES if device.is_gpu else _CALIBRATION_PATCHES // 8
        numbers = np.random.default_rng(self.recipe.seed).permutation(len(patches))[:count]
        parts = np.array_split(numbers, -(-len(numbers) // _CALIBRATION_BATCH))
        network.calibrate(center_crop(patches.read(p, device).to(device.torch)) for p in parts)
        if not all(tensor.isfinite().all() for tensor in network.backbone_tensors().values()):
            raise CollapseError(
                f"Training collapsed in its last step, {schedule.steps:,}: the weights are not "
                "finite. Try a lower --learning-rate, with a new --out."
            )


def collapse(history: np.ndarray, steps: int) -> str | None:
    """What has gone wrong, if anything, judged from the (N, 3) measures of the first N steps."""
    recent = history[-_WATCHED_STEPS:]
    if not np.isfinite(recent).all():
        return "the loss is not finite"
    spread = recent[:, MEASURES.index("spread")].mean()
    if len(recent) == min(_WATCHED_STEPS, steps) and spread < COLLAPSED_SPREAD:
        return f"all patches get nearly the same embedding (spread {spread:.2g})"
    return None
