"""What a task's predictions are judged by, such as the AUC."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from featstore_heads.evaluation.intervals import Bootstrap, Statistic


class Items(NamedTuple):
    """One fold's patches, slides or patients: their targets, (N, K) scores and (N,) clusters."""

    targets: np.ndarray
    scores: np.ndarray
    clusters: np.ndarray


class Measure(ABC):
    """Higher is better. Its methods take targets as `targets_of` gives them, and (N, K) scores."""

    name: ClassVar[str]
    """Its key in JSON, and its column in tables."""
    title: ClassVar[str]
    """As it is written within a sentence."""
    chance: ClassVar[float]
    telling: ClassVar[float]
    """A site or a scanner that reaches this by itself may explain a result."""
    levels: ClassVar[tuple[str, ...]] = ("slide", "patient")

    @abstractmethod
    def exact(self, targets: np.ndarray, scores: np.ndarray) -> float: ...

    @abstractmethod
    def statistic(self, folds: Iterable[Items], bootstrap: Bootstrap) -> Statistic:
        """The mean over the folds, under the bootstrap."""

    @abstractmethod
    def weight(self, targets: np.ndarray) -> float:
        """How much a group counts beside other groups. It is 0 if the group cannot be measured."""

    @abstractmethod
    def ideal_scores(self, targets: np.ndarray) -> np.ndarray:
        """(N, K) scores made from the targets, whose mean over a group predicts its members."""

    def is_defined(self, targets: np.ndarray) -> bool:
        return len(targets) > 1 and self.weight(targets) > 0
