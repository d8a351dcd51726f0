"""Many targets from one reading of the store, each with a ridge model of the slides' statistics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from featstore.errors import FeatstoreError, SettingsError
from featstore.storage.outputs import Batch, check_folder, table_kind, text_kind
from featstore.text import some
from featstore_heads.data.bags import summaries_of
from featstore_heads.data.folds import Fold, require_ids
from featstore_heads.data.patients import group_by_patient, patient_means
from featstore_heads.data.rows import RowReader
from featstore_heads.data.study import Study, Subject, refuse_relabelled_copies, targets_of
from featstore_heads.evaluation.confounders import confounders
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.screen import Finding, ScreenResult, p_above_chance, ranked
from featstore_heads.evaluation.summary import Case, bootstrap_of, fold_items
from featstore_heads.labels import Cohort
from featstore_heads.labels.classes import class_key, class_names, named_keys, usual_positive
from featstore_heads.labels.matching import read_classes
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import role_of
from featstore_heads.labels.targets import refuse_event
from featstore_heads.outcomes import Outcome
from featstore_heads.progress import Clock
from featstore_heads.report.cautions import screen_cautions, study_cautions
from featstore_heads.report.page import screen_report
from featstore_heads.settings import ENSEMBLE, Log, PathLike, Settings
from featstore_heads.tables import Row, table_bytes
from featstore_heads.tasks import Classification, Task
from featstore_heads.trainers.losses import SquaredError
from featstore_heads.trainers.penalised import encoder_standardiser, fit_penalised, principal_axes
from featstore_heads.trainers.slide_ridge import HEADS
from featstore_heads.training.fold_table import plan_folds

AXES = 384
"""The principal axes that are kept, so that a fit's cost grows only linearly with the patients."""

_KINDS = {
    "screen.csv": table_kind("a screen", "target", "low", "high", "p", "q", "discovery"),
    "screen-predictions.csv": table_kind("a screen", "target", "slide", "repeat", "fold", "score"),
    "screen.html": text_kind("a screen", "default-src 'none'.*<title>Screen of"),
}
_NO_DECISION = Decision(slopes=[], offsets=[], threshold=None)


def check_screen_folder(out: Path) -> None:
    check_folder(out, "--out")
    for name, kind in _KINDS.items():
        kind.check(out / name, "--out")


def any_target(rows: LabelRows) -> Cohort:
    """The slides that have a value in one of the screen's columns."""
    roles, found = [role_of(name) for name in rows.source.others], rows.joined.label_rows
    labelled = [
        slide
        for slide in rows.ids
        if any(class_key(row.cells[role]) for row in found.get(slide, ()) for role in roles)
    ]
    left_out = dict.fromkeys(set(rows.ids) - set(labelled), "has none of the targets")
    return rows.cohort(["any"], dict.fromkeys(labelled, 0), left_out)


