"""Negative log-likelihoods of many linear models at once, with their gradients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Loss(ABC):
    """`targets` are those of N patients, as `targets_of` gives them."""

    targets: np.ndarray

    @property
    def outputs(self) -> int:
        return 1

    @property
    def has_intercept(self) -> bool:
        return True

    @property
    @abstractmethod
    def curvature(self) -> float:
        """About the second derivative of one patient's loss, for a model that knows nothing."""

    @property
    @abstractmethod
    def order(self) -> np.ndarray:
        """The patients in an order in which dealing them out gives stratified folds."""

    @abstractmethod
    def __call__(self, scores: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (M,) losses of M models, and their gradients in the (M, K, N) scores.

        `used` is (M, N): 1 for the patients that a model is fitted to, and 0 for the others.
        """


class CoxLoss(Loss):
    """Cox's partial likelihood, with Breslow's rule for tied times."""

    @property
    def has_intercept(self) -> bool:
        return False

    @property
    def curvature(self) -> float:
        return float(self.targets[:, 1].mean())

    @property
    def order(self) -> np.ndarray:
        return np.lexsort(self.targets.T)

    def __call__(self, scores: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.targets[:, 0])
        times, events = self.targets[order].T
        first, after = (np.searchsorted(times, times, side) for side in ("left", "right"))
        logs, used = scores[:, 0, order], used[:, order]
        logs = logs - logs.max(axis=1, keepdims=True)
        hazards, events = np.exp(logs) * used, events * used
        at_risk = hazards[:, ::-1].cumsum(axis=1)[:, ::-1][:, first] + 1e-300
        gradient = np.empty_like(scores)
        gradient[:, 0, order] = hazards * (events / at_risk).cumsum(axis=1)[:, after - 1] - events
        return (events * (np.log(at_risk) - logs)).sum(axis=1), gradient


@dataclass(frozen=True, eq=False)
class CrossEntropy(Loss):
    """Of a softmax over the `classes`."""

    classes: int

    @property
    def outputs(self) -> int:
        return self.classes

    @property
    def curvature(self) -> float:
        shares = np.bincount(self.targets) / len(self.targets)
        return float(1 - shares @ shares) / (self.classes - 1)

    @property
    def order(self) -> np.ndarray:
        return np.argsort(self.targets, kind="stable")

    def __call__(self, scores: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        truth = np.eye(self.classes)[self.targets].T
        gradient = (np.exp(logs) - truth) * used[:, None]
        return -((logs * truth).sum(axis=1) * used).sum(axis=1), gradient


class SquaredError(Loss):
    """Half the squared error, of (N, K) targets."""

    @property
    def outputs(self) -> int:
        return self.targets.shape[1]

    @property
    def curvature(self) -> float:
        return 1.0

    @property
    def order(self) -> np.ndarray:
        return np.lexsort(self.targets.T)

    def __call__(self, scores: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = (scores - self.targets.T) * used[:, None]
        return (errors**2).sum(axis=(1, 2)) / 2, errors
