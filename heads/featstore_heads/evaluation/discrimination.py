"""AUC and average precision of held-out predictions, per class, under the bootstrap."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from featstore_heads import metrics
from featstore_heads.evaluation.intervals import Bootstrap, Statistic
from featstore_heads.evaluation.measure import Items, Measure

_POOLED_BINS = 1024


class Discrimination(NamedTuple):
    auc: Statistic
    average_precision: Statistic

    @staticmethod
    def mean(classes: Iterable["Discrimination"]) -> "Discrimination":
        return Discrimination(*map(Statistic.mean, zip(*classes, strict=True)))


@dataclass(frozen=True)
class Auc(Measure):
    """With more than two `classes`, the mean of each class against the rest."""

    classes: int

    name, title, chance, telling = "auc", "AUC", 0.5, 0.65
    levels = ("patch", "slide", "patient")

    def exact(self, targets: np.ndarray, scores: np.ndarray) -> float:
        return metrics.auc(targets, scores)

    def statistic(self, folds: Iterable[Items], bootstrap: Bootstrap) -> Statistic:
        return Discrimination.mean(by_class(folds, bootstrap).values()).auc

    def weight(self, targets: np.ndarray) -> float:
        """The pairs of different classes, in a group that has every class."""
        counts = np.bincount(targets, minlength=self.classes)
        return float(counts.sum() ** 2 - (counts**2).sum()) if counts.all() else 0

    def ideal_scores(self, targets: np.ndarray) -> np.ndarray:
        return np.eye(self.classes)[targets]

    def is_defined(self, targets: np.ndarray) -> bool:
        return len(np.unique(targets)) > 1


class _Fold(NamedTuple):
    """What is kept of one class in one fold. The first two are by measure."""

    values: list[float]
    resampled: list[np.ndarray]
    weights: np.ndarray
    histogram: np.ndarray
    positive_clusters: np.ndarray
    negative_clusters: np.ndarray


def by_class(folds: Iterable[Items], bootstrap: Bootstrap) -> dict[int, Discrimination]:
    """Each class against the rest, as the mean over the folds. One fold is in memory at a time."""
    measures, found = (metrics.roc_area, metrics.precision_area), defaultdict(list)
    for labels, scores, clusters in folds:
        present = np.flatnonzero(np.bincount(clusters))
        places, draws = np.searchsorted(present, clusters), bootstrap.draws[:, present]
        for k in metrics.evaluated_classes(scores.shape[1]):
            if not (positive := labels == k).any():
                continue
            ranking = metrics.Ranking(positive, scores[:, k])
            positives, negatives = ranking.resampled(places, draws)
            pairs = ranking.positives.sum() * ranking.negatives.sum()
            fold = _Fold(
                [ranking.exact(measure) for measure in measures],
                [measure(positives, negatives) for measure in measures],
                positives.sum(axis=1) * negatives.sum(axis=1) / pairs,
                ranking.histogram(_POOLED_BINS),
                *(np.flatnonzero(np.bincount(clusters[side])) for side in (positive, ~positive)),
            )
            found[k].append(fold)
    return {k: _over_folds(found[k], bootstrap) for k in sorted(found)}


def _over_folds(folds: list[_Fold], bootstrap: Bootstrap) -> Discrimination:
    values, resampled, weights, histograms, *sides = zip(*folds, strict=True)
    positives, negatives = (len(np.unique(np.concatenate(side))) for side in sides)
    # A patient whom the head cannot tell from the other class costs the AUC only half their share.
    sizes = 2 * min(positives, negatives), positives
    auc, precision = (
        bootstrap.statistic(
            [own[at] for own in values], np.array(resampled)[:, at], np.array(weights), size
        )
        for at, size in enumerate(sizes)
    )
    # Average precision is biased upward where positives are few. The bootstrap estimates that bias,
    # but misses it in folds with one or two, where pooling the folds shows it.
    scores, *counts = np.hstack(histograms)
    steps = np.unique(-scores, return_inverse=True)[1]
    pooled = float(metrics.precision_area(*(np.bincount(steps, own) for own in counts)))
    optimism = max(precision.value - pooled if len(folds) > 1 else 0, precision.errors.mean(), 0)
    return Discrimination(auc, replace(precision, optimism=optimism))
