"""AUC and average precision, exactly or under many resamplings of the patients at once."""

from collections.abc import Callable

import numpy as np

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the (..., T) counts of positives and of negatives at T scores, the highest first."""

RESAMPLES = 1000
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


def judged_classes(classes: int) -> range:
    """Two classes are judged by the positive one; more by each against the rest."""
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

    def resampled(self, patients: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(B, T) counts of positives and negatives when patient p is drawn `draws[b, p]` times.

        Beyond 256 different scores, neighbours in rank are counted as ties.
        """
        count = min(len(self.thresholds), _RESAMPLED_STEPS)
        steps = self._steps * count // len(self.thresholds)
        present = np.flatnonzero(np.bincount(patients))
        cells = np.searchsorted(present, patients) * count + steps
        times = draws[:, present].astype(np.float64)
        positives, negatives = (
            times @ np.bincount(cells[side], minlength=len(present) * count).reshape(-1, count)
            for side in (self._positive, ~self._positive)
        )
        return positives, negatives


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The AUC of (N, K) probabilities: with more than two classes, the mean of one against rest."""
    classes = [k for k in judged_classes(probabilities.shape[1]) if (labels == k).any()]
    return float(
        np.mean([Ranking(labels == k, probabilities[:, k]).exact(roc_area) for k in classes])
    )


def draw_patients(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(B, P) times that each patient is drawn. Each stratum keeps its number of patients."""
    draws = np.zeros((RESAMPLES, len(strata)), np.int16)
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        chances = np.full(len(members), 1 / len(members))
        draws[:, members] = rng.multinomial(len(members), chances, size=RESAMPLES)
    return draws


def mean_defined(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis, leaving out NaN."""
    return _ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))


def interval(resampled: np.ndarray) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.percentile(resampled[np.isfinite(resampled)], [2.5, 97.5])
    return float(low), float(high)


def two_sided_p(differences: np.ndarray) -> float:
    """How often resampled paired differences fall on the other side of zero, doubled."""
    differences = differences[np.isfinite(differences)].round(12)
    tail = min((differences <= 0).sum(), (differences >= 0).sum())
    return min(1.0, 2 * (int(tail) + 1) / (len(differences) + 1))
