"""From each scale's row predictions to a slide's ensemble."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from featstore_heads.settings import ENSEMBLE
from featstore_heads.trainers.interface import Prediction

_FALLBACK_SHARE = 0.05


@dataclass(frozen=True)
class Outcome:
    """Per scale and for the ensemble: (N, K) probabilities of `rows`, and the slide's (K,)."""

    rows: np.ndarray
    locations: dict[str, np.ndarray]
    pooled: dict[str, np.ndarray]

    @staticmethod
    def of(rows: np.ndarray, predictions: Mapping[str, Prediction]) -> "Outcome":
        """From each scale's prediction for `rows`."""
        locations = {scale: found.probabilities for scale, found in predictions.items()}
        pooled = {scale: _settled(found.pooled()) for scale, found in predictions.items()}
        return Outcome(
            rows,
            locations | {ENSEMBLE: mean(locations.values())},
            pooled | {ENSEMBLE: mean(pooled.values())},
        )

    @staticmethod
    def average(outcomes: Sequence["Outcome"]) -> "Outcome":
        """Of several folds' outcomes for the same rows."""
        names = outcomes[0].pooled
        return Outcome(
            outcomes[0].rows,
            {name: mean(outcome.locations[name] for outcome in outcomes) for name in names},
            {name: mean(outcome.pooled[name] for outcome in outcomes) for name in names},
        )


def _settled(probabilities: np.ndarray) -> np.ndarray:
    """Without the last bits, which depend on the number of rows and would rank equal slides."""
    fractions, exponents = np.frexp(probabilities)
    return np.ldexp((fractions * 2.0**40).round() / 2.0**40, exponents)


def mean(arrays: Iterable[np.ndarray]) -> np.ndarray:
    first, *rest = arrays
    return sum(rest, first) / (1 + len(rest))


def detected_rows(inside: np.ndarray) -> tuple[np.ndarray, bool]:
    """The rows that are more likely in the region than not, and whether there were any.

    Without any, the likeliest twentieth stands in, so that every slide gets a score.
    """
    if len(rows := np.flatnonzero(inside >= 0.5)):
        return rows, True
    likeliest = np.argsort(-inside, kind="stable")[: max(1, int(_FALLBACK_SHARE * len(inside)))]
    return np.sort(likeliest), False
