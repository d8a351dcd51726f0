"""`train`: from stores and a label table to a cross-validated model and its report."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from featstore.identity.copies import sketch_of
from featstore.identity.keys import KeyFiles
from featstore.identity.roster import Member, Roster, one_way
from featstore.storage.files import MANIFEST
from featstore.store.compatibility import choose_sets
from featstore.store.documents import checksum, digest
from featstore.store.models import REFERENCE, ROSTER
from featstore.store.set_names import SetChoice
from featstore.tables.label_tables import TableFiles
from featstore.units import ScaleChoice
from featstore.validated import checked
from featstore_heads import model, novelty, tables
from featstore_heads.data.folds import Fold
from featstore_heads.data.rows import GB, WORKING_BYTES, memory_budget
from featstore_heads.data.sources import Stores, open_stores
from featstore_heads.data.study import Study, assemble, label_source
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Tested
from featstore_heads.outcomes import Outcome
from featstore_heads.report import training_report
from featstore_heads.report.cautions import training_cautions
from featstore_heads.settings import Log, PathLike, Settings, silent
from featstore_heads.tasks import Classification, Task
from featstore_heads.trainers.interface import Head, Predictor
from featstore_heads.training.crossval import CrossValidation, can_detect
from featstore_heads.training.draft import Draft
from featstore_heads.training.fold_table import FOLDS, fold_rows, read_folds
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

    def to_json(self) -> dict[str, Any]:
        return self.results.to_json() | {"model": str(self.model), "report": str(self.report)}


def train(
    stores: Stores,
    *,
    labels: TableFiles,
    target: str,
    out: PathLike,
    sheet: str | None = None,
    slide_table: TableFiles | None = None,
    slide_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    positive: str | None = None,
    ignore_label: str | Iterable[str] = (),
    split_by: str = "patient",
    key: KeyFiles | None = None,
    independent: bool = False,
    region: str | None = None,
    min_region_fraction: float = 0.0,
    head: Any = None,
    preset: str | None = None,
    epochs: int | None = None,
    sets: SetChoice | None = None,
    scales: ScaleChoice | None = None,
    folds: int = 5,
    repeats: int = 1,
    folds_from: PathLike | None = None,
    seed: int = 0,
    memory: float | str | None = None,
    log: Log = silent,
) -> TrainResult:
    """Cross-validate a head per feature set and their ensemble, and write the model to `out`.

    The keywords are the options of `featstore train`. `head` also takes a scikit-learn classifier
    or a `Head`, and `log`, such as `print`, gets the messages that the command prints.
    """
    settings = checked(
        Settings,
        target=target,
        preset=preset,
        split_by=split_by,
        min_region_fraction=min_region_fraction,
        folds=folds,
        repeats=repeats,
        epochs=epochs,
        seed=seed,
        independent=independent,
    )
    columns = (slide_column, patient_column, site_column)
    source = label_source(labels, target, slide_table, columns, positive, ignore_label, sheet)
    budget, draft, opened = memory_budget(memory), Draft(Path(out), target), open_stores(stores)
    kind: Task = Classification(target)
    study = assemble(
        opened,
        choose_sets(opened[0], sets, scales),
        source,
        region,
        min_region_fraction,
        key=key,
        independent=independent,
        sets_named=sets is not None,
        match=kind.match,
    )
    kind = replace(kind, classes=study.cohort.classes)
    log(study.cohort.summary())
    if folds_from is None:
        plan = kind.make_folds(study.subjects, settings)
    else:
        path = Path(folds_from).expanduser()
        plan = read_folds(path, study.subjects, kind, settings.split_by)
    made = {"folds": max(fold.number for fold in plan), "repeats": plan[-1].repeat}
    settings = checked(Settings, **settings.model_dump() | made)
    trainer = kind.head(head, preset, epochs)
    log(_describe(study, settings, trainer))
    if memory is not None and budget < WORKING_BYTES:
        log(f"No rows are kept in memory, but a run may still need {WORKING_BYTES / GB:g} GB.")

    # A head given as an object may have changed since an earlier run, and nothing would show it.
    named = head is None or isinstance(head, str)
    with draft.open(_job(study, plan, settings, trainer.name) if named else None):
        detect = can_detect(study, plan)
        fits = CrossValidation(study, kind, plan, trainer, detect, seed, draft).run(budget, log)
        return _finish(HeldOut(study, kind, plan, fits, detect), settings, trainer, draft)


def _describe(study: Study, settings: Settings, head: Head) -> str:
    rows = sum(len(subject.rows) for subject in study.subjects)
    repeats = f", {settings.repeats} times" if settings.repeats > 1 else ""
    return (
        f"Training the {head.name} head on {', '.join(study.sets)}, with {rows:,} locations "
        f"(region: {study.region}), in {settings.folds} folds by {settings.split_by}{repeats}."
    )


def _job(study: Study, folds: Sequence[Fold], settings: Settings, head: str) -> str:
    """A digest of everything that a fit depends on."""
    subjects = [
        [s.id, s.label, *s.value, s.person]
        + [xxhash.xxh3_64_hexdigest(rows.data) for rows in s.rows.grids.values()]
        + [s.slide.record.arrays[name].checksum for name in study.sets]
        for s in study.subjects
    ]
    plan = [[fold.test.tolist(), fold.validation.tolist()] for fold in folds]
    asked = [version("featstore-wsi"), head, settings.model_dump(), study.region, study.sets]
    return digest([asked, subjects, plan])


def _finish(held_out: HeldOut, settings: Settings, head: Head, draft: Draft) -> TrainResult:
    study, task, folds, fits = held_out.study, held_out.task, held_out.folds, held_out.fits
    verdicts = {rule: held_out.predictions(rule) for rule in held_out.rules}
    main = verdicts[study.region]
    results = task.evaluate(main.tested, study.cohort, study.region, main.decision, settings.seed)
    results = results.model_copy(update={"detection": held_out.detection(verdicts, settings.seed)})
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
    written = {"predictions.csv": predictions, FOLDS: fold_rows(study.subjects, folds)}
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
