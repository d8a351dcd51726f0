"""What the image adds to clinical covariates: three models on the same folds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featstore_heads.data.folds import Fold
from featstore_heads.data.patients import for_slides, group_by_patient, patient_means
from featstore_heads.data.study import Subject, targets_of
from featstore_heads.evaluation.results import Clinical
from featstore_heads.evaluation.summary import Case, Tested, bootstrap_of, estimates, fold_items
from featstore_heads.labels.covariates import Covariate
from featstore_heads.outcomes import Outcome
from featstore_heads.tables import Row
from featstore_heads.tasks import Task
from featstore_heads.trainers.penalised import LinearModel, fit_penalised
from featstore_heads.training.held_out import HeldOut

MODELS = ("image", "clinical", "both")
_PAIRS = (("both", "clinical"), ("both", "image"), ("image", "clinical"))


def with_covariates(held_out: HeldOut, tested: Tested, covariates: Sequence[Covariate]) -> Tested:
    """The same cases, each with an outcome for every one of the `MODELS`."""
    values = np.hstack([covariate.values for covariate in covariates])
    return [
        _fold(held_out, fold, cases, values)
        for fold, cases in zip(held_out.folds, tested, strict=True)
    ]


def _fold(held_out: HeldOut, fold: Fold, cases: Sequence[Case], values: np.ndarray) -> list[Case]:
    """The joint model weighs two scores, both from fits that saw neither the slide nor the test."""
    task, subjects, known = held_out.task, held_out.study.subjects, np.flatnonzero(~fold.test)
    present = ~np.isnan(values)
    means = np.nansum(values[known], axis=0) / np.maximum(present[known].sum(axis=0), 1)
    values = np.where(present, values, means)
    clinical, inner = _fit(task, [subjects[at] for at in known], values[known])
    unseen, outputs = held_out.unseen(fold)
    parts = inner[np.searchsorted(known, unseen)], task.to_linear(outputs)
    # A held-out score that runs against the target is an artefact of leaving patients out.
    ideal = task.measure.ideal_scores(targets_of(subjects[at] for at in unseen))
    scores = np.hstack([own * (((own - own.mean(axis=0)) * ideal).sum() > 0) for own in parts])
    joint = _fit(task, [subjects[at] for at in unseen], scores)[0]

    image, alone = np.stack([case.prediction for case in cases]), clinical(values[fold.test])
    both = joint(np.hstack([alone, task.to_linear(image)]))
    found = zip(image, task.from_linear(alone), task.from_linear(both), strict=True)
    return [
        replace(case, outcome=Outcome(case.outcome.rows, {}, dict(zip(MODELS, own, strict=True))))
        for case, own in zip(cases, found, strict=True)
    ]


def _fit(
    task: Task, subjects: Sequence[Subject], features: np.ndarray
) -> tuple[LinearModel, np.ndarray]:
    """A model of the patients, and each slide's (K,) scores from an inner fit that left it out."""
    patients = group_by_patient((s.person, s.label, s.value) for s in subjects)
    targets = targets_of(subjects[own[0]] for own in patients)
    model = fit_penalised(patient_means(features, patients), task.loss(targets))
    return model, for_slides(model.held_out, patients)


def summarise(task: Task, tested: Tested, covariates: Sequence[Covariate], seed: int) -> Clinical:
    bootstrap = bootstrap_of(tested, seed)
    table = {
        model: {
            level: task.measure.statistic(fold_items(tested, model, level, bootstrap), bootstrap)
            for level in ("slide", "patient")
        }
        for model in MODELS
    }
    return Clinical(
        covariates=[covariate.summary() for covariate in covariates],
        models=estimates(table),
        differences={
            f"{a} - {b}": {level: own.minus(table[b][level]) for level, own in table[a].items()}
            for a, b in _PAIRS
        },
    )


def clinical_rows(task: Task, folds: Sequence[Fold], tested: Tested) -> list[Row]:
    """One per slide and repeat. With more than two classes, a model has a column for each."""
    rows = []
    for fold, cases in zip(folds, tested, strict=True):
        for case in cases:
            row: Row = {"slide": case.subject.id, "patient": case.subject.patient}
            row |= {"repeat": fold.repeat, "fold": fold.number} | task.target_cells(case.subject)
            for model, outputs in case.outcome.pooled.items():
                if task.outputs > 2:
                    row |= zip(
                        (f"{model}_{c}" for c in task.classes), outputs.tolist(), strict=True
                    )
                else:
                    row[model] = float(outputs[-1])
            rows.append(row)
    return rows
