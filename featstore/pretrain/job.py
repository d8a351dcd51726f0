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
from featstore.pretrain.loop import Progress, Trainer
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
    mpp: float | None = None,
    manifest: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache: PathLike | None = None,
    checkpoint_every: float = 300,
    log: Callable[[str], None] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> PretrainResult:
    """Train one ResNet-50 per scale on the tissue of `slides`, and write them to the folder `out`.

    The keywords are the options of `featstore pretrain`; `log`, such as `print`, gets its messages.
    The same call again resumes. A slide that cannot be read is listed in the result and left out.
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
        say = log if log and processes.leads else _unheard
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
        listen = progress if progress and processes.leads else _unheard
        trainer = Trainer(recipe, processes, output, checkpoint_every, say, listen)
        root = Path(cache).expanduser() if cache else output.cache
        with output.locked() if processes.leads else nullcontext():
            Run(trainer, sources, starts, choice, root, result).all_scales(names)
            processes.require_same("finished")  # the cache must outlast every process
    result.seconds = time.monotonic() - started
    return result


def _unheard(_: object) -> None:
    """For a caller who does not listen, and for every process but the first."""
