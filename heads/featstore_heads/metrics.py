"""AUC and average precision, exactly or under many resamples at once.

In NumPy, because importing `sklearn.metrics` takes 0.7 s, a quarter of a linear head's `train`.
"""

from collections.abc import Callable

import numpy as np

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the (..., T) counts of positives and of negatives at T scores, the highest first."""

_RESAMPLED_STEPS = 256


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom > 0)


def roc_area(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    above = positives.cumsum(axis=-1) - positives / 2
    pairs = positives.sum(axis=-1) * negatives.sum(axis=-1)
    return _ratio((negatives * above).sum(axis=-1), pairs)


def precision_area(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    found = positives.cumsum(axis=-1)
    precision = found / np.maximum(found + negatives.cumsum(axis=-1), 1)
    return _ratio((positives * precision).sum(axis=-1), positives.sum(axis=-1))


def evaluated_classes(classes: int) -> range:
    """The positive class of two, or else each class, which is then set against the rest."""
    return range(1 if classes == 2 else 0, classes)


class Ranking:
    """Items in order of their score, with ties kept together."""

    def __init__(self, positive: np.ndarray, scores: np.ndarray) -> None:
        values, self._steps = np.unique(-scores, return_inverse=True)
        self._positive = positive
        self.thresholds = -values
        self.positives, self.negatives = (
            np.bincount(self._steps[side], minlength=len(values)).astype(np.float64)
            for side in (positive, ~positive)
        )

    def exact(self, measure: Measure) -> float:
        """NaN if the measure needs a class that is absent."""
        return float(measure(self.positives, self.negatives))

    def rates(self) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates when each threshold and all above it count as positive."""
        false, true = self.negatives.cumsum(), self.positives.cumsum()
        return false / false[-1], true / true[-1]

    def histogram(self, bins: int) -> np.ndarray:
        """(3, T) highest score, positives and negatives of at most `bins` runs of ranks."""
        starts = np.arange(0, len(self.thresholds), -(-len(self.thresholds) // bins))
        counts = np.add.reduceat([self.positives, self.negatives], starts, axis=1)
        return np.vstack([self.thresholds[starts], counts])

    def resampled(self, clusters: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(B, T) counts of positives and negatives when cluster c is drawn `draws[b, c]` times.

        Beyond 256 different scores, neighbours in rank are counted as ties.
        """
        count = min(len(self.thresholds), _RESAMPLED_STEPS)
        cells = clusters * count + self._steps * count // len(self.thresholds)
        positives, negatives = (
            draws
            @ np.bincount(cells[side], minlength=draws.shape[1] * count)
            .reshape(-1, count)
            .astype(draws.dtype)
            for side in (self._positive, ~self._positive)
        )
        return positives, negatives


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The AUC of (N, K) probabilities: with more than two classes, the mean of one against rest."""
    classes = [k for k in evaluated_classes(probabilities.shape[1]) if (labels == k).any()]
    return float(
        np.mean([Ranking(labels == k, probabilities[:, k]).exact(roc_area) for k in classes])
    )
