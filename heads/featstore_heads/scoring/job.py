"""`score`: a trained model on the slides of any store of its feature space."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from featstore.errors import DamagedStoreError, FeatstoreError, SettingsError
from featstore.identity.keys import KeyFiles
from featstore.identity.origins import slide_origins
from featstore.patient_ids import tcga_barcode, told_apart
from featstore.storage.outputs import write_whole
from featstore.store.compatibility import require_same_features
from featstore.tables.label_tables import TableFiles, table_paths
from featstore.text import some
from featstore_heads import tables
from featstore_heads.data.sources import Stores, gather_slides, open_stores, recorded_patients
from featstore_heads.data.study import label_source, subjects_of
from featstore_heads.evaluation.results import Results
from featstore_heads.labels import Cohort, match_patients
from featstore_heads.labels.rows import label_rows
from featstore_heads.model import Manifest, Model
from featstore_heads.progress import Clock
from featstore_heads.scoring.ensemble import Ensemble, Scored
from featstore_heads.scoring.external import (
    not_external,
    overlap_cautions,
    too_few_strangers,
    validate,
)
from featstore_heads.scoring.files import ScoreFiles
from featstore_heads.scoring.heatmaps import Figures
from featstore_heads.scoring.overlap import Overlap, compare_with_training
from featstore_heads.scoring.region_rule import choose_rule, refusal
from featstore_heads.scoring.rows import ChosenRows, choose_rows
from featstore_heads.settings import AUTO, Log, PathLike, silent
from featstore_heads.tasks import Task
from featstore_heads.trainers.interface import Head
from featstore_heads.training.finishing import TrainResult


@dataclass(frozen=True)
class ScoreResult:
    """`rows` are those of the table at `out`. `refused` and `empty` slides have none.

    `validation` and `report` are set when labels were given for slides that training never saw.
    When labels were given and they are not, `withheld` says why.
    """

    out: Path
    task: Task
    positive: str | None
    region: str
    rows: list[tables.Row] = field(repr=False)
    refused: dict[str, str]
    empty: dict[str, str]
    validation: Results | None = None
    report: Path | None = None
    cautions: list[str] = field(default_factory=list)
    withheld: str | None = None

    @property
    def slides(self) -> int:
        return len(self.rows)

    @property
    def auc(self) -> dict[str, dict[str, float]] | None:
        return self._validated("auc")

    @property
    def c_index(self) -> dict[str, dict[str, float]] | None:
        return self._validated("c_index")

    @property
    def pearson(self) -> dict[str, dict[str, float]] | None:
        return self._validated("pearson")

    def _validated(self, measure: str) -> dict[str, dict[str, float]] | None:
        return self.validation.values(measure) or None if self.validation else None

    def to_json(self) -> dict[str, Any]:
        measure = self.task.measure.name
        return {
            "task": self.task.name,
            "slides": self.slides,
            "positive": self.positive,
            "region": self.region,
            "out": str(self.out),
            "in_training": [
                row["slide"] for row in self.rows if row["in_training"] in ("slide", "patient")
            ],
            "cautions": self.cautions,
            "unlike_training": [row["slide"] for row in self.rows if row["unlike_training"]],
            "refused": self.refused,
            "empty": self.empty,
            "validation": self.validation.to_json() if self.validation else None,
            "report": str(self.report) if self.report else None,
        } | ({"withheld": self.withheld} if self.withheld else {measure: self._validated(measure)})


def score(
    model: PathLike | TrainResult,
    stores: Stores,
    *,
    out: PathLike,
    region: str | None = None,
    min_region_fraction: float | None = None,
    labels: TableFiles | None = None,
    target: str | None = None,
    time: str | None = None,
    event: str | None = None,
    sheet: str | None = None,
    slide_table: TableFiles | None = None,
    slide_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    positive: str | Iterable[str] | None = None,
    ignore_label: str | Iterable[str] = (),
    key: KeyFiles | None = None,
    independent: bool = False,
    heatmaps: PathLike | None = None,
    figures: Figures | None = None,
    locations: PathLike | None = None,
    head: Head | None = None,
    log: Log = silent,
) -> ScoreResult:
    """Score every slide with the mean of the model's folds, and write a row for each to `out`.

    Parameters
    ----------
    model
        A model's folder or pack, or the result of `train`.
    stores
        One or several stores of the model's feature space: paths, URLs or open stores.
    out
        The CSV file to write. A validation's report goes beside it.
    region
        An outlined class, `any` outline, all `tissue`, or `auto` for the model's detector.
        By default the region that the model was trained on.
    min_region_fraction
        The least share of the finest patch that must be in the region. By default the model's.
    labels
        One or several tables. Labelled slides of new patients give an external validation.
    target
        The column of `labels` that has the target. By default the model's.
    time, event
        The same for a survival model.
    sheet
        The sheet of a workbook in `labels`, if several have the columns.
    slide_table
        One or several tables that give each slide's patient.
    slide_column, patient_column, site_column
        The headings of those columns, where they are not the usual ones.
    positive
        The labels that mean the model's positive class, or an event, if they are other words.
    ignore_label
        Labels whose slides are left out of the validation.
    key
        Keys to pseudonyms, unless they lie beside the model or a store.
    independent
        Take patients who cannot be checked against training for other people.
    heatmaps
        A folder for a PNG and a QuPath GeoJSON file per slide.
    figures
        Draws large heatmaps and galleries there, as `SlideFigures(folder)` of
        `featstore_cli.workflows.figures.heatmaps` does from the slide files.
    locations
        A CSV file for every location's scores.
    head
        Loads a model that was trained with a head of your own.
    log
        Gets the messages that the command prints, as `print` would.

    Returns
    -------
    ScoreResult
        A slide that cannot be scored is listed in its `refused`. If none can, that is an error.
    """
    trained = model if isinstance(model, TrainResult) else None
    saved = Model(model.model if isinstance(model, TrainResult) else model)
    manifest, task, opened = saved.manifest, saved.manifest.task, open_stores(stores)
    for store in opened:
        require_same_features(saved, store, manifest.sets)
    damaged_records: dict[str, str] = {}
    slides, empty = gather_slides(opened, damaged_records)
    files = replace(ScoreFiles.at(out, locations, heatmaps), figures=figures)
    labels, slide_table = table_paths(labels), table_paths(slide_table)
    places = [saved.location, *(store.location for store in opened)]
    files.check(slides, [*labels, *slide_table, *places], report=bool(labels))
    if heatmaps and (unplaced := [name for name, s in slides.items() if not s.has_positions]):
        _warn(f"No heatmaps of slides imported without coordinates: {some(unplaced)}.", log)
    rule = choose_rule(saved, slides, region)

    patients, (origins, sites) = recorded_patients(slides.values()), slide_origins(opened)
    # A table may also name the patients of training slides that are not in these stores.
    cohort, absent = None, {}
    target, event = _target_columns(manifest, target, time, event)
    if table := labels or slide_table:
        source = label_source(
            table,
            target if labels else None,
            slide_table if labels else None,
            (slide_column, patient_column, site_column),
            positive,
            ignore_label,
            sheet,
            event if labels else None,
        )
        if labels:
            # What a code meant in training says nothing of another event column.
            reader = task if event == manifest.settings.event else replace(task, members={})
            cohort = reader.read(label_rows(slides, source, patients, origins))
        absent = match_patients({m.id for m in saved.roster.slides} - slides.keys(), source)
        patients = match_patients(slides, source, patients=patients, origins=origins)
    patients = {s: code.patient for s in slides if (code := tcga_barcode(s))} | patients
    patients = told_apart(patients, origins)

    chosen = choose_rows(slides.values(), manifest, rule, min_region_fraction)
    wanted, unusable = chosen.rows, damaged_records | _unusable(chosen)
    if chosen.without_region:
        message = refusal(chosen.without_region, manifest, rule)
        if not wanted:
            raise FeatstoreError(message)
        _warn(message, log)
    if not wanted:
        kind = DamagedStoreError if chosen.damaged else FeatstoreError
        raise kind("\n".join(unusable.values()))
    for why in unusable.values():
        _warn(why, log)
    refused = chosen.without_region | unusable

    ensemble = Ensemble(
        saved, trained.head if trained else head, trained.unsaved if trained else {}
    )
    identities, overlaps = compare_with_training(
        saved, opened, slides, patients, origins, absent, key=key, independent=independent
    )
    rows: list[tables.Row] = []
    clock, kept = Clock(len(wanted), "slides", log), {}
    with files.open(slides, task, rows) as write:
        for name, positions in wanted.items():
            slide, overlap = slides[name], overlaps[name]
            try:
                scored = ensemble.score(slide, rule, positions, overlap.seen, overlap.folds)
                write(slide, scored)
            except DamagedStoreError as error:
                if len(wanted.keys() - refused.keys()) == 1:
                    raise
                refused[name] = str(error)
                _warn(str(error), log)
                continue
            rows.append(_row(name, scored, task, rule, patients.get(name), cohort, overlap))
            if cohort and name in cohort.slides:
                kept[name] = scored
            clock.advance()

    validation, withheld = None, None
    # Without labels, the table's `unknown` says enough of slides that merely lack a patient.
    doubted = {
        n: o for n, o in overlaps.items() if n in kept or not (cohort or saved.roster.slides)
    }
    cautions = overlap_cautions(doubted)
    if cohort:
        left_out = not_external({name: overlaps[name] for name in kept})
        cohort = cohort.without(dict.fromkeys(refused, "could not be scored") | left_out)
        log(cohort.summary())
        used = {name: scored.outcome.rows for name, scored in kept.items()}
        subjects = subjects_of(cohort, slides, used, origins, sites, identities)
        if not task.can_measure(subjects):
            found_in = [overlaps[name] for name in kept]
            withheld = " ".join(cautions) or too_few_strangers(found_in, task.needs)
            log(f"No external validation. {withheld}")
        else:
            validation, page = validate(
                manifest, rule, cohort, subjects, kept, cautions, independent=independent
            )
            write_whole(files.report, page.encode())
    else:
        for caution in cautions:
            log(f"Caution: {caution}")
    return ScoreResult(
        files.scores,
        task,
        manifest.positive,
        rule,
        rows,
        refused,
        empty,
        validation,
        files.report if validation else None,
        cautions,
        withheld,
    )


def _unusable(chosen: ChosenRows) -> dict[str, str]:
    """What to say of each slide whose features are missing or damaged, in the order of ids."""
    incomplete = {
        name: f"Slide {name} has {why}. Add them with `featstore extract --add`."
        for name, why in chosen.incomplete.items()
    }
    return dict(sorted((incomplete | chosen.damaged).items()))


def _target_columns(
    manifest: Manifest, target: str | None, time: str | None, event: str | None
) -> tuple[str, str | None]:
    trained = manifest.settings
    if trained.event and target:
        raise SettingsError("This is a survival model. Name its columns with --time and --event.")
    if not trained.event and (time or event):
        raise SettingsError(f"This is a {manifest.task.name} model. Name its column with --target.")
    return target or time or trained.target, event or trained.event


def _warn(message: str, log: Log) -> None:
    if log is silent:
        warnings.warn(message, stacklevel=3)
    log(message)


def _row(
    name: str,
    scored: Scored,
    task: Task,
    rule: str,
    patient: str | None,
    cohort: Cohort | None,
    overlap: Overlap,
) -> tables.Row:
    row = {"slide": name} | task.score_cells(scored.outcome.pooled, scored.decision)
    row |= {"locations": len(scored.outcome.rows), "region": rule}
    if rule == AUTO:
        row["region_found"] = scored.region_found
    row |= {"unlike_training": scored.distance > 1, "distance": round(scored.distance, 3)}
    row |= {
        "in_training": scored.seen or ("unknown" if overlap.unchecked else "no"),
        "patient": patient,
    }
    if cohort:
        row |= task.target_cells(cohort.slides.get(name))
    return row
