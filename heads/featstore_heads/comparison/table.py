"""Several methods on the same folds, and the paired differences between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, cast

import numpy as np

from featstore.errors import FeatstoreError
from featstore.store.set_names import ordered_sets
from featstore.text import some
from featstore_heads.evaluation.intervals import Statistic
from featstore_heads.evaluation.summary import (
    Tested,
    bootstrap_of,
    fold_items,
    has_level,
    items,
    pool,
)
from featstore_heads.outcomes import Outcome
from featstore_heads.settings import ENSEMBLE
from featstore_heads.tasks import Classification, Task


@dataclass(frozen=True)
class HeldOutSlide:
    """`person` is the patient. Where none is known, a slide and its copies stand for one."""

    id: str
    fingerprint: str = field(compare=False)  # of imported vectors, it differs with the encoder
    label: int
    person: str
    cluster: str
    value: tuple[float, ...] = ()


@dataclass(frozen=True)
class HeldOutCase:
    """A slide as the fold that tested it saw it. Without a store, `outcome` has no locations."""

    subject: HeldOutSlide
    outcome: Outcome


@dataclass(frozen=True)
class MethodPredictions:
    """One method's held-out predictions: for each fold, its slides in the order of their ids."""

    title: str
    task: Task
    folds: Sequence[Sequence[HeldOutCase]]


@dataclass(frozen=True)
class Cell:
    """A method's measure, or with `versus` that less another method's, and the 95% interval."""

    method: str
    versus: str | None
    scale: str
    level: str
    value: float
    low: float
    high: float
    p: float | None = None


@dataclass(frozen=True)
class CohortTable:
    """One cohort's results. `slides` counts each class, and `titles` names each method."""

    cohort: str
    task: Task
    slides: dict[str, int]
    folds: int
    titles: dict[str, str]
    scales: list[str]
    cells: list[Cell]
    cautions: list[str] = field(default_factory=list)
    pooled: list[Cell] = field(default_factory=list)
    """Each method's AUC by slide with all test folds ranked together. For classes only."""

    @property
    def values(self) -> dict[str, dict[str, dict[str, float]]]:
        """The task's measure, as means over the test folds, by method, scale and level."""
        return _values(self.cells)

    @property
    def auc(self) -> dict[str, dict[str, dict[str, float]]]:
        return self.values if isinstance(self.task, Classification) else {}

    @property
    def pooled_auc(self) -> dict[str, dict[str, dict[str, float]]]:
        return _values(self.pooled)


def _values(cells: Sequence[Cell]) -> dict[str, dict[str, dict[str, float]]]:
    found: dict[str, dict[str, dict[str, float]]] = {}
    for cell in (cell for cell in cells if cell.versus is None):
        found.setdefault(cell.method, {}).setdefault(cell.scale, {})[cell.level] = cell.value
    return found


@dataclass(frozen=True)
class Comparison:
    """`budget` says how each method was trained. `errors` tells of slides that were left out."""

    out: Path
    tables: dict[str, CohortTable]
    budget: list[str]
    errors: list[str] = field(default_factory=list)

    @property
    def page(self) -> Path:
        return self.out / "comparison.html"

    def to_json(self) -> dict[str, Any]:
        measures: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, table in self.tables.items():
            measures[table.task.measure.name][name] = table.values
            if table.pooled:
                measures["pooled_auc"][name] = table.pooled_auc
        return {
            **measures,
            "cautions": {name: table.cautions for name, table in self.tables.items()},
            "budget": self.budget,
            "errors": self.errors,
            "page": str(self.page),
        }


def tabulate(
    cohort: str, entries: Mapping[str, MethodPredictions], seed: int, cautions: list[str]
) -> CohortTable:
    """All methods are measured on the same resampled patients, so their differences are paired."""
    first, *others = entries.values()
    for other in others:
        _require_paired(first, other)
    # The bootstrap asks of a case only what `HeldOutCase` has.
    tested = {name: cast(Tested, entry.folds) for name, entry in entries.items()}
    bootstrap = bootstrap_of(cast(Tested, first.folds), seed)
    cells, pooled, measured = [], [], {}

    def measure(folds: Tested, scale: str, level: str) -> Statistic:
        return first.task.measure.statistic(fold_items(folds, scale, level, bootstrap), bootstrap)

    for name, entry in entries.items():
        outcome = entry.folds[0][0].outcome
        for level in first.task.measure.levels[:2]:
            scales = outcome.locations if level == "patch" else outcome.pooled
            for scale in (own for own in scales if has_level(tested[name], own, level)):
                measured[name, scale, level] = measure(tested[name], scale, level)
        for scale in outcome.pooled if isinstance(first.task, Classification) else ():
            found = measure(pool(tested[name]), scale, "slide").estimate()
            pooled.append(Cell(name, None, scale, "slide", found.value, found.low, found.high))
    for (name, scale, level), statistic in measured.items():
        own = statistic.estimate()
        cells.append(Cell(name, None, scale, level, own.value, own.low, own.high))
    for versus, name in combinations(entries, 2):
        for (method, scale, level), ours in measured.items():
            if method == name and (theirs := measured.get((versus, scale, level))):
                if ours.value == theirs.value and all(
                    np.array_equal(items(a, scale, level)[1], items(b, scale, level)[1])
                    for a, b in zip(tested[name], tested[versus], strict=True)
                ):  # the same predictions, not just the same ranks: no difference is possible
                    cells.append(Cell(name, versus, scale, level, 0.0, 0.0, 0.0, 1.0))
                    continue
                difference = ours.minus(theirs)
                gain, p = difference.gain, difference.p
                cells.append(Cell(name, versus, scale, level, gain.value, gain.low, gain.high, p))
    labels = {case.subject.id: case.subject.label for fold in first.folds for case in fold}
    counts = np.bincount(list(labels.values()), minlength=len(first.task.classes)).tolist()
    return CohortTable(
        cohort,
        first.task,
        dict(zip(first.task.classes, counts, strict=True)),
        len(first.folds),
        {name: entry.title for name, entry in entries.items()},
        [*ordered_sets({cell.scale for cell in cells} - {ENSEMBLE}), ENSEMBLE],
        cells,
        cautions,
        pooled,
    )


def _require_paired(a: MethodPredictions, b: MethodPredictions) -> None:
    def cases(entry: MethodPredictions) -> set[tuple[HeldOutSlide, int]]:
        return {(case.subject, n) for n, fold in enumerate(entry.folds) for case in fold}

    def differing(ours: set[HeldOutSlide], theirs: set[HeldOutSlide]) -> str:
        return some(sorted({slide.id for slide in ours ^ theirs}))

    ours, theirs = cases(a), cases(b)
    if a.task.name != b.task.name:
        problem = f"their tasks are {a.task.name} and {b.task.name}"
    elif a.task.classes != b.task.classes:
        problem = f"their classes are {', '.join(a.task.classes)} and {', '.join(b.task.classes)}"
    elif slides := differing({slide for slide, _ in ours}, {slide for slide, _ in theirs}):
        problem = f"their slides, labels or patients differ ({slides})"
    elif ours != theirs:
        problem = "their folds differ"
    else:
        return
    raise FeatstoreError(
        f"{a.title} and {b.title} cannot be compared in pairs: {problem}. Train both on the same "
        "slides and labels, one of them with --folds-from the other."
    )
