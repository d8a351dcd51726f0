"""A job once its slides are settled: the estimate, the cache, and each scale in turn."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from featstore.encoders.resnet50.encoder import ResNet50
from featstore.encoders.threads import thread_pool
from featstore.errors import FeatstoreError, StoreError
from featstore.patient_ids import patient_digest
from featstore.pixels.settings import StainChoice
from featstore.pixels.survey import Survey
from featstore.pretrain.cache import PATCH_BYTES, CachedPatches, CacheEntry, PatchCache, reading
from featstore.pretrain.hyperparameters import RANDOM, Hyperparameters, schedule_for
from featstore.pretrain.loop import Trainer
from featstore.pretrain.network import Network
from featstore.pretrain.sampling import NONE, side_by_side
from featstore.pretrain.sources import Source, failure
from featstore.store.records import Pretraining
from featstore.text import duration
from featstore.units import scale_mpp

_ENCODER_BYTES, _CHECKPOINT_BYTES = 95e6, 2 * 490e6  # the old checkpoint, and the next one


@dataclass
class PretrainResult:
    """`encoders` maps scales to files, and `settings` to what each was trained with.

    `skipped` lists the scales that an earlier run finished; `excluded` and `empty` list slides.
    `errors` maps the slides that could not be read to messages. Under `torchrun`, only the first
    process is the `leader`, which writes the files.
    """

    encoders: dict[str, str] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    leader: bool = True


@dataclass(frozen=True)
class Run:
    trainer: Trainer
    sources: Sequence[Source]
    starts: dict[str, ResNet50]
    stain: StainChoice
    cache_root: Path
    result: PretrainResult
    assume_he: bool = False

    @property
    def recipe(self) -> Hyperparameters:
        return self.trainer.recipe

    @property
    def cache(self) -> PatchCache:
        return PatchCache(
            self.cache_root, self.stain, self.trainer.processes.device, assume_he=self.assume_he
        )

    @property
    def distinct(self) -> list[Source]:
        """A file that is there under two names is trained on once."""
        return list({source.identity: source for source in self.sources}.values())

    def all_scales(self, scales: Sequence[str]) -> None:
        trainer, result = self.trainer, self.result
        records = {scale: found for scale in scales if (found := trainer.output.finished(scale))}
        result.skipped = list(records)
        if waiting := [scale for scale in scales if scale not in records]:
            network = self._network(waiting[0])
            self._announce(waiting, trainer.queries_per_second(network))
            cached = self._fill_cache(waiting)
            for scale in waiting:
                network = network if scale == waiting[0] else self._network(scale)
                records[scale] = self._train(network, scale, cached[scale])
        result.encoders = {scale: str(trainer.output.encoder(scale)) for scale in scales}
        result.settings = {scale: records[scale].settings for scale in scales}

    def _network(self, scale: str) -> Network:
        return self.trainer.network(self.starts[scale].tensors if self.starts else None)

    def _announce(self, scales: Sequence[str], rate: float) -> None:
        cap, processes = self.recipe.max_patches, self.trainer.processes
        cache, slides = self.cache, self.distinct
        queries = new = 0
        for scale in scales:
            counts = [min(cap, source.most_patches(scale)) for source in slides]
            new += sum(
                n for n, s in zip(counts, slides, strict=True) if not cache.find(s, scale, cap)
            )
            schedule = schedule_for(self.recipe, sum(counts), processes.size)
            queries += schedule.steps * schedule.batch
        patches, models = new * PATCH_BYTES, len(scales) * _ENCODER_BYTES + _CHECKPOINT_BYTES
        start = self.starts[scales[0]].name if self.starts else "random weights"
        length = duration(queries / rate)
        where = f"{processes.size} processes" if processes.size > 1 else processes.device.torch
        self.trainer.log(
            f"Pretraining {self.recipe.method} at {', '.join(scales)} on {len(slides):,} slide(s), "
            f"from {start}.\nDisk: up to {patches / 1e9:.2f} GB of patches in {self.cache_root}, "
            f"and {models / 1e9:.1f} GB of weights.\nTime: up to about {length} "
            f"of training, at {rate:,.0f} queries/s on {where}."
        )
        self.cache_root.mkdir(parents=True, exist_ok=True)
        if patches > (free := shutil.disk_usage(self.cache_root).free):
            raise FeatstoreError(
                f"The patches may take {patches / 1e9:.1f} GB, and {self.cache_root} has "
                f"{free / 1e9:.1f} GB free. Lower --max-patches, or give --cache on a larger disk."
            )

    def _fill_cache(self, scales: Sequence[str]) -> dict[str, CachedPatches]:
        cap, processes = self.recipe.max_patches, self.trainer.processes
        cache, slides = self.cache, self.distinct

        def pick(found: Survey, scale: str) -> np.ndarray:
            return side_by_side(found.centers, round(scale_mpp(scale)), cap)

        def fill(source: Source) -> dict[str, CacheEntry]:
            try:
                return cache.fill(source, scales, cap, pick, readers)
            except StoreError:
                raise  # a full disk, say: every other slide would fail too
            except Exception as error:
                self.result.errors[source.id] = failure(source.slide, error)
                return {}

        # Each process starts elsewhere, and so finds most slides already cut by the others.
        turn = processes.share(len(slides)).start
        order, filled, told = slides[turn:] + slides[:turn], {}, time.monotonic()
        with (
            reading(processes.device) as readers,
            thread_pool(processes.device.readers, "cut") as cutters,
        ):
            for source, entries in zip(order, cutters.map(fill, order), strict=True):
                filled[source.id] = entries
                if not entries:
                    self.trainer.log(f"Failed: {self.result.errors[source.id]}")
                elif not any(entry.index.centers for entry in entries.values()):
                    self.result.empty.append(source.id)
                    self.trainer.log(f"{source.id}: no tissue.")
                if time.monotonic() - told > 15:
                    self.trainer.log(f"Cut the patches of {len(filled):,}/{len(slides):,} slides.")
                    told = time.monotonic()
        cached = {
            s: CachedPatches([filled[x.id][s] for x in slides if filled[x.id]], s) for s in scales
        }
        for scale, patches in cached.items():
            if len(patches) < 2:
                raise FeatstoreError(
                    f"The slides give {len(patches)} patch(es) of tissue at {scale}, and contrast "
                    "needs two. Add slides, raise --max-patches, or leave that scale out."
                )
        return cached

    def _train(self, network: Network, scale: str, patches: CachedPatches) -> Pretraining:
        trainer, start = self.trainer, self.starts.get(scale)
        schedule = schedule_for(self.recipe, len(patches), trainer.processes.size)
        paired = (patches.neighbors() != NONE).any(axis=1).mean()
        trainer.log(
            f"{scale}: {len(patches):,} patches, {paired:.0%} with a neighbour; "
            f"{schedule.steps:,} step(s) of {schedule.batch}."
        )
        trainer.train(network, scale, patches, schedule)
        fingerprints = {entry.source.fingerprint for entry in patches.entries}
        seen = (source for source in self.sources if source.fingerprint in fingerprints)
        patients = {patient_digest(source.patient) for source in seen if source.patient}
        if start and start.pretraining:  # what the starting weights saw is still in these
            fingerprints.update(start.pretraining.fingerprints)
            patients.update(start.pretraining.patients)
        record = Pretraining(
            scale=scale,
            stain=self.stain.method,
            stain_target=self.stain.target,
            settings=trainer.output.job(scale)
            | {
                "init": start.name if start else RANDOM,
                "schedule": schedule.model_dump(),
                "arithmetic": str(network.dtype).removeprefix("torch."),
                "written_by": f"featstore {version('featstore-wsi')}",
            },
            fingerprints=sorted(fingerprints),
            patients=sorted(patients),
        )
        if trainer.processes.leads:
            trainer.output.finish(network.backbone_tensors(), record)
        return record
