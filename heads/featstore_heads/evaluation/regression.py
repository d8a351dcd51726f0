"""How well a measurement is predicted: the correlation, and the size of the errors."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from featstore_heads.evaluation.intervals import Bootstrap, Estimate, Statistic, Z
from featstore_heads.evaluation.measure import Items, Measure
from featstore_heads.evaluation.summary import (
    Metrics,
    Table,
    Tested,
    bootstrap_of,
    ensemble_gain,
    estimates,
    fold_items,
    pool,
    statistics,
)
from featstore_heads.settings import ENSEMBLE


@dataclass(frozen=True)
class Correlation(Statistic):
    """`size` is the number of patients."""

    def estimate(self) -> Estimate:
        """On Fisher's scale, and no narrower than for normal data."""
        value = float(np.clip(self.value, -1 + 1e-9, 1 - 1e-9))
        error = max(self.errors.std() / (1 - value**2), max(self.size - 3, 1e-2) ** -0.5)
        low, high = np.tanh(np.arctanh(value) + np.array([-Z, Z]) * error).tolist()
        low, high = min(low, self.value), max(high, self.value)
        return Estimate(value=self.value, low=low, high=high, folds=self.folds)


class Pearson(Measure):
    """It is 0 for predictions that do not vary."""

    name, title, chance, telling = "pearson", "Pearson's r", 0.0, 0.3

    def exact(self, targets: np.ndarray, scores: np.ndarray) -> float:
        return float(_correlations(targets, scores, np.ones((1, len(targets))))[0])

    def statistic(self, folds: Iterable[Items], bootstrap: Bootstrap) -> Statistic:
        values, resampled, weights, everyone = [], [], [], set[int]()
        for targets, scores, clusters in folds:
            times = bootstrap.draws[:, clusters].astype(float)
            values.append(self.exact(targets, scores))
            resampled.append(_correlations(targets, scores, times))
            weights.append(times.mean(axis=1) * (resampled[-1] != 0))
            everyone.update(clusters.tolist())
        found = bootstrap.statistic(values, np.array(resampled), np.array(weights), len(everyone))
        return Correlation(found.value, found.errors, found.size, found.folds)

    def weight(self, targets: np.ndarray) -> float:
        return len(targets) - 1 if len(targets) > 2 and np.ptp(targets) else 0

    def ideal_scores(self, targets: np.ndarray) -> np.ndarray:
        return targets


def _correlations(targets: np.ndarray, scores: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(B,), when item n is drawn `times[b, n]` times."""
    shares = times / np.maximum(times.sum(axis=1, keepdims=True), 1)
    x, y = ((own - own[0]) / (np.ptp(own) or 1) for own in (targets[:, 0], scores[:, 0]))
    xy, xx, yy = (
        shares @ (a * b) - (shares @ a) * (shares @ b) for a, b in ((x, y), (x, x), (y, y))
    )
    varying = np.minimum(xx, yy) > 1e-12
    return np.clip(xy / np.sqrt(np.where(varying, xx * yy, np.inf)), -1, 1)


class RegressionMetrics(Metrics):
    """The last two are the ensemble's by level, with each repeat's test folds pooled."""

    pearson: Table[Estimate]
    mean_absolute_error: dict[str, Estimate]
    r_squared: dict[str, Estimate]


def error_sizes(repeats: Iterable[Items], bootstrap: Bootstrap) -> tuple[Estimate, Estimate]:
    """The mean absolute error and R², with intervals on the scale of the error's logarithm."""
    from scipy.special import stdtrit

    absolute, unexplained = [], []
    for targets, scores, clusters in repeats:
        times = np.vstack([np.ones(len(clusters)), bootstrap.draws[:, clusters]])
        shares = times / times.sum(axis=1, keepdims=True)
        errors, centred = (scores - targets)[:, 0], targets[:, 0] - targets.mean()
        variance = np.maximum(shares @ centred**2 - (shares @ centred) ** 2, 1e-6 * centred.var())
        absolute.append(shares @ np.abs(errors))
        unexplained.append(shares @ errors**2 / variance)

    def estimate(values: np.ndarray, overlap: float) -> list[float]:
        quantile = stdtrit(max(bootstrap.draws.shape[1] - 1, 1), 0.975)
        reach = quantile * np.log(values[1:] + 1e-300).std() * overlap**0.5
        return (values[0] * np.exp(np.array([0, -1, 1]) * min(reach, 50))).tolist()

    # The size of an error is mostly the patient's own noise, which the folds do not share.
    error, least, most = estimate(np.mean(absolute, axis=0), (1 + bootstrap.overlap) / 2)
    share, best, worst = estimate(np.mean(unexplained, axis=0), bootstrap.overlap)
    return (
        Estimate(value=error, low=least, high=most, folds=[]),
        Estimate(value=1 - share, low=1 - worst, high=1 - best, folds=[]),
    )


def summarise(tested: Tested, seed: int) -> RegressionMetrics:
    bootstrap = bootstrap_of(tested, seed)
    table = statistics(tested, Pearson(), bootstrap)
    sizes = {
        level: error_sizes(fold_items(pool(tested), ENSEMBLE, level, bootstrap), bootstrap)
        for level in Pearson.levels
    }
    return RegressionMetrics(
        pearson=estimates(table),
        ensemble_gain=ensemble_gain(table),
        mean_absolute_error={level: own[0] for level, own in sizes.items()},
        r_squared={level: own[1] for level, own in sizes.items()},
    )
