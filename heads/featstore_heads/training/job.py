"""`train`: from stores and a label table to a cross-validated model and its report."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from featstore.errors import SettingsError
from featstore.identity.keys import KeyFiles
from featstore.store.compatibility import choose_sets
from featstore.store.documents import digest
from featstore.store.set_names import SetChoice
from featstore.tables.label_tables import TableFiles
from featstore.units import ScaleChoice
from featstore.validated import checked
from featstore_heads.data.folds import Fold
from featstore_heads.data.rows import GB, WORKING_BYTES, memory_budget
from featstore_heads.data.sources import Stores, open_stores
from featstore_heads.data.study import Study, assemble, label_source
from featstore_heads.evaluation.screen import ScreenResult
from featstore_heads.labels.covariates import read_covariates
from featstore_heads.labels.patterns import expand_targets
from featstore_heads.settings import Log, PathLike, Settings, as_texts, silent
from featstore_heads.tasks import choose_task
from featstore_heads.trainers.interface import Head
from featstore_heads.trainers.slide_ridge import choose_ridge
from featstore_heads.training.crossval import CrossValidation, can_detect
from featstore_heads.training.draft import Draft
from featstore_heads.training.finishing import TrainResult, finish
from featstore_heads.training.fold_table import plan_folds
from featstore_heads.training.held_out import HeldOut
from featstore_heads.training.screen import Screen, any_target, check_screen_folder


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
        return finish(held_out, settings, trainer, draft, beside)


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