@dataclass(frozen=True)
class Screen:
    """`study` has the slides of `any_target`. `task` is of the kind that all targets share."""

    study: Study
    task: Task
    ask: Settings
    head: str
    folds_from: PathLike | None

    def run(self, targets: Mapping[str, bool], out: Path, log: Log) -> ScreenResult:
        """`targets` says of each whether it came from a pattern."""
        require_ids(self.study.subjects, self.ask.split_by)
        rows, plans, skipped = self.study.table, {}, {}
        self._check_positive(list(targets))
        # Two spellings of one heading are one target.
        for name in {rows.heading(role_of(name)): name for name in targets}.values():
            try:
                plans[name] = self._plan(name)
            except FeatstoreError as error:
                skipped[name] = str(error)
        if not plans:
            reasons = "\n".join(f"{name}: {why}" for name, why in list(skipped.items())[:5])
            raise FeatstoreError(f"None of the targets can be tested.\n{reasons}")
        log(f"Screening {len(plans):,} target(s) on {', '.join(self.study.sets)}.")

        features, clock = self._features(), Clock(len(plans), "targets", log)
        findings, predictions = [], []
        for task, subjects, folds in plans.values():
            own = np.stack([features[subject.id] for subject in subjects])
            tested = [_test(task, subjects, own, fold) for fold in folds]
            findings.append(self._finding(task, tested, folds[-1].repeat))
            predictions += _prediction_rows(task, folds, tested)
            clock.advance()
        findings = ranked(findings)
        by_site = screen_cautions(self.task.measure, findings)
        result = ScreenResult(
            out=out,
            measure=self.task.measure.name,
            findings=findings,
            skipped=skipped,
            refused=[name for name in skipped if not targets[name]],
            cautions=study_cautions(self.study, self.ask) + by_site,
        )
        page = screen_report(
            self._without_paths(result),
            self.study,
            self.task,
            self.ask,
            self.head,
            axes=AXES,
            saved_folds=bool(self.folds_from),
        )
        contents = table_bytes(result.rows), table_bytes(predictions), page.encode()
        check_screen_folder(out)
        batch = Batch(out)
        with batch.open():
            for name, data in zip(_KINDS, contents, strict=True):
                batch.write(name, data)
        return result

    def _without_paths(self, result: ScreenResult) -> ScreenResult:
        """The page may be passed on, so it names the tables without their folders."""
        source, skipped = self.study.table.source, result.skipped
        for path in map(Path, filter(None, [*source.table, *source.slide_table, self.folds_from])):
            skipped = {name: why.replace(str(path), path.name) for name, why in skipped.items()}
        return result.model_copy(update={"skipped": skipped})

    def _check_positive(self, targets: Sequence[str]) -> None:
        """Each value need be a label of only some of the targets."""
        table = self.study.table
        rows = [row for own in table.joined.label_rows.values() for row in own]
        cells = {row.cells[role_of(name)] for row in rows for name in targets}
        keys = set(map(class_key, cells))
        if wrong := set(named_keys(keys, table.source.positive)) - keys:
            raise SettingsError(f"--positive {some(sorted(wrong))} is a label of no target.")

    def _plan(self, target: str) -> tuple[Task, list[Subject], list[Fold]]:
        """The slides and folds that `train` has for this target alone."""
        task, rows, role = replace(self.task, target=target), self.study.table, role_of(target)
        if isinstance(task, Classification):
            cohort = read_classes(rows, role, positive=_positive(rows, role))
        else:
            cohort = task.read(rows, role)
        refuse_relabelled_copies(cohort, self.study.identities)
        subjects = [
            replace(subject, label=found.label, value=found.value)
            for subject in self.study.subjects
            if (found := cohort.slides.get(subject.id))
        ]
        if not subjects:
            raise FeatstoreError("None of its labelled slides has rows in the region.")
        task = task.of(cohort)
        return task, subjects, plan_folds(task, subjects, self.ask, self.folds_from)

    def _features(self) -> dict[str, np.ndarray]:
        """Each slide's place on the principal axes of all sets. No target has a part in this."""
        subjects, blocks = self.study.subjects, []
        for name in self.study.sets:
            width = HEADS[self.head] * self.study.stores[0].space.sets[name].dim
            found = summaries_of([subject.bag(name) for subject in subjects], RowReader(name, 0))
            statistics = np.stack([summary[:width] for summary in found])
            center, factor = encoder_standardiser(statistics)
            blocks.append((statistics - center) * factor / np.sqrt(len(center)))
        axes, squares = principal_axes(np.hstack(blocks))
        places = np.c_[np.zeros(len(axes)), axes[:, -AXES:] * np.sqrt(squares[-AXES:])]
        return {subject.id: own for subject, own in zip(subjects, places, strict=True)}

    def _finding(self, task: Task, tested: list[list[Case]], repeats: int) -> Finding:
        bootstrap, measure = bootstrap_of(tested, self.ask.seed), task.measure
        folds = list(fold_items(tested, ENSEMBLE, "patient", bootstrap))
        estimate = measure.statistic(folds, bootstrap).estimate()
        subjects = {case.subject.id: case.subject for own in tested for case in own}.values()
        sizes = Counter(label for _, label in {(s.cluster, s.label) for s in subjects})
        site = confounders(tested, measure, len(task.classes)).get("site")
        return Finding(
            target=task.target,
            positive=task.positive,
            slides=len(subjects),
            patients=bootstrap.draws.shape[1],
            smallest_class=min(sizes.values()) if len(sizes) > 1 else None,
            estimate=estimate,
            site_alone=site.alone if site else None,
            within_site=site.within if site else None,
            p=p_above_chance(estimate.value - measure.chance, folds, repeats),
        )


def _positive(rows: LabelRows, role: str) -> list[str]:
    """The column's labels that `--positive` names. Otherwise, of two classes, the rarer one."""
    cells = rows.cells(role)[0].values()
    names = class_names(cells)
    if named := [key for key in named_keys(names, rows.source.positive) if key in names]:
        return [names[key] for key in named]
    if len(names) != 2 or usual_positive(names):
        return []
    refuse_event(list(names.values()), rows.heading(role), rows.header, rows.column(role))
    counts = Counter(map(class_key, cells))
    return [names[min(names, key=counts.__getitem__)]]


def _test(task: Task, subjects: Sequence[Subject], features: np.ndarray, fold: Fold) -> list[Case]:
    """Least squares on classes ranks as a linear discriminant does, and needs no iteration."""
    known = list(compress(subjects, ~fold.test))
    patients = group_by_patient((s.person, s.label, s.value) for s in known)
    model = fit_penalised(
        patient_means(features[~fold.test], patients),
        SquaredError(task.measure.ideal_scores(targets_of(known[own[0]] for own in patients))),
        scaling=lambda own: (own.mean(axis=0), np.ones(own.shape[1])),
    )
    return [
        Case(subject, Outcome(subject.rows, {}, {ENSEMBLE: scores}), _NO_DECISION)
        for subject, scores in zip(
            compress(subjects, fold.test), model(features[fold.test]), strict=True
        )
    ]


def _prediction_rows(task: Task, folds: Sequence[Fold], tested: list[list[Case]]) -> list[Row]:
    """With more than two classes, a slide has a row for each."""
    outputs = range(task.outputs) if task.outputs > 2 else [task.outputs - 1]
    return [
        {"target": task.target, "slide": case.subject.id, "patient": case.subject.patient}
        | {"repeat": fold.repeat, "fold": fold.number, **task.target_cells(case.subject)}
        | {"class": task.classes[k] if task.outputs > 1 else None}
        | {"score": float(case.prediction[k])}
        for fold, cases in zip(folds, tested, strict=True)
        for case in cases
        for k in outputs
    ]
