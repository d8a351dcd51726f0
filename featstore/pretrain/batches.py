"""Each step's patches and views. They depend on the seed and the step's number alone."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from featstore.prefetch import read_ahead
from featstore.pretrain.augment import Views, augment, draw_views
from featstore.pretrain.cache import CachedPatches
from featstore.pretrain.hyperparameters import Hyperparameters, Schedule
from featstore.pretrain.moco import MocoBatch, related_patches
from featstore.pretrain.processes import ProcessGroup
from featstore.pretrain.sampling import epoch_batches, with_neighbors

_EPOCH, _STEP = 0, 1


class _Loaded(NamedTuple):
    """`pixels` holds once each patch that this process needs, at the batch's places in `needed`."""

    patches: np.ndarray
    key_order: np.ndarray
    views: tuple[Views, Views]
    needed: np.ndarray
    pixels: Tensor


class Batches:
    """Every process draws the whole batch, and reads its own share, so no pixels are exchanged."""

    def __init__(
        self,
        patches: CachedPatches,
        recipe: Hyperparameters,
        schedule: Schedule,
        processes: ProcessGroup,
    ) -> None:
        self._patches, self._recipe, self._schedule, self._team = (
            patches,
            recipe,
            schedule,
            processes,
        )
        self._neighbors = patches.neighbors()
        self._share = processes.share(schedule.batch)
        self._epoch = lru_cache(1)(self._draw_epoch)

    def starting_at(self, step: int) -> Iterator[MocoBatch]:
        for loaded in read_ahead(self._load, range(step, self._schedule.steps)):
            yield self._upload(loaded)

    def _draw_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._recipe.seed, _EPOCH, epoch])
        batches = epoch_batches(len(self._patches), self._schedule.batch, rng)
        if self._recipe.method == "neighbor":
            return with_neighbors(batches, self._neighbors, rng)
        return batches

    def _load(self, step: int) -> _Loaded:
        epoch, place = divmod(step, self._schedule.steps_per_epoch)
        patches, crop = self._epoch(epoch)[place], self._recipe.crop
        rng = np.random.default_rng([self._recipe.seed, _STEP, step])
        key_order = rng.permutation(len(patches))
        views = draw_views(len(patches), crop, self._recipe.jitter, rng)
        needed = np.union1d(np.arange(len(patches))[self._share], key_order[self._share])
        pixels = self._patches.read(patches[needed], self._team.device)
        return _Loaded(patches, key_order, views, needed, pixels)

    def _upload(self, loaded: _Loaded) -> MocoBatch:
        device = self._team.device
        pixels = loaded.pixels.to(device.torch, non_blocking=True)

        def view(places: np.ndarray, views: Views) -> Tensor:
            rows = device.upload(np.searchsorted(loaded.needed, places))
            return augment(pixels.index_select(0, rows), views.of(places), self._recipe.crop)

        queries, keys = np.arange(len(loaded.patches))[self._share], loaded.key_order[self._share]
        related = related_patches(loaded.patches, self._neighbors, self._recipe.method)
        return MocoBatch(
            device.upload(loaded.patches),
            device.upload(related),
            device.upload(loaded.key_order),
            lambda part: view(queries[part], loaded.views[0]),
            lambda part: view(keys[part], loaded.views[1]),
        )
