"""From a finished cross-validation to the model's files, its tables and its report."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from featstore.identity.copies import sketch_of
from featstore.identity.roster import Member, Roster, one_way
from featstore.storage.files import MANIFEST
from featstore.store.documents import checksum
from featstore.store.models import REFERENCE, ROSTER
from featstore_heads import model, novelty, tables
from featstore_heads.data.folds import Fold
from featstore_heads.data.study import Study
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Tested
from featstore_heads.labels.covariates import Covariate
from featstore_heads.outcomes import Outcome
from featstore_heads.report import training_report
from featstore_heads.report.cautions import training_cautions
from featstore_heads.settings import Settings
from featstore_heads.tasks import Task
from featstore_heads.trainers.interface import Head, Predictor
from featstore_heads.training import clinical
from featstore_heads.training.draft import Draft
from featstore_heads.training.fold_table import FOLDS, fold_rows
from featstore_heads.training.held_out import HeldOut, Predictions


@dataclass(frozen=True)
class TrainResult:
    """`model` is the folder, `predictions` the rows of its `predictions.csv`.

    Given to `score` in place of the folder, it also brings any heads that could not be saved.
    """

    model: Path
    results: Results
    predictions: list[tables.Row] = field(repr=False)
    head: Head = field(repr=False)
    unsaved: Mapping[tuple[str, str], Predictor] = field(repr=False)

    @property
    def report(self) -> Path:
        return self.model / "report.html"

    @property
    def slides(self) -> int:
        return self.results.slides

    @property
    def auc(self) -> dict[str, dict[str, float]]:
        """Means over the test folds: `auc["ensemble"]["slide"]`, `auc["10x"]["patch"]`."""
        return self.results.auc

    @property
    def c_index(self) -> dict[str, dict[str, float]]:
        """For survival, in the shape of `auc`: `c_index["ensemble"]["patient"]`."""
        return self.results.values("c_index")

    @property
    def pearson(self) -> dict[str, dict[str, float]]:
        """For regression, in the shape of `auc`."""
        return self.results.values("pearson")

    def to_json(self) -> dict[str, Any]:
        return self.results.to_json() | {"model": str(self.model), "report": str(self.report)}


def finish(
    held_out: HeldOut, settings: Settings, head: Head, draft: Draft, covariates: Sequence[Covariate]
) -> TrainResult:
    study, task, folds, fits = held_out.study, held_out.task, held_out.folds, held_out.fits
    verdicts = {rule: held_out.predictions(rule) for rule in held_out.rules}
    main = verdicts[study.region]
    results = task.evaluate(main.tested, study.cohort, study.region, main.decision, settings.seed)
    results = results.model_copy(update={"detection": held_out.detection(verdicts, settings.seed)})
    written = {}
    if covariates:
        joint = clinical.with_covariates(held_out, main.tested, covariates)
        written["covariate-predictions.csv"] = clinical.clinical_rows(task, folds, joint)
        compared = clinical.summarise(task, joint, covariates, settings.seed)
        results = results.model_copy(update={"clinical": compared})
    unsaved = {key: fitted.unsaved for key, fitted in fits.items() if fitted.unsaved}
    cautions = training_cautions(study, task, settings, results, saved=not unsaved)
    results = results.model_copy(update={"cautions": cautions})

    first = study.stores[0]
    probe = {f"probe/{s}": values for s, values in first.probe.items() if s in study.sets}
    files = {
        REFERENCE: model.pack_tensors(probe | novelty.typical_range(held_out.slide_means())),
        ROSTER: model.seal(_roster(study, folds, verdicts)),
    }
    weights = {name: found for fitted in fits.values() for name, found in fitted.files.items()}
    trained = {name for store in study.stores for name in store.header.pretraining}
    manifest = model.Manifest(
        written_by=f"featstore {version('featstore-wsi')}",
        head=head.name,
        settings=settings,
        task=task.name,
        classes=list(task.classes),
        members=dict(task.members),
        positive=task.positive,
        sets=study.sets,
        space=first.space.at(study.sets),
        self_trained=[name for name in study.sets if name in trained],
        region=study.region,
        folds=[fold.name for fold in folds],
        detector=held_out.detect,
        decisions={rule: found.decision for rule, found in verdicts.items()},
        files=dict(sorted(weights.items())) | {n: checksum(d) for n, d in files.items()},
    )

    predictions = _prediction_rows(task, folds, main.tested)
    written |= {"predictions.csv": predictions, FOLDS: fold_rows(study.subjects, folds)}
    if settings.repeats > 1:
        written["repeats.csv"] = [
            row | {"repeat": fold.repeat}
            for fold, cases in zip(folds, main.tested, strict=True)
            for row in _prediction_rows(task, [fold], [cases])
        ]
    curves = {key: fitted.curve for key, fitted in fits.items()}
    page = training_report(manifest, results, study, folds, main.tested, curves, head)
    draft.commit(
        files
        | {name: tables.table_bytes(rows) for name, rows in written.items()}
        | {"metrics.json": json.dumps(results.to_json(), indent=1).encode()}
        | {"report.html": page.encode(), MANIFEST: model.seal(manifest)}
    )
    return TrainResult(Path(draft.name).expanduser(), results, predictions, head, unsaved)


def _roster(study: Study, folds: Sequence[Fold], verdicts: Mapping[str, Predictions]) -> Roster:
    places = {subject.id: at for at, subject in enumerate(study.subjects)}
    slides = [
        Member(
            id=name,
            fingerprint=slide.record.fingerprint,
            patient=study.patients.get(name),
            origin=study.origins.get(name),
            content=slide.record.content(study.sets),
            marks=[one_way(mark) for mark in study.keys.fingerprints(name)],
            sketch=sketch_of(slide, study.sets[-1]),
            cluster=(identity := study.identities[name]).cluster,
            universal_ids=sorted(identity.patient.universal),
            local_ids=sorted(identity.patient.local),
            named=identity.patient.named,
            folds=[fold.name for fold in folds if name in places and fold.test[places[name]]],
        )
        for name, slide in study.slides.items()
    ]
    decisions = {
        rule: {fold: decision.model_dump() for fold, decision in found.by_fold.items()}
        for rule, found in verdicts.items()
    }
    return Roster(slides=slides, decisions=decisions)


def _prediction_rows(task: Task, folds: Sequence[Fold], tested: Tested) -> list[tables.Row]:
    """One per slide. With repeats: the mean score, and the first repeat's fold."""
    seen = defaultdict(list)
    for fold, cases in zip(folds, tested, strict=True):
        for case in cases:
            seen[case.subject.id].append((fold, case))
    rows = []
    for _, own in sorted(seen.items()):
        (fold, case), outcome = own[0], Outcome.average(case.outcome for _, case in own)
        subject = case.subject
        rows.append(
            {"slide": subject.id, "patient": subject.patient, "fold": fold.number}
            | task.target_cells(subject)
            | task.score_cells(outcome.pooled, case.decision)
            | {"locations": len(outcome.rows), "site": subject.site}
        )
    return rows
