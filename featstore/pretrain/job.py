"""`pretrain`: unlabelled slides in, a folder with one encoder per scale out."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path

from featstore.encoders.resnet50.weights import EncoderName, load_resnets
from featstore.errors import FeatstoreError, SettingsError
from featstore.pixels.inputs import SlidePaths, gather
from featstore.pixels.settings import SCALES, PathLike, choose_scales, stain_for
from featstore.pretrain.cache import stain_numbers
from featstore.pretrain.hyperparameters import RANDOM, choose_hyperparameters, whole_batch
from featstore.pretrain.loop import Trainer, TrainingProgress
from featstore.pretrain.network import repeatable
from featstore.pretrain.output import Output, check_output
from featstore.pretrain.processes import join_processes
from featstore.pretrain.run import PretrainResult, Run
from featstore.pretrain.sources import excluded_by, open_sources
from featstore.storage.outputs import check_folder
from featstore.store.documents import digest
from featstore.units import ScaleChoice


def pretrain(
    slides: SlidePaths,
    out: PathLike,
    *,
    method: str = "neighbor",
    init: EncoderName | None = None,
    preset: str | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    max_patches: int | None = None,
    crop: int | None = None,
    learning_rate: float | None = None,
    queue_size: int | None = None,
    key_momentum: float | None = None,
    seed: int = 0,
    exclude: PathLike | Iterable[PathLike] = (),
    scales: ScaleChoice = SCALES,
    stain: str | None = None,
    stain_target: PathLike | None = None,
    assume_he: bool = False,
    mpp: float | None = None,
    manifest: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache: PathLike | None = None,
    checkpoint_every: float = 300,
    log: Callable[[str], None] | None = None,
    progress: Callable[[TrainingProgress], None] | None = None,
) -> PretrainResult:
    """Train one ResNet-50 per scale on the tissue of `slides`, and write them to the folder `out`.

    The same call again resumes. A slide that cannot be read is listed in the result and left out.

    Parameters
    ----------
    slides
        Files, or folders that are searched.
    out
        The folder for the encoders, which `extract` takes as its `encoder`.
    method
        `neighbor` (MoCo v2 with adjacent patches as positives too), `mocov2` or `mocov1`.
    init
        The weights to start from: `random`, a hub name or a file. By default ImageNet's.
    preset
        `paper` for the published recipe: 100 epochs from random weights.
    epochs, steps
        Passes over each scale's patches, 20 by default; or a number of batches in their place.
    batch_size
        Queries per step, over all processes. By default 128.
    max_patches
        The most patches per slide and scale. By default 144.
    crop
        The side of the training crops in pixels. By default 224.
    learning_rate
        At its peak. By default 0.00035 at a batch of 128.
    queue_size, key_momentum
        MoCo's negatives and momentum: 65,536 and 0.999, or less in a short run.
    seed
        Decides the weights, batches and views.
    exclude
        Tables of the slides and patients to keep out.
    scales, stain, stain_target, mpp, manifest, device
        As in `extract`.
    precision
        `auto`, which is mixed precision where the hardware has it, or `float32`.
    cache
        A folder that keeps the decoded patches, for other runs too.
    checkpoint_every
        Seconds between checkpoints.
    log, progress
        Are called with each message, and with a `TrainingProgress` as the steps go on.
    """
    started = time.monotonic()
    recipe = choose_hyperparameters(
        method=method,
        preset=preset,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        max_patches=max_patches,
        crop=crop,
        learning_rate=learning_rate,
        queue_size=queue_size,
        key_momentum=key_momentum,
        precision=precision,
        seed=seed,
    )
    if not checkpoint_every >= 0:
        raise SettingsError(f"--checkpoint-every is in seconds, and cannot be {checkpoint_every}.")
    names, init = choose_scales(scales), init or recipe.default_init
    check_output(out := Path(out).expanduser(), names)
    if cache:
        check_folder(Path(cache).expanduser(), "--cache")
    inputs = gather(slides, manifest=manifest, mpp=mpp)
    starts = {} if init == RANDOM else load_resnets(init, names)
    earlier = [start.pretraining for start in starts.values() if start.pretraining]
    choice = stain_for(stain, stain_target, earlier)
    sources, errors = open_sources(inputs)
    tables = [exclude] if isinstance(exclude, str | os.PathLike) else list(exclude)
    result = PretrainResult(excluded=sorted(excluded_by(tables, sources)), errors=errors)
    sources = [source for source in sources if source.id not in result.excluded]

    with join_processes(device) as processes, repeatable(processes.device):
        result.leader = processes.leads
        say = log if log and processes.leads else _ignore
        for error in errors.values():
            say(f"Failed: {error}")
        if tables:
            say(f"Excluded {len(result.excluded):,} of {len(inputs.sources):,} slides.")
        if not sources:
            raise FeatstoreError(
                "No slide is left to train on: each one was excluded or failed. "
                + next(iter(errors.values()), "Give slides of other patients.")
            )
        if (batch := whole_batch(recipe.batch_size, processes.size)) != recipe.batch_size:
            say(f"The batch is {batch}, the next size that splits into groups of pairs.")
        recipe = recipe.model_copy(update={"batch_size": batch})
        job = recipe.model_dump() | {
            "slides": digest(sorted({source.identity for source in sources})),
            "stain": stain_numbers(choice),
        }
        output = Output(out, job, {s: e.digest for s, e in starts.items()})
        listen = progress if progress and processes.leads else _ignore
        trainer = Trainer(recipe, processes, output, checkpoint_every, say, listen)
        root = Path(cache).expanduser() if cache else output.cache
        with output.locked() if processes.leads else nullcontext():
            Run(trainer, sources, starts, choice, root, result, assume_he).all_scales(names)
            processes.require_same("finished")  # the cache must outlast every process
    result.seconds = time.monotonic() - started
    return result


def _ignore(_: object) -> None:
    """The callback when none is given, and in every process but the first."""
