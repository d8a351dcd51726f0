"""The Finetune baseline on a model's folds. Each fit's test predictions are kept for a rerun."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import safetensors.numpy

from featstore.pretrain.finetune import Finetuner, Labelled
from featstore.pretrain.sources import Source
from featstore.storage.checkpoints import Checkpoints
from featstore.store.documents import checksum, digest
from featstore_cli.workflows.compare.plan import TITLES
from featstore_heads.comparison.table import HeldOutCase, MethodPredictions
from featstore_heads.data.folds import Fold
from featstore_heads.data.study import Study, Subject
from featstore_heads.metrics import auc
from featstore_heads.model import pack_tensors
from featstore_heads.outcomes import Outcome
from featstore_heads.trainers.interface import Prediction


def finetuned(
    finetuners: Mapping[str, Finetuner],
    study: Study,
    folds: Sequence[Fold],
    like: MethodPredictions,
    sources: Mapping[str, Source],
    folder: Path,
    seed: int,
    log: Callable[[str], None],
) -> MethodPredictions:
    """`finetuners` is by scale, and `like` is another method's entry on the same `folds`."""
    slides = [Labelled(sources[s.id], s.label, _microns(s)) for s in study.subjects]
    inputs = digest(
        [[s.source.id, s.source.identity, s.label, checksum(s.centers.tobytes())] for s in slides]
    )
    checkpoints, scored = Checkpoints(folder), []
    for number, (fold, cases) in enumerate(zip(folds, like.folds, strict=True), start=1):
        found = {}
        for scale, finetuner in finetuners.items():
            roles = [fold.test.tolist(), fold.validation.tolist()]
            job = digest([inputs, roles, finetuner.identity, seed])
            step = f"{scale}-{fold.name}"
            if (saved := checkpoints.load(step, job)) is None:
                log(f"Finetune at {scale}: fold {number} of {len(folds)}.")
                train, validation = (
                    list(compress(slides, m)) for m in (fold.train, fold.validation)
                )
                network = finetuner.fit(scale, train, validation, auc, seed + number)
                tested = compress(slides, fold.test)
                saved = pack_tensors(
                    {f"slide {s.source.id}": finetuner.predict(network, scale, s) for s in tested}
                )
                checkpoints.save(step, job, saved)
            tensors = safetensors.numpy.load(saved)
            found[scale] = {name.removeprefix("slide "): p for name, p in tensors.items()}
        rows = {subject.id: subject.rows for subject in study.subjects}
        scored.append(
            [
                HeldOutCase(
                    who,
                    Outcome.of(rows[who.id], {s: Prediction(p[who.id]) for s, p in found.items()}),
                )
                for who in (case.subject for case in cases)
            ]
        )
    return MethodPredictions(TITLES["finetune"], like.task, scored)


def _microns(subject: Subject) -> np.ndarray:
    slide, (rows,) = subject.slide, subject.rows.grids.values()
    return np.rint(slide.centers[rows] * slide.mpp).astype(int)
