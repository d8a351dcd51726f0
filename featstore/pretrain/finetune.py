"""The Finetune baseline: a ResNet-50 and the MLP head, trained together on labelled patches."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from featstore.encoders.device import Device
from featstore.encoders.resnet50.encoder import ResNet50
from featstore.encoders.resnet50.network import WIDTH
from featstore.encoders.threads import thread_pool
from featstore.errors import FeatstoreError
from featstore.pixels.grid import spread_order
from featstore.pixels.patches import PatchCutter, views_at
from featstore.pixels.settings import StainChoice
from featstore.pixels.survey import survey
from featstore.prefetch import read_ahead
from featstore.pretrain.augment import augment, center_crop, draw_views
from featstore.pretrain.cache import CachedPatches, CacheEntry, PatchCache, reading, stain_numbers
from featstore.pretrain.hyperparameters import (
    JITTER,
    MAX_PATCHES,
    Options,
    Precision,
    cosine_decay,
    warm_up,
)
from featstore.pretrain.network import Network, Optimiser, images_per_pass, repeatable
from featstore.pretrain.sampling import epoch_batches
from featstore.pretrain.sources import Source
from featstore.units import CELL_UM, PATCH_PX

Metric = Callable[[np.ndarray, np.ndarray], float]
"""Scores (N,) labels and (N, K) probabilities; higher is better."""

_WARM_UP_STEPS = 20
_CALIBRATION_PASSES = 8


class FinetuneSettings(Options):
    """`max_patches` caps each slide in training and validation. Testing takes every location."""

    epochs: int = Field(default=10, ge=1)
    batch_size: int = Field(default=32, ge=2)
    learning_rate: float = Field(default=0.001, gt=0)
    max_patches: int = Field(default=MAX_PATCHES, ge=1)
    crop: int = Field(default=PATCH_PX, ge=32, le=PATCH_PX)
    precision: Precision = "auto"


@dataclass(frozen=True, eq=False)
class Labelled:
    """A slide, its class, and the (N, 2) locations that carry it, in whole microns."""

    source: Source
    label: int
    centers: np.ndarray


@dataclass(frozen=True)
class Finetuner:
    """`start` is the backbone's first weights, and `cache` the folder for decoded patches."""

    recipe: FinetuneSettings
    start: ResNet50
    classes: int
    stain: StainChoice
    device: Device
    cache: Path

    @property
    def identity(self) -> list[object]:
        """A JSON value of all that a fit depends on, besides its slides and its seed."""
        recipe = self.recipe.model_dump() | {"calibration_passes": _CALIBRATION_PASSES}
        return [recipe, self.start.digest, stain_numbers(self.stain)]

    def fit(
        self,
        scale: str,
        train: Sequence[Labelled],
        validation: Sequence[Labelled],
        metric: Metric,
        seed: int,
    ) -> Network:
        """The network of the epoch that `metric` scores highest on the validation slides."""
        with repeatable(self.device):
            recipe, device, rng = self.recipe, self.device, np.random.default_rng(seed)
            patches, labels = self._patches(train, scale)
            held_out, truth = self._patches(validation, scale)
            widths = [WIDTH, WIDTH, self.classes]
            network = Network(widths, self.start.tensors, device, seed, precision=recipe.precision)
            optimiser = Optimiser(network, "sgd", weight_decay=0)
            step, steps = 0, recipe.epochs * math.ceil(len(patches) / recipe.batch_size)
            warming = min(_WARM_UP_STEPS, steps // 4)
            sample = rng.permutation(len(patches))[: _CALIBRATION_PASSES * images_per_pass(device)]
            best, best_score = None, -math.inf
            for _ in range(recipe.epochs):
                network.train()
                batches = list(epoch_batches(len(patches), recipe.batch_size, rng))
                for numbers, pixels in zip(batches, self._read(patches, batches), strict=True):
                    views, _ = draw_views(len(pixels), recipe.crop, JITTER, rng)
                    logits = network(augment(pixels, views, recipe.crop))
                    loss = functional.cross_entropy(logits, device.upload(labels[numbers]))
                    optimiser.backward(loss)
                    share = warm_up(step, warming) * cosine_decay(step, steps)
                    optimiser.step(recipe.learning_rate * share)
                    step += 1
                # Batch norm's running statistics lag behind the weights, and are those of
                # augmented crops. Validation and testing see plain 224 px patches.
                network.calibrate(self._plain(patches, sample))
                crops = self._plain(held_out, np.arange(len(held_out)))
                found = np.concatenate([self._probabilities(network, crop) for crop in crops])
                if np.isfinite(found).all() and (score := metric(truth, found)) >= best_score:
                    best, best_score = copy.deepcopy(network.state_dict()), score
        if best is None:
            raise FeatstoreError(f"Finetuning at {scale} diverged. Lower its learning_rate.")
        network.load_state_dict(best)
        return network

    def predict(self, network: Network, scale: str, slide: Labelled) -> np.ndarray:
        """(N, K) probabilities of all the slide's locations, from extraction's own pixels."""
        found = np.full((len(slide.centers), self.classes), np.nan, np.float32)
        with (
            repeatable(self.device),
            thread_pool(self.device.readers, "read") as readers,
            slide.source.open() as opened,
        ):
            cutter = PatchCutter(views_at([scale], self.stain), self.device, readers)
            surveyed = survey(opened, CELL_UM, self.stain)
            with closing(cutter.cut(surveyed, slide.centers)) as steps:
                for step in steps:
                    found[step.rows] = self._probabilities(network, step.pixels[scale])
        if not np.isfinite(found).all():
            raise FeatstoreError(
                f"Finetune cannot score all of {slide.source.slide.path}: part of the file has "
                "become unreadable since it was extracted. Copy it again."
            )
        return found

    def _patches(self, slides: Sequence[Labelled], scale: str) -> tuple[CachedPatches, np.ndarray]:
        """A fair sample of each slide, and each patch's label."""
        cache = PatchCache(self.cache, self.stain, self.device)

        def entry(slide: Labelled) -> CacheEntry:
            picked = slide.centers[spread_order(slide.centers)[: self.recipe.max_patches]]
            rule = picked.tolist()
            return cache.fill(slide.source, [scale], rule, lambda *_: picked, readers)[scale]

        with reading(self.device) as readers:
            entries = [entry(slide) for slide in slides]
        sizes = [len(found.index.centers) for found in entries]
        return CachedPatches(entries, scale), np.repeat([slide.label for slide in slides], sizes)

    def _read(self, patches: CachedPatches, batches: Sequence[np.ndarray]) -> Iterator[Tensor]:
        for pixels in read_ahead(lambda numbers: patches.read(numbers, self.device), batches):
            yield pixels.to(self.device.torch, non_blocking=True)

    def _plain(self, patches: CachedPatches, numbers: np.ndarray) -> Iterator[Tensor]:
        """The numbered patches as extraction would cut them, in passes of about equal size."""
        parts = np.array_split(numbers, math.ceil(len(numbers) / images_per_pass(self.device)))
        return map(center_crop, self._read(patches, parts))

    @torch.no_grad()
    def _probabilities(self, network: Network, pixels: Tensor) -> np.ndarray:
        return network.eval()(pixels).softmax(dim=1).cpu().numpy()
