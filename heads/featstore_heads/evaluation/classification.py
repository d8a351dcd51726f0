"""Every figure that is reported for held-out class probabilities."""

from collections.abc import Sequence

import numpy as np

from featstore.validated import Frozen
from featstore_heads import metrics
from featstore_heads.evaluation.discrimination import Auc, Discrimination, by_class
from featstore_heads.evaluation.intervals import Estimate, Statistic
from featstore_heads.evaluation.summary import (
    Case,
    Metrics,
    Table,
    Tested,
    bootstrap_of,
    ensemble_gain,
    estimates,
    fold_items,
    pool,
    tabulate,
)
from featstore_heads.settings import ENSEMBLE


class ClassMetrics(Frozen):
    """The ensemble's figures by slide for one class against the rest."""

    auc: Estimate
    pooled_auc: Estimate | None
    average_precision: Estimate
    pooled_average_precision: Estimate | None
    sensitivity: Estimate
    specificity: Estimate


class ClassificationMetrics(Metrics):
    auc: Table[Estimate]
    average_precision: Table[Estimate]
    pooled_auc: Table[Estimate]
    """Of all test folds' predictions ranked together, by slide and patient. Empty without folds."""
    pooled_average_precision: Table[Estimate]
    per_class: dict[str, ClassMetrics]
    """Empty for two classes."""
    recall: list[Estimate]
    """For each class that has slides."""
    confusion: list[list[float]]
    """Slides by label, then by predicted class. With repeats, the mean count."""
    brier: dict[str, float]


def _part(table: Table[Discrimination], name: str) -> Table[Statistic]:
    return {
        column: {level: getattr(found, name) for level, found in levels.items()}
        for column, levels in table.items()
    }


def summarise(tested: Tested, classes: Sequence[str], seed: int) -> ClassificationMetrics:
    bootstrap, folded = bootstrap_of(tested, seed), len(tested) > 1

    def discrimination(folds: Tested, levels: Sequence[str]) -> Table[Discrimination]:
        return tabulate(
            folds,
            levels,
            bootstrap,
            lambda items: Discrimination.mean(by_class(items, bootstrap).values()),
        )

    table = discrimination(tested, Auc.levels)
    pooled = discrimination(pool(tested), Auc.levels[1:]) if folded else {}

    cases = [case for own in tested for case in own]
    clusters = bootstrap.numbers(case.subject.cluster for case in cases)
    labels = np.array([case.subject.label for case in cases])
    calls = np.array([case.decision.call(case.prediction) for case in cases])
    confusion = np.bincount(labels * len(classes) + calls, minlength=len(classes) ** 2)
    repeats = len(cases) / len({case.subject.id for case in cases})

    def share(hits: np.ndarray, among: np.ndarray) -> Estimate:
        return bootstrap.share(hits[among], clusters[among]).estimate()

    def of_classes(folds: Tested) -> dict[int, Discrimination]:
        return by_class(fold_items(folds, ENSEMBLE, "slide", bootstrap), bootstrap)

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
    return ClassificationMetrics(
        auc=estimates(_part(table, "auc")),
        average_precision=estimates(_part(table, "average_precision")),
        pooled_auc=estimates(_part(pooled, "auc")),
        pooled_average_precision=estimates(_part(pooled, "average_precision")),
        per_class=per_class,
        ensemble_gain=ensemble_gain(_part(table, "auc")),
        recall=[share(calls == k, labels == k) for k in np.unique(labels)],
        confusion=(confusion.reshape(len(classes), -1) / repeats).tolist(),
        brier={
            "raw": _brier(labels, np.stack([case.prediction for case in cases])),
            "calibrated": _brier(labels, calibrated(cases)),
        },
    )


def calibrated(cases: Sequence[Case]) -> np.ndarray:
    return np.stack([case.decision.calibrate(case.prediction) for case in cases])


def _brier(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """With two classes the usual mean squared error; with more, its sum over the classes."""
    errors = (probabilities - np.eye(probabilities.shape[1])[labels]) ** 2
    return float(errors[:, metrics.evaluated_classes(errors.shape[1])].sum(axis=1).mean())
