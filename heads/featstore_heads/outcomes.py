"""From each scale's row predictions to a slide's ensemble."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from featstore_heads.settings import ENSEMBLE
from featstore_heads.trainers.interface import Prediction

_FALLBACK_SHARE = 0.05


@dataclass(frozen=True)
class Outcome:
    """Per scale and for the ensemble: (N, K) probabilities of `rows`, and the slide's (K,)."""

    rows: np.ndarray
    locations: Mapping[str, np.ndarray]
    pooled: dict[str, np.ndarray]

    @staticmethod
    def of(rows: np.ndarray, predictions: Mapping[str, Prediction]) -> "Outcome":
        """From each scale's prediction for `rows`."""
        lazy = Outcome.on_demand(rows, list(predictions), predictions.__getitem__)
        return Outcome(rows, dict(lazy.locations), lazy.pooled)

    @staticmethod
    def on_demand(
        rows: np.ndarray, scales: Sequence[str], read: Callable[[str], Prediction]
    ) -> "Outcome":
        """Keeps only the slide's probabilities, and calls `read` whenever the rows' are needed."""
        pooled = {scale: _rounded(read(scale).pooled()) for scale in scales}
        return Outcome(rows, _Locations(scales, read), pooled | {ENSEMBLE: mean(pooled.values())})

    @staticmethod
    def average(outcomes: Sequence["Outcome"]) -> "Outcome":
        """Of several folds' outcomes for the same rows."""
        if len(outcomes) == 1:
            return outcomes[0]
        names = outcomes[0].pooled
        return Outcome(
            outcomes[0].rows,
            {name: mean(outcome.locations[name] for outcome in outcomes) for name in names},
            {name: mean(outcome.pooled[name] for outcome in outcomes) for name in names},
        )


@dataclass(frozen=True, eq=False)
class _Locations(Mapping[str, np.ndarray]):
    scales: Sequence[str]
    read: Callable[[str], Prediction]

    def __getitem__(self, name: str) -> np.ndarray:
        if name == ENSEMBLE:
            return mean(self[scale] for scale in self.scales)
        return self.read(name).probabilities

    def __iter__(self) -> Iterator[str]:
        return iter([*self.scales, ENSEMBLE])

    def __len__(self) -> int:
        return len(self.scales) + 1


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
