"""95% intervals for any measure between 0 and 1, from a cluster bootstrap.

The bootstrap gives only a variance. Its percentiles would have no width at a perfect score, and
would miss an estimate that resampling biases, such as the average precision of a rare class.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from featstore.validated import Frozen

RESAMPLES = 500
FOLD_OVERLAP = 1.75
"""Multiplies the variance of a cross-validation, where each fold trains on the others' test slides.

Their errors are thus correlated, which resampling with fixed heads cannot see. The true factor
runs from 1, for heads that hardly depend on their training set, to 2, for heads that fit noise.
"""

Z = NormalDist().inv_cdf(0.975)
_PSEUDO_ERRORS = 0.5
_PSEUDO_DISAGREEMENT = 0.7


def two_sided(z: float) -> float:
    """The p-value of a standard normal statistic."""
    return math.erfc(abs(z) / math.sqrt(2))


class Estimate(Frozen):
    """A value with its 95% interval. For a mean over folds, `folds` has each one's value."""

    value: float
    low: float
    high: float
    folds: list[float]


class Difference(Frozen):
    """One measure less another on the same patients, with a two-sided p-value."""

    gain: Estimate
    p: float


@dataclass(frozen=True)
class Statistic:
    """A measure's `value`, and its (B,) `errors`: how far each resample moves it.

    `size` is the number of trials that a perfect score is worth, such as the positive patients
    for a sensitivity. `optimism` is a known upward bias, by which the interval reaches lower.
    """

    value: float
    errors: np.ndarray
    size: float
    folds: list[float] = field(default_factory=list)
    optimism: float = 0.0

    @staticmethod
    def mean(parts: Sequence["Statistic"]) -> "Statistic":
        """Of several classes' statistics, each counting equally."""
        return Statistic(
            float(np.mean([part.value for part in parts])),
            np.mean([part.errors for part in parts], axis=0),
            len(parts) ** 2 / sum(1 / part.size for part in parts),
            np.mean([part.folds for part in parts], axis=0).tolist(),
            float(np.mean([part.optimism for part in parts])),
        )

    def estimate(self) -> Estimate:
        low = min(self._wilson(self.value - self.optimism)[0], self.value)
        high = max(self._wilson(self.value)[1], self.value)
        return Estimate(value=self.value, low=low, high=high, folds=self.folds)

    def _wilson(self, value: float) -> list[float]:
        """Wilson's score interval, at the effective sample size that the variance implies."""
        # Half an error is added to both sides of the ratio, which is otherwise 0/0 at a
        # perfect score and unstable near it. For independent trials the ratio is still `size`.
        spread, added = max(value * (1 - value), 0), _PSEUDO_ERRORS / self.size
        effective = (spread + added) / (self.errors.var() + added / self.size)
        pull = Z**2 / effective
        half = np.sqrt(pull * spread + pull**2 / 4)
        return np.clip((value + pull / 2 + np.array([-half, half])) / (1 + pull), 0, 1).tolist()

    def minus(self, other: "Statistic") -> Difference:
        """A normal interval and test. Two perfect scores still leave room for a difference."""
        gain = self.value - other.value
        floor = _PSEUDO_DISAGREEMENT / min(self.size, other.size)
        error = float(np.sqrt((self.errors - other.errors).var() + floor**2))
        low, high = max(gain - Z * error, -1), min(gain + Z * error, 1)
        return Difference(
            gain=Estimate(value=gain, low=low, high=high, folds=[]),
            p=two_sided(gain / error),
        )


class Bootstrap:
    """One set of resamples of the clusters. Statistics that share it can be subtracted."""

    def __init__(self, clusters: Iterable[str], seed: int, *, cross_validated: bool) -> None:
        self._numbers = {name: number for number, name in enumerate(sorted(set(clusters)))}
        self.overlap = FOLD_OVERLAP if cross_validated else 1.0
        count = len(self._numbers)
        drawn = np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))
        self.draws = np.array([np.bincount(own, minlength=count) for own in drawn], np.float32)
        """(B, C) times that each resample holds each cluster."""

    def numbers(self, clusters: Iterable[str]) -> np.ndarray:
        """The columns of `draws` for these clusters."""
        return np.array([self._numbers[name] for name in clusters])

    def statistic(
        self, values: Sequence[float], resampled: np.ndarray, weights: np.ndarray, size: float
    ) -> Statistic:
        """The mean of F folds' `values`, from their (F, B) values in each resample.

        `weights` is how much of each fold a resample holds: 1 on average, and 0 where the measure
        is undefined. Without them, a fold with one positive patient would seem to have no error.
        """
        value, total = float(np.mean(values)), weights.sum(axis=0)
        moved = (np.nan_to_num(resampled - value) * weights).sum(axis=0)
        errors = np.divide(moved, total, out=np.zeros(len(total)), where=total > 0)
        return Statistic(value, errors * self.overlap**0.5, size, list(values))

    def share(self, hits: np.ndarray, clusters: np.ndarray) -> Statistic:
        """The share of (N,) booleans that are true. `clusters` are their columns of `draws`."""
        value, times = float(hits.mean()), self.draws[:, clusters]
        errors = times @ (hits - value) / np.maximum(times.sum(axis=1), 1)
        overlap = (1 + self.overlap) / 2  # only one class's slides are shared, not both
        return Statistic(value, errors * overlap**0.5, len(set(clusters)))
