"""Held-out predictions by fold, and a measure of them for each feature set and level."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias, TypeVar

import numpy as np

from featstore.validated import Frozen
from featstore_heads.data.patients import group_by_patient
from featstore_heads.data.study import Subject, targets_of
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.intervals import Bootstrap, Difference, Estimate, Statistic
from featstore_heads.evaluation.measure import Items, Measure
from featstore_heads.outcomes import Outcome
from featstore_heads.settings import ENSEMBLE

T = TypeVar("T")
Table: TypeAlias = dict[str, dict[str, T]]
"""By feature set or ensemble, then by level."""


@dataclass(frozen=True)
class Case:
    """A slide in its test fold, with a threshold and calibration fitted without its label."""

    subject: Subject
    outcome: Outcome
    decision: Decision

    @property
    def prediction(self) -> np.ndarray:
        """The ensemble's (K,) outputs for the slide."""
        return self.outcome.pooled[ENSEMBLE]


Tested = Sequence[Sequence[Case]]
"""The cases of each fold."""


class Metrics(Frozen):
    """A task's figures. Each task's has a `Table` of estimates that is named as its measure is."""

    ensemble_gain: Table[Difference]


def bootstrap_of(tested: Tested, seed: int) -> Bootstrap:
    clusters = (case.subject.cluster for cases in tested for case in cases)
    return Bootstrap(clusters, seed, cross_validated=len(tested) > 1)


def pool(tested: Tested) -> Tested:
    """Each repeat's folds as one."""
    repeats, times = defaultdict(list), Counter[str]()
    for case in (case for cases in tested for case in cases):
        repeats[times[case.subject.id]].append(case)
        times[case.subject.id] += 1
    return list(repeats.values())


def items(cases: Sequence[Case], column: str, level: str, step: int = 1) -> tuple[np.ndarray, ...]:
    """The targets and (N, K) scores of patches, slides or patients, and a case of each.

    A patient's score is the mean over their slides that have one target. `step` thins patches.
    """
    targets = targets_of(case.subject for case in cases)
    if level == "patch":
        rows = [np.ascontiguousarray(case.outcome.locations[column][::step]) for case in cases]
        owners = np.repeat(np.arange(len(cases)), [len(found) for found in rows])
        return targets[owners], np.concatenate(rows), owners
    slides = np.stack([case.outcome.pooled[column] for case in cases])
    if level == "slide":
        return targets, slides, np.arange(len(cases))
    people = group_by_patient((c.subject.person, c.subject.label, c.subject.value) for c in cases)
    owners = np.array([members[0] for members in people])
    return targets[owners], np.stack([slides[own].mean(axis=0) for own in people]), owners


def has_level(tested: Tested, column: str, level: str) -> bool:
    """The ensemble of sets on different grids has no scores by patch."""
    return level != "patch" or all(column in c.outcome.locations for own in tested for c in own)


def fold_items(tested: Tested, column: str, level: str, bootstrap: Bootstrap) -> Iterator[Items]:
    for cases in tested:
        targets, scores, owners = items(cases, column, level)
        yield Items(targets, scores, bootstrap.numbers(c.subject.cluster for c in cases)[owners])


def tabulate(
    tested: Tested,
    levels: Sequence[str],
    bootstrap: Bootstrap,
    measure: Callable[[Iterator[Items]], T],
) -> Table[T]:
    """`measure` takes the folds' items. What would equal another entry is not measured again."""
    subjects = [case.subject for cases in tested for case in cases]
    several = len({s.person for s in subjects}) < len({s.id for s in subjects})
    columns = list(tested[0][0].outcome.pooled)

    @cache
    def once(column: str, level: str) -> T:
        return measure(fold_items(tested, column, level, bootstrap))

    return {
        column: {
            level: once(
                column if len(columns) > 2 else columns[0],
                "slide" if level == "patient" and not several else level,
            )
            for level in levels
            if has_level(tested, column, level)
        }
        for column in columns
    }


def statistics(tested: Tested, measure: Measure, bootstrap: Bootstrap) -> Table[Statistic]:
    return tabulate(
        tested, measure.levels, bootstrap, lambda folds: measure.statistic(folds, bootstrap)
    )


def by_patient(tested: Tested) -> tuple[np.ndarray, np.ndarray, list[Case]]:
    """Each patient's target, mean ensemble score over slides and repeats, and first case."""
    cases = [case for own in tested for case in own]
    targets, scores, owners = items(cases, ENSEMBLE, "patient")
    return targets, scores, [cases[owner] for owner in owners]


def estimates(table: Table[Statistic]) -> Table[Estimate]:
    return {
        column: {level: found.estimate() for level, found in levels.items()}
        for column, levels in table.items()
    }


def ensemble_gain(table: Table[Statistic]) -> Table[Difference]:
    """The ensemble less each feature set, if there are several."""
    return {
        name: {at: own.minus(table[name][at]) for at, own in table[ENSEMBLE].items()}
        for name in (list(table)[:-1] if len(table) > 2 else [])
    }
