"""ROC curves averaged over folds, with a pointwise band from the cluster bootstrap."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from featstore_heads import metrics
from featstore_heads.evaluation.intervals import Bootstrap, Statistic
from featstore_heads.evaluation.measure import Items

GRID = np.linspace(0, 1, 441)
"""The false positive rates at which a curve is drawn."""

_BAND = GRID[::11]


class Roc(NamedTuple):
    """The sensitivity at each of `GRID`, and its statistic at some of them."""

    sensitivity: np.ndarray
    points: list[Statistic]

    @staticmethod
    def mean(classes: Sequence["Roc"]) -> "Roc":
        if len(classes) == 1:
            return classes[0]
        points = zip(*(own.points for own in classes), strict=True)
        curve = np.mean([own.sensitivity for own in classes], axis=0)
        return Roc(curve, [Statistic.mean(own) for own in points])

    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the 95% interval at each of `GRID`."""
        found = [point.estimate() for point in self.points]
        low, high = np.array([(own.low, own.high) for own in found]).T
        low[-1] = 1  # every curve ends there
        low, high = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        low, high = (np.interp(GRID, _BAND, ends) for ends in (low, high))
        return np.minimum(low, self.sensitivity), np.maximum(high, self.sensitivity)


def _sensitivities(positives: np.ndarray, negatives: np.ndarray, at: np.ndarray) -> np.ndarray:
    """(B, A) from the (B, T) counts at each score. One interpolation does all, laid end to end."""
    true, false = (
        np.pad(own.cumsum(axis=1, dtype=float), ((0, 0), (1, 0))) for own in (positives, negatives)
    )
    true, false = (own / np.maximum(own[:, -1:], 1) for own in (true, false))
    starts = 2.0 * np.arange(len(true))[:, None]
    places = np.minimum(at + 1e-9, 1) + starts
    return np.interp(places, (false + starts).ravel(), true.ravel())


def roc_by_class(folds: Iterable[Items], bootstrap: Bootstrap) -> dict[int, Roc]:
    """Each class against the rest."""
    found, positive_clusters = defaultdict(list), defaultdict(set)
    for labels, scores, clusters in folds:
        present, places = np.unique(clusters, return_inverse=True)
        for k in np.intersect1d(metrics.evaluated_classes(scores.shape[1]), labels).tolist():
            ranking = metrics.Ranking(labels == k, scores[:, k])
            curve = _sensitivities(ranking.positives[None], ranking.negatives[None], GRID)[0]
            positives, negatives = ranking.resampled(places, bootstrap.draws[:, present])
            weights = positives.sum(axis=1) / ranking.positives.sum() * negatives.any(axis=1)
            found[k].append((curve, _sensitivities(positives, negatives, _BAND), weights))
            positive_clusters[k].update(clusters[labels == k].tolist())
    rocs = {}
    for k in sorted(found):
        curves, resampled, weights = map(np.array, zip(*found[k], strict=True))
        size = len(positive_clusters[k])
        points = [
            bootstrap.statistic(values.tolist(), resampled[:, :, at], weights, size)
            for at, values in enumerate(curves[:, ::11].T)
        ]
        rocs[k] = Roc(curves.mean(axis=0), points)
    return rocs
