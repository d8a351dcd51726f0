"""`extract`: slides in, a store out."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from featstore.encoders.device import pick_device, worker_devices
from featstore.encoders.weights import DEFAULT_ENCODER, EncoderChoice
from featstore.errors import DamagedStoreError, SettingsError, StoreError
from featstore.extract.extractor import Extractor
from featstore.extract.like import Owner, overlap_like, recipe_like
from featstore.extract.probe import require_probe
from featstore.extract.progress import Progress, SlideOutcome, Summary, Tally
from featstore.extract.quantise import int8_device, quantised
from featstore.extract.recipe import Recipe, choose_recipe
from featstore.extract.rules import Rules
from featstore.extract.watch import Arrivals, Watch
from featstore.pixels import settings
from featstore.pixels.grid import stride_um
from featstore.pixels.inputs import SlidePaths, gather
from featstore.pixels.settings import SCALES, PathLike
from featstore.slides.discovery import SlideSource
from featstore.store import Store, StoreLike
from featstore.store.creation import ensure_store, find_store
from featstore.store.models import open_store_or_model
from featstore.store.space import ScaleChoice

if TYPE_CHECKING:
    from distributed import Client


class _Runner(Protocol):
    def run(
        self, sources: Sequence[SlideSource], store: Store, rules: Rules, tally: Tally
    ) -> None: ...


def extract(
    slides: SlidePaths,
    store: PathLike,
    *,
    like: StoreLike | None = None,
    scales: ScaleChoice | None = None,
    encoder: EncoderChoice | None = None,
    stain: str | None = None,
    stain_target: PathLike | None = None,
    overlap: float | None = None,
    annotations: PathLike | None = None,
    regions_only: bool = False,
    mpp: float | None = None,
    manifest: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
    scheduler: "str | Client | None" = None,
    watch: bool = False,
    settle: float = 10.0,
    repair: bool = False,
    progress: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
) -> Summary:
    """Embed every tissue location of `slides` (files or folders) into `store`.

    The keywords are the options of `featstore extract`. `encoder` may also map scales to encoders,
    and `scheduler` may be a Dask client. Setting `stop` ends the job early and in order; a watch
    runs until then. A slide that fails is listed in the summary while the others finish. What
    concerns the whole job, such as a store of another feature space, raises a `FeatstoreError`.
    """
    started, stop = time.monotonic(), stop or threading.Event()
    if regions_only and annotations is None and manifest is None:
        raise SettingsError("--regions-only needs outlines: give --annotations or a --manifest.")
    if not settle >= 0:
        raise SettingsError(f"--settle is a number of seconds, not {settle:g}.")
    owner = None if like is None else open_store_or_model(like)
    overlap = overlap_like(owner) if overlap is None else overlap
    rules = Rules(stride_um(settings.check_overlap(overlap)), regions_only, mpp, repair)
    if precision == "int8" or (owner is not None and owner.space.numbers == "int8"):
        device = int8_device(device)
    workers = _local_workers(workers, scheduler, device)
    look = partial(
        gather, slides, manifest=manifest, annotations=annotations, mpp=mpp, watching=watch
    )
    inputs = look()
    if owner is None:
        scales = SCALES if scales is None else scales
        encoder = DEFAULT_ENCODER if encoder is None else encoder
        recipe = choose_recipe(scales, encoder, stain, stain_target, precision)
    else:
        recipe = recipe_like(owner, scales, encoder, stain, stain_target, precision)
    opened, runner = find_store(store), None
    if recipe.precision == "int8":
        known = owner if owner is not None else opened
        recipe = quantised(recipe, None if known is None else known.space, inputs)
    tally = Tally(len(recipe.scales), progress)
    with ExitStack() as held:
        start = partial(_start, held, recipe, owner, store, device, workers, scheduler, stop)
        if opened is not None:
            opened.require_space(recipe.space, "this run")
        if opened is None or watch:
            opened, runner = start()
        if watch:
            tally.tell("Watching for slides. Ctrl-C stops.")
        once = [Arrivals(inputs.sources, frozenset())]
        for batch in Watch(look, settle, tally).arrivals(stop) if watch else once:
            these = replace(rules, redo=batch.resumed)
            if left := _left_to_do(batch.sources, opened, these, tally):
                runner = runner or start()[1]
                tally.start_clock()
                runner.run(left, opened, these, tally)
                tally.stop_clock()
    summary = tally.summary()
    summary.unmatched_annotations = [str(path) for path in inputs.unmatched_annotations]
    summary.seconds = time.monotonic() - started
    return summary


def _local_workers(workers: int | None, scheduler: object, device: str) -> int | None:
    """How many worker processes to start: by default one per GPU, if there are several."""
    if workers is not None and (workers < 1 or scheduler is not None):
        raise SettingsError("Give --workers a number from 1, or give --scheduler; not both.")
    if workers is None and scheduler is None and len(gpus := worker_devices(device)) > 1:
        return len(gpus)
    return workers


def _start(
    held: ExitStack,
    recipe: Recipe,
    like: Owner | None,
    location: PathLike,
    device: str,
    workers: int | None,
    scheduler: "str | Client | None",
    stop: threading.Event,
) -> tuple[Store, _Runner]:
    """Warm the encoders up, and make the store or prove that this machine can add to it."""
    here = workers is None and scheduler is None
    with ExitStack() as probing:
        extractor = Extractor(recipe, pick_device(device if here else "cpu"), stop)
        probe = (held if here else probing).enter_context(extractor).probe()
    if like is not None:
        require_probe(like, probe, "This machine")
    store = ensure_store(location, recipe.space, probe, recipe.pretraining)
    require_probe(store, probe, "This machine")
    if here:
        return store, extractor
    from featstore.extract.distributed.cluster import cluster_for

    return store, held.enter_context(cluster_for(recipe, store, device, workers, scheduler, stop))


def _left_to_do(
    sources: Sequence[SlideSource], store: Store, rules: Rules, tally: Tally
) -> list[SlideSource]:
    """The slides that need a closer look, big ones first, so that none is left to run alone."""
    finished = {record.id: record for record in store.records(damage={})}
    for record in (finished[source.id] for source in sources if source.id in finished):
        if difference := rules.sampling_difference(record):
            raise StoreError(
                f"Slide {record.id} is in {store.name} with {difference}. "
                "Use the earlier settings, or write to a new store. Nothing was done."
            )
    tally.add({source.id: 0 if source.id in finished else source.size for source in sources})
    left = []
    for source in sources:
        try:
            done = source.id in finished and rules.leave_alone(source, store[source.id])
        except DamagedStoreError:
            done = False
        if done:
            tally.finish(SlideOutcome(source.id, "skipped", finished[source.id].rows))
        else:
            left.append(source)
    return sorted(left, key=lambda source: -source.size)
