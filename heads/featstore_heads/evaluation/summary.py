"""Every figure that is reported for a set of held-out predictions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from featstore.validated import Frozen
from featstore_heads import metrics
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.discrimination import Discrimination, Items, by_class
from featstore_heads.evaluation.intervals import Bootstrap, Difference, Estimate
from featstore_heads.outcomes import Outcome
from featstore_heads.settings import ENSEMBLE

LEVELS = ("patch", "slide", "patient")


@dataclass(frozen=True)
class Case:
    """A slide in its test fold, with a threshold and calibration fitted without its label."""

    subject: Subject
    outcome: Outcome
    decision: Decision

    @property
    def probabilities(self) -> np.ndarray:
        return self.outcome.pooled[ENSEMBLE]


Tested = Sequence[Sequence[Case]]
"""The cases of each fold."""


class ClassMetrics(Frozen):
    """The ensemble's figures by slide for one class against the rest."""

    auc: Estimate
    pooled_auc: Estimate | None
    average_precision: Estimate
    pooled_average_precision: Estimate | None
    sensitivity: Estimate
    specificity: Estimate


class Metrics(Frozen):
    """Tables are by feature set or ensemble, then by level."""

    auc: dict[str, dict[str, Estimate]]
    average_precision: dict[str, dict[str, Estimate]]
    pooled_auc: dict[str, dict[str, Estimate]]
    """Of all test folds' predictions ranked together, by slide and patient. Empty without folds."""
    pooled_average_precision: dict[str, dict[str, Estimate]]
    per_class: dict[str, ClassMetrics]
    """Empty for two classes."""
    ensemble_gain: dict[str, dict[str, Difference]]
    recall: list[Estimate]
    """For each class that has slides."""
    confusion: list[list[float]]
    """Slides by label, then by predicted class. With repeats, the mean count."""
    brier: dict[str, float]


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
    """The labels and (N, K) probabilities of patches, slides or patients, and a case of each.

    A patient's probability is the mean over their slides that have one label. `step` thins patches.
    """
    labels = np.array([case.subject.label for case in cases])
    if level == "patch":
        rows = [np.ascontiguousarray(case.outcome.locations[column][::step]) for case in cases]
        owners = np.repeat(np.arange(len(cases)), [len(found) for found in rows])
        return labels[owners], np.concatenate(rows), owners
    slides = np.stack([case.outcome.pooled[column] for case in cases])
    if level == "slide":
        return labels, slides, np.arange(len(cases))
    people = defaultdict(list)
    for index, case in enumerate(cases):
        people[case.subject.person, case.subject.label].append(index)
    owners = np.array([members[0] for members in people.values()])
    return labels[owners], np.stack([slides[m].mean(axis=0) for m in people.values()]), owners


def has_level(tested: Tested, column: str, level: str) -> bool:
    """The ensemble of sets on different grids has no probabilities by patch."""
    return level != "patch" or all(column in c.outcome.locations for own in tested for c in own)


def _folds(tested: Tested, column: str, level: str, bootstrap: Bootstrap) -> Iterator[Items]:
    for cases in tested:
        labels, scores, owners = items(cases, column, level)
        yield Items(labels, scores, bootstrap.numbers(c.subject.cluster for c in cases)[owners])


def measure(tested: Tested, column: str, level: str, bootstrap: Bootstrap) -> Discrimination:
    """The mean over the folds, and over the classes if there are more than two."""
    return Discrimination.mean(
        by_class(_folds(tested, column, level, bootstrap), bootstrap).values()
    )


def _table(
    tested: Tested, levels: Sequence[str], bootstrap: Bootstrap
) -> dict[str, dict[str, Discrimination]]:
    """What would equal another entry is not measured again."""
    subjects = [case.subject for cases in tested for case in cases]
    several = len({s.person for s in subjects}) < len({s.id for s in subjects})
    columns = list(tested[0][0].outcome.pooled)

    @cache
    def once(column: str, level: str) -> Discrimination:
        return measure(tested, column, level, bootstrap)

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


def _estimates(
    table: dict[str, dict[str, Discrimination]], name: str
) -> dict[str, dict[str, Estimate]]:
    return {
        column: {level: getattr(found, name).estimate() for level, found in levels.items()}
        for column, levels in table.items()
    }


def summarise(tested: Tested, classes: Sequence[str], seed: int) -> Metrics:
    bootstrap, folded = bootstrap_of(tested, seed), len(tested) > 1
    table = _table(tested, LEVELS, bootstrap)
    pooled = _table(pool(tested), LEVELS[1:], bootstrap) if folded else {}
    sets = list(table)[:-1] if len(table) > 2 else []

    cases = [case for own in tested for case in own]
    clusters = bootstrap.numbers(case.subject.cluster for case in cases)
    labels = np.array([case.subject.label for case in cases])
    calls = np.array([case.decision.call(case.probabilities) for case in cases])
    confusion = np.bincount(labels * len(classes) + calls, minlength=len(classes) ** 2)
    repeats = len(cases) / len({case.subject.id for case in cases})

    def share(hits: np.ndarray, among: np.ndarray) -> Estimate:
        return bootstrap.share(hits[among], clusters[among]).estimate()

    def of_classes(folds: Tested) -> dict[int, Discrimination]:
        return by_class(_folds(folds, ENSEMBLE, "slide", bootstrap), bootstrap)

    per_class = {}
    if len(classes) > 2:
        joint = of_classes(pool(tested)) if folded else {}
        for k, found in of_classes(tested).items():
            per_class[classes[k]] = ClassMetrics(
                auc=found.auc.estimate(),
                pooled_auc=joint[k].auc.estimate() if joint else None,
                average_precision=found.average_precision.estimate(),
                pooled_average_precision=joint[k].average_precision.estimate() if joint else None,
                sensitivity=share(calls == k, labels == k),
                specificity=share(calls != k, labels != k),
            )
    return Metrics(
        auc=_estimates(table, "auc"),
        average_precision=_estimates(table, "average_precision"),
        pooled_auc=_estimates(pooled, "auc"),
        pooled_average_precision=_estimates(pooled, "average_precision"),
        per_class=per_class,
        ensemble_gain={
            name: {at: own.auc.minus(table[name][at].auc) for at, own in table[ENSEMBLE].items()}
            for name in sets
        },
        recall=[share(calls == k, labels == k) for k in np.unique(labels)],
        confusion=(confusion.reshape(len(classes), -1) / repeats).tolist(),
        brier={
            "raw": _brier(labels, np.stack([case.probabilities for case in cases])),
            "calibrated": _brier(labels, calibrated(cases)),
        },
    )


def calibrated(cases: Sequence[Case]) -> np.ndarray:
    return np.stack([case.decision.calibrate(case.probabilities) for case in cases])


def _brier(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """With two classes the usual mean squared error; with more, its sum over the classes."""
    errors = (probabilities - np.eye(probabilities.shape[1])[labels]) ** 2
    return float(errors[:, metrics.evaluated_classes(errors.shape[1])].sum(axis=1).mean())
