"""`train`: from stores and a label table to a cross-validated model and its report."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from featstore.errors import SettingsError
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
from featstore_heads.evaluation.screen import ScreenResult
from featstore_heads.evaluation.summary import Tested
from featstore_heads.labels.covariates import Covariate, read_covariates
from featstore_heads.labels.patterns import expand_targets
from featstore_heads.outcomes import Outcome
from featstore_heads.report import training_report
from featstore_heads.report.cautions import training_cautions
from featstore_heads.settings import Log, PathLike, Settings, as_texts, silent
from featstore_heads.tasks import Task, choose_task
from featstore_heads.trainers.interface import Head, Predictor
from featstore_heads.trainers.slide_ridge import choose_ridge
from featstore_heads.training import clinical
from featstore_heads.training.crossval import CrossValidation, can_detect
from featstore_heads.training.draft import Draft
from featstore_heads.training.fold_table import FOLDS, fold_rows, plan_folds
from featstore_heads.training.held_out import HeldOut, Predictions
from featstore_heads.training.screen import Screen, any_target, check_screen_folder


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


def train(
    stores: Stores,
    *,
    labels: TableFiles,
    out: PathLike,
    target: str | Iterable[str] = (),
    task: str | None = None,
    time: str | None = None,
    event: str | None = None,
    covariate: str | Iterable[str] = (),
    sheet: str | None = None,
    slide_table: TableFiles | None = None,
    slide_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    positive: str | Iterable[str] | None = None,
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
) -> TrainResult | ScreenResult:
    """Cross-validate a head per feature set and their ensemble, and write the model to `out`.

    Parameters
    ----------
    stores
        One or several stores of one feature space: paths, URLs or open stores.
    labels
        One or several CSV, TSV or XLSX files with the target, by slide or by patient.
    out
        The folder for the model and its report, or for the tables of a screen.
    target
        The column to predict. Several, or a pattern such as `"*_mutation"`, make a screen.
    task
        `classification` (the default) or `regression`. `time` and `event` imply `survival`.
    time, event
        In place of `target`: the columns of follow-up times, and of whether the event happened.
    covariate
        Clinical columns. The image, these columns, and both together are then compared.
    sheet
        The sheet of a workbook in `labels`, if several have the columns.
    slide_table
        One or several tables that give each slide's patient.
    slide_column, patient_column, site_column
        The headings of those columns, where they are not the usual ones.
    positive
        The labels that make the positive class, against the rest. For survival, the values of
        `event` that mean an event. Pairs such as 0/1 and no/yes need none.
    ignore_label
        Labels whose slides are left out.
    split_by
        `patient`, `slide` or `site`: what is never on both sides of a split.
    key
        Keys to pseudonyms, unless they lie beside a store.
    independent
        Take one patient id under two origins for two people.
    region
        An outlined class, `any` outline, or all `tissue`. A store with outlines needs one.
    min_region_fraction
        The least share of the finest patch that must be in the region, from 0 to 1.
    head
        A built-in head's name, a scikit-learn classifier, or a `Head`. By default, the task's own.
    preset
        `paper`, for the MLP's published recipe.
    epochs
        The most epochs for `mlp` and `attention`.
    sets
        The feature sets to use, such as `"10x,dino-20x"`. By default all.
    scales
        Only the sets at these magnifications, such as `"5,10"`.
    folds
        How many folds, at least three. Each is tested once.
    repeats
        How many times to cross-validate, each time with new folds.
    folds_from
        A model or a table whose folds to use, in place of `folds` and `repeats`.
    seed
        Decides the folds, the training and the resamples.
    memory
        The budget, in gigabytes or as text such as `"4GB"`. By default half of the machine's.
    log
        Gets the messages that the command prints, as `print` would.

    Returns
    -------
    TrainResult
        Or, for a screen, a `ScreenResult`.
    """
    targets, covariates = as_texts(target), as_texts(covariate)
    kind = choose_task(task, targets, time, event)
    settings = checked(
        Settings,
        target=kind.target,
        event=event,
        covariates=covariates,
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
    source = label_source(
        labels, kind.target, slide_table, columns, positive, ignore_label, sheet, event, covariates
    )
    budget, screened = memory_budget(memory), expand_targets(targets, source)
    if is_screen := len(screened) > 1 or any(screened.values()):
        if covariates:
            raise SettingsError("--covariate takes one target. Screen first, then train each.")
        head = choose_ridge(head, preset, epochs, "a screen")
        source = source.model_copy(update={"target": None, "others": tuple(screened)})
        check_screen_folder(Path(out).expanduser())
    else:
        draft = Draft(Path(out), kind.target, event)
    opened = open_stores(stores)
    study = assemble(
        opened,
        choose_sets(opened[0], sets, scales),
        source,
        region,
        min_region_fraction,
        key=key,
        independent=independent,
        sets_named=sets is not None,
        read=any_target if is_screen else kind.read,
    )
    log(study.cohort.summary())
    if is_screen:
        screen = Screen(study, kind, settings, head, folds_from)
        return screen.run(screened, Path(out).expanduser(), log)

    kind = kind.of(study.cohort)
    plan = plan_folds(kind, study.subjects, settings, folds_from)
    made = {"folds": max(fold.number for fold in plan), "repeats": plan[-1].repeat}
    settings = checked(Settings, **settings.model_dump() | made)
    beside = read_covariates(study.table, covariates, [subject.id for subject in study.subjects])
    if beside:
        log(f"Covariates: {', '.join(column.summary() for column in beside)}")
    trainer = kind.head(head, preset, epochs)
    log(_describe(study, settings, trainer))
    if memory is not None and budget < WORKING_BYTES:
        log(f"No rows are kept in memory, but a run may still need {WORKING_BYTES / GB:g} GB.")

    # A head given as an object may have changed since an earlier run, and nothing would show it.
    named = head is None or isinstance(head, str)
    with draft.open(_job(study, plan, settings, trainer.name) if named else None):
        detect = can_detect(study, plan)
        fits = CrossValidation(study, kind, plan, trainer, detect, seed, draft).run(budget, log)
        held_out = HeldOut(study, kind, plan, fits, detect)
        return _finish(held_out, settings, trainer, draft, beside)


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


def _finish(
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
