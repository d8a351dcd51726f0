"""`extract`: slides in, a store out."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Literal, Protocol

from featstore.encoders.device import pick_device
from featstore.encoders.settings import EncoderSettings
from featstore.errors import DamagedStoreError, SettingsError, StoreError
from featstore.extract.bottleneck import with_dense
from featstore.extract.distributed.sizing import local_workers
from featstore.extract.extractor import Extractor
from featstore.extract.finding import Owner
from featstore.extract.like import pipelines_like, stride_like
from featstore.extract.pipeline import EncoderChoices, Pipeline, choose_pipeline
from featstore.extract.probe import PROBE_ADVICE
from featstore.extract.progress import Progress, SlideOutcome, Summary, Tally
from featstore.extract.quantise import int8_device, quantised
from featstore.extract.rules import Rules
from featstore.extract.watch import Arrivals, Watch
from featstore.pixels import settings
from featstore.pixels.grid import stride_um
from featstore.pixels.inputs import SlidePaths, gather
from featstore.pixels.settings import PathLike
from featstore.slides.discovery import SlideSource
from featstore.store import FeatureSpace, SlideRecord, Store, StoreLike
from featstore.store.compatibility import require_probe
from featstore.store.creation import ensure_store, find_store
from featstore.store.health import missing_sets
from featstore.store.models import open_store_or_model
from featstore.store.set_names import SetChoice
from featstore.text import Names
from featstore.units import CELL_UM, ScaleChoice
from featstore.validated import checked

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
    sets: SetChoice | None = None,
    scales: ScaleChoice | None = None,
    encoder: EncoderChoices | None = None,
    name: Names = (),
    add: bool = False,
    dense: bool = False,
    pooling: str | None = None,
    patch_px: int | None = None,
    resize_px: int | None = None,
    interpolation: str | None = None,
    crop_px: int | None = None,
    input_mean: str | Sequence[float] | None = None,
    input_std: str | Sequence[float] | None = None,
    trust_remote_code: bool = False,
    stain: str | None = None,
    stain_target: PathLike | None = None,
    assume_he: bool = False,
    overlap: float | None = None,
    annotations: PathLike | None = None,
    annotation_origin: str | None = None,
    regions_only: bool = False,
    mpp: float | None = None,
    manifest: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    workers: int | Literal["auto"] | None = None,
    scheduler: "str | Client | None" = None,
    watch: bool = False,
    settle: float = 10.0,
    repair: bool = False,
    restore: bool = False,
    redo_tissue: bool = False,
    progress: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
) -> Summary:
    """Embed every tissue location of some slides into a store. A rerun skips finished slides.

    A slide that fails is listed in the summary while the others finish. What concerns the whole
    job, such as a store of another feature space, raises a `FeatstoreError`.

    Parameters
    ----------
    slides
        Files, or folders that are searched.
    store
        The folder or s3:// URL to make or add to.
    like
        A store or model whose feature sets are reproduced, after a check of its probe.
    sets
        With `like`, only these of its feature sets.
    scales
        Magnifications, such as `"5,10"`, among 2.5, 5, 10, 20 and 40. By default a catalogue
        encoder's own, and for any other 2.5, 5 and 10.
    encoder
        A catalogue name, a hub name, a model's folder or a `torch.nn.Module`. For ResNet-50 also a
        weights file, a folder with a file per scale, or a mapping from scales to those. A list
        gives feature sets for each, from one read of the slides.
    name
        For each encoder, the prefix of its sets' names.
    add
        Give an existing store these feature sets, on the slides' existing locations.
    pooling
        `cls`, `mean`, `cls+mean` or `model`. It and the next six replace the encoders' own.
    patch_px, resize_px, interpolation, crop_px
        The side at which patches are cut; a side to resize them to, by `bilinear` or `bicubic`
        interpolation; and the side of the middle part that is then kept.
    input_mean, input_std
        The input scaling, for RGB from 0 to 1.
    trust_remote_code
        Let a repository given as `encoder` run its own Python code.
    dense
        Run a ResNet-50 once over each scale's canvas: faster, and a feature space of its own.
    stain, stain_target
        `vahadane`, `staintools` or `none`; and a picture of H&E to normalise to. By default
        ResNet-50 gets `vahadane`, and other encoders `none`.
    assume_he
        Normalise slides even if their colours are not those of H&E. Otherwise they fail.
    overlap
        The fraction by which neighbouring 10× patches overlap, from 0 to 0.9.
    annotations, regions_only
        A folder of outline files; and whether to skip the tissue outside the outlines.
    annotation_origin
        Where GeoJSON measures from: `bounds`, the scanned area's corner, or `image`.
    mpp
        Microns per pixel, for slides whose own figure is missing or implausible.
    manifest
        A table of slide files, with an id, µm/px, annotation file or patient for each.
    device, precision
        `auto`, `cpu`, `cuda` or `cuda:N`; and `auto`, `float32`, `mixed` or `int8`.
    workers, scheduler
        A number of local worker processes; or a Dask scheduler's address, or a Dask client.
        By default several GPUs get a process each. `auto` gives a GPU up to four.
    watch, settle
        Keep running until `stop`, and read each file once it has stood still for `settle` seconds.
    repair
        Check all finished slides against their checksums, and redo damaged ones.
    restore
        Also extract slides that `remove` has withdrawn.
    redo_tissue
        Extract again the slides whose locations an older tissue rule chose.
    progress
        Is called with a `Progress` as the work goes on.
    stop
        Setting it ends the job early and in order.
    """
    started, stop = time.monotonic(), stop or threading.Event()
    if regions_only and annotations is None and manifest is None:
        raise SettingsError("--regions-only needs outlines: give --annotations or a --manifest.")
    if redo_tissue and add:
        raise SettingsError("--add keeps a slide's locations, and --redo-tissue changes them.")
    if not settle >= 0:
        raise SettingsError(f"--settle is a number of seconds, not {settle:g}.")
    asked = None if overlap is None else stride_um(settings.check_overlap(overlap))
    overrides = checked(
        EncoderSettings,
        pooling=pooling,
        patch_px=patch_px,
        resize_px=resize_px,
        interpolation=interpolation,
        crop_px=crop_px,
        input_mean=input_mean,
        input_std=input_std,
    )
    if like is not None and (changed := overrides.model_dump(exclude_none=True)):
        option = min(changed).replace("_", "-")
        raise SettingsError(f"--like sets the whole recipe. Leave out --{option}.")
    owner, opened = None if like is None else open_store_or_model(like), find_store(store)
    look = partial(
        gather,
        slides,
        manifest=manifest,
        annotations=annotations,
        annotation_origin=annotation_origin,
        mpp=mpp,
        watching=watch,
    )
    inputs, existing = look(), None if opened is None else opened.space
    if owner is None and sets is not None:
        raise SettingsError("--sets chooses among the sets of --like. Name new ones with --name.")
    if owner is None:
        choices = scales, encoder, stain, stain_target, precision
        pipelines = [
            choose_pipeline(
                *choices,
                names=name,
                existing=existing,
                add=add,
                dense=dense,
                overrides=overrides,
                trust_remote_code=trust_remote_code,
            )
        ]
    else:
        pipelines = pipelines_like(owner, sets, scales, encoder, precision, trust_remote_code)
        if (
            name
            or stain_target is not None
            or any(stain not in (None, p.stain.method) for p in pipelines)
        ):
            raise SettingsError(
                "--like sets the stain and the names. Leave out --stain, --stain-target and --name."
            )
        if dense and not all(e.dense for p in pipelines for e in p.encoders.values()):
            raise SettingsError(f"{owner.name} has sets that are not dense. Leave out --dense.")
    if watch and len(pipelines) > 1:
        raise SettingsError(
            "These feature sets differ in stain, number type or overlap, so one watch cannot make "
            f"them all. Start one for each group, such as --sets {','.join(pipelines[0].sets)}."
        )
    if opened is not None:
        space = FeatureSpace(sets={n: r for p in pipelines for n, r in p.space.sets.items()})
        opened.require_space(space, "this run", add=add)

    summaries = []
    for pipeline in pipelines:
        if pipeline.precision == "int8":
            pipeline = quantised(pipeline, existing if owner is None else owner.space, inputs)
        stride = asked or stride_like(owner, pipeline.sets)
        keep_grid = stride is None or (add and asked is None)
        if stride is None and add and opened is not None:
            stride = stride_like(opened, opened.space.sets.keys() - opened.header.added)
        rules = Rules(
            tuple(pipeline.sets),
            stride or CELL_UM,
            regions_only,
            mpp,
            keep_grid,
            add,
            repair,
            restore,
            assume_he,
            frozenset(name for p in pipelines for name in p.sets if redo_tissue),
        )
        own_device = int8_device(device) if pipeline.precision == "int8" else device
        processes = local_workers(workers, scheduler, own_device, [s.size for s in inputs.sources])
        tally = Tally(progress)
        once = [Arrivals(inputs.sources, frozenset())]
        batches = Watch(look, settle, tally).arrivals(stop) if watch else once
        with ExitStack() as held:
            start = partial(
                _start, held, pipeline, owner, store, own_device, processes, scheduler, stop
            )
            runner = None
            if opened is None or watch or pipeline.space.sets.keys() - opened.space.sets.keys():
                opened, runner = start(add=opened is not None)
            if watch:
                tally.tell("Watching for slides. Ctrl-C stops.")
            for batch in batches:
                left, these = _left_to_do(batch, opened, rules, tally)
                if left:
                    runner = runner or start(add=True)[1]
                    tally.start_clock()
                    runner.run(left, opened, these, tally)
                    tally.stop_clock()
        summaries.append(replace(tally.summary(), feature_sets=pipeline.sets))
        overlapping = rules.stride_um < max(r.side_um for r in pipeline.space.sets.values())
        if overlapping and pipeline.could_be_dense and owner is None:
            summaries[-1].advice = with_dense(summaries[-1].advice)
    summary = reduce(Summary.followed_by, summaries)
    if opened is not None and opened.header.added:
        summary.missing = missing_sets(opened.reopened().records(damage={}), opened.feature_sets)
    summary.unmatched_annotations = [str(path) for path in inputs.unmatched_annotations]
    summary.passed_over = [str(path) for path in inputs.passed_over]
    summary.seconds = time.monotonic() - started
    return summary


def _start(
    held: ExitStack,
    pipeline: Pipeline,
    like: Owner | None,
    location: PathLike,
    device: str,
    workers: int | None,
    scheduler: "str | Client | None",
    stop: threading.Event,
    *,
    add: bool,
) -> tuple[Store, _Runner]:
    """Warm the encoders up, and make the store or prove that this machine can add to it."""
    here = workers is None and scheduler is None
    with ExitStack() as probing:
        extractor = Extractor(pipeline, pick_device(device if here else "cpu"), stop)
        probe = (held if here else probing).enter_context(extractor).probe()
    if like is not None:
        require_probe(like, probe, "This machine", PROBE_ADVICE)
    later = [n for n in like.header.added if n in probe] if isinstance(like, Store) else []
    store = ensure_store(
        location, pipeline.space, probe, pipeline.pretraining, add=add, added=later
    )
    require_probe(store, probe, "This machine", PROBE_ADVICE)
    if here:
        return store, extractor
    from featstore.extract.distributed.cluster import cluster_for

    return store, held.enter_context(cluster_for(pipeline, store, device, workers, scheduler, stop))


def _is_file_of(source: SlideSource, record: SlideRecord) -> bool:
    with suppress(OSError):
        return record.stamp == source.stamp() or record.fingerprint == source.fingerprint()
    return False


def _left_to_do(
    batch: Arrivals, store: Store, rules: Rules, tally: Tally
) -> tuple[list[SlideSource], Rules]:
    """The slides that need a closer look, big ones first, so that none is left to run alone.

    Their rules come with them, completed by what the store holds now.
    """
    finished = {record.id: record for record in store.records(damage={})}
    sources = batch.sources
    new = any(source.id not in finished for source in sources)
    named = {s.id for s in sources if new and s.id in finished and _is_file_of(s, finished[s.id])}
    others = {r.fingerprint: r.id for r in finished.values() if new and r.id not in named}
    rules = replace(rules, redo=batch.resumed, others=others)
    for record in (finished[source.id] for source in sources if source.id in finished):
        if difference := rules.sampling_difference(record):
            raise StoreError(
                f"Slide {record.id} is in {store.name} with {difference}. "
                "Use the earlier settings, give --add with a new --name, or write to a new store. "
                "Nothing was done."
            )
    whole = {slide for slide, record in finished.items() if not rules.missing(record)}
    tally.add({source.id: 0 if source.id in whole else source.size for source in sources})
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
    return sorted(left, key=lambda source: -source.size), rules
