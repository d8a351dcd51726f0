"""From each feature set's row predictions to a slide's ensemble."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from featstore_heads.data.selection import Selection, SetGroup
from featstore_heads.settings import ENSEMBLE
from featstore_heads.trainers.interface import Prediction, softmax

_FALLBACK_SHARE = 0.05


@dataclass(frozen=True)
class Outcome:
    """Per feature set and for the ensemble: (N, K) probabilities of `rows`, and the slide's (K,).

    Sets on different grids have an ensemble by slide only. Where a model has been scored with
    attention, `attention` has each set's (N,) weights, which sum to 1.
    """

    rows: Selection
    locations: Mapping[str, np.ndarray]
    pooled: dict[str, np.ndarray]
    attention: Mapping[str, np.ndarray] = field(default_factory=dict)

    def grid_mean(self, sets: SetGroup) -> np.ndarray:
        """(N, K): the mean over the feature sets of one grid."""
        return mean(self.locations[name] for name in sets)

    @staticmethod
    def of(rows: Selection, predictions: Mapping[str, Prediction]) -> "Outcome":
        """From each set's prediction for `rows`."""
        lazy = Outcome.on_demand(rows, predictions.__getitem__)
        logits = {name: found.attention for name, found in predictions.items()}
        attention = {name: softmax(own) for name, own in logits.items() if own is not None}
        return Outcome(rows, dict(lazy.locations), lazy.pooled, attention)

    @staticmethod
    def on_demand(rows: Selection, read: Callable[[str], Prediction]) -> "Outcome":
        """Keeps only the slide's probabilities, and calls `read` whenever the rows' are needed."""
        pooled = {name: _rounded(read(name).pooled()) for name in rows.sets}
        locations = _Locations(list(pooled), read, one_grid=len(rows.grids) == 1)
        return Outcome(rows, locations, pooled | {ENSEMBLE: mean(pooled.values())})

    @staticmethod
    def average(outcomes: Iterable["Outcome"]) -> "Outcome":
        """Of several folds' outcomes for the same rows. Holds one of them at a time."""
        rest = iter(outcomes)
        first, count = next(rest), 1
        locations, pooled, attention = first.locations, first.pooled, first.attention
        for outcome in rest:
            count += 1
            locations = {name: sums + outcome.locations[name] for name, sums in locations.items()}
            pooled = {name: sums + outcome.pooled[name] for name, sums in pooled.items()}
            attention = {name: sums + outcome.attention[name] for name, sums in attention.items()}
        if count == 1:
            return first
        totals = locations, pooled, attention
        means = ({name: v / count for name, v in sums.items()} for sums in totals)
        return Outcome(first.rows, *means)


@dataclass(frozen=True, eq=False)
class _Locations(Mapping[str, np.ndarray]):
    sets: Sequence[str]
    read: Callable[[str], Prediction]
    one_grid: bool

    def __getitem__(self, name: str) -> np.ndarray:
        if name == ENSEMBLE and self.one_grid:
            return mean(self[own] for own in self.sets)
        return self.read(name).probabilities

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter([*self.sets, ENSEMBLE] if self.one_grid else self.sets)

    def __len__(self) -> int:
        return len(self.sets) + self.one_grid


def _rounded(probabilities: np.ndarray) -> np.ndarray:
    """Without the last bits, which depend on the number of rows and would rank equal slides."""
    fractions, exponents = np.frexp(probabilities)
    return np.ldexp((fractions * 2.0**40).round() / 2.0**40, exponents)


def mean(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Holds one of the arrays at a time."""
    rest = iter(arrays)
    total, count = next(rest), 1
    for array in rest:
        total, count = total + array, count + 1
    return total / count


def detected_rows(inside: np.ndarray) -> tuple[np.ndarray, bool]:
    """The rows that are more likely in the region than not, and whether there were any.

    Without any, the likeliest 5% are used, so that every slide gets a score.
    """
    if len(rows := np.flatnonzero(inside >= 0.5)):
        return rows, True
    likeliest = np.argsort(-inside, kind="stable")[: max(1, int(_FALLBACK_SHARE * len(inside)))]
    return np.sort(likeliest), False
