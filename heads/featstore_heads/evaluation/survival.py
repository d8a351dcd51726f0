"""Concordance, and the survival of the high and low risk groups.

In NumPy, because lifelines and scikit-survival would be large dependencies for four formulas.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from featstore.validated import Frozen
from featstore_heads.evaluation.intervals import Bootstrap, Estimate, Statistic, Z, two_sided
from featstore_heads.evaluation.measure import Items, Measure
from featstore_heads.evaluation.summary import (
    Metrics,
    Table,
    Tested,
    bootstrap_of,
    by_patient,
    ensemble_gain,
    estimates,
    statistics,
)

_PAIRS_AT_ONCE = 2**22


class Concordance(Measure):
    """Harrell's C: of the pairs whose order of events is known, the share ranked in it."""

    name, title, chance, telling = "c_index", "concordance", 0.5, 0.6

    def exact(self, targets: np.ndarray, scores: np.ndarray) -> float:
        right, pairs = _pair_counts(targets, scores[:, 0], np.ones((1, len(targets))))
        return float(right[0] / pairs[0])

    def statistic(self, folds: Iterable[Items], bootstrap: Bootstrap) -> Statistic:
        values, resampled, weights, events, everyone = [], [], [], set[int](), set[int]()
        for targets, scores, clusters in folds:
            times = np.vstack([np.ones(len(clusters)), bootstrap.draws[:, clusters]])
            right, pairs = _pair_counts(targets, scores[:, 0], times)
            shares = right / np.maximum(pairs, 1)
            values.append(float(shares[0]))
            resampled.append(shares[1:])
            weights.append(pairs[1:] / pairs[0])
            events.update(clusters[targets[:, 1] > 0].tolist())
            everyone.update(clusters.tolist())
        size = min(2 * len(events), len(everyone))
        return bootstrap.statistic(values, np.array(resampled), np.array(weights), size)

    def weight(self, targets: np.ndarray) -> float:
        return float(sum(comparable.sum() for _, comparable in _comparable(targets)))

    def ideal_scores(self, targets: np.ndarray) -> np.ndarray:
        """Martingale residuals: the event, less the cumulative hazard at its time."""
        times, at_risk, events = risk_table(targets)
        hazard = np.r_[0, np.cumsum(events / at_risk)]
        return targets[:, 1:] - hazard[np.searchsorted(times, targets[:, :1], "right")]


def _comparable(targets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the events at a time, and for each, who is known to have lasted longer."""
    times, events = targets.T
    blocks = 1 + int(events.sum()) * len(times) // _PAIRS_AT_ONCE
    for first in np.array_split(np.flatnonzero(events), blocks):
        own = times[first, None]
        yield first, (times > own) | ((times == own) & (events == 0))


def _pair_counts(targets: np.ndarray, risks: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(2, B) concordant and comparable pairs, when item n is drawn `times[b, n]` times."""
    counts = np.zeros((2, len(times)))
    for first, comparable in _comparable(targets):
        concordant = comparable * (np.sign(risks[first, None] - risks) + 1) / 2
        for total, pairs in zip(counts, (concordant, comparable), strict=True):
            total += ((times @ pairs.T) * times[:, first]).sum(axis=1)
    return counts


def risk_table(targets: np.ndarray, at: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """The times of events, or those in `at`, and how many were at risk and had an event at each."""
    ends, events = np.sort(targets[:, 0]), np.sort(targets[targets[:, 1] > 0, 0])
    times = np.unique(events) if at is None else at
    happened = np.searchsorted(events, times, "right") - np.searchsorted(events, times)
    return times, len(ends) - np.searchsorted(ends, times), happened


class KaplanMeier(NamedTuple):
    """The share without an event from each of the `times` on, and its pointwise 95% interval."""

    times: np.ndarray
    survival: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def median(self) -> float | None:
        reached = self.times[self.survival <= 0.5 + 1e-12]
        return float(reached[0]) if len(reached) else None


def kaplan_meier(targets: np.ndarray) -> KaplanMeier:
    """The interval is Greenwood's, on the log-minus-log scale."""
    times, at_risk, events = risk_table(targets)
    survival = np.cumprod(1 - events / at_risk)
    error = np.sqrt(np.cumsum(events / (at_risk * np.maximum(at_risk - events, 1))))
    reach = np.exp(Z * error / -np.log(np.maximum(survival, 1e-300)))
    return KaplanMeier(times, survival, survival**reach, survival ** (1 / reach))


def log_rank(targets: np.ndarray, high: np.ndarray) -> float:
    """The z statistic, which is positive if the `high` group has more events than expected."""
    times, at_risk, events = risk_table(targets)
    _, own_at_risk, own_events = risk_table(targets[high], times)
    share, ties = own_at_risk / at_risk, (at_risk - events) / np.maximum(at_risk - 1, 1)
    variance = (events * share * (1 - share) * ties).sum()
    return float((own_events - events * share).sum() / np.sqrt(variance)) if variance else 0.0


def log_hazard_ratio(targets: np.ndarray, high: np.ndarray) -> tuple[float, float] | None:
    """Of the `high` group in Cox's model, with Efron's rule for ties, and its standard error.

    There is none if one group has no event while the other is at risk.
    """
    from scipy.optimize import brentq
    from scipy.special import expit

    times, _, events = risk_table(targets)
    # Each of d tied events sees a further 1/d of them gone from those at risk.
    step = np.repeat(np.arange(len(times)), events)
    gone = (np.arange(len(step)) - np.searchsorted(step, step)) / events[step]
    tables = (risk_table(targets[group], times) for group in (high, ~high))
    with np.errstate(divide="ignore"):
        ours, theirs = (np.log(at_risk[step] - gone * own[step]) for _, at_risk, own in tables)

    def surplus(log_ratio: float) -> float:
        return float(targets[high, 1].sum() - expit(log_ratio + ours - theirs).sum())

    if not surplus(-15) > 0 > surplus(15):
        return None
    shares = expit((found := brentq(surplus, -15, 15)) + ours - theirs)
    return found, float((shares * (1 - shares)).sum() ** -0.5)


class RiskGroup(Frozen):
    """`median` is the time by which half have had the event, if they get that far."""

    patients: int
    events: int
    median: float | None


class SurvivalMetrics(Metrics):
    c_index: Table[Estimate]
    risk_groups: dict[str, RiskGroup]
    hazard_ratio: Estimate | None
    """Of the high risk group against the low, by patient."""
    log_rank_p: float


def risk_groups(tested: Tested) -> tuple[np.ndarray, np.ndarray]:
    """The patients' targets, and whether each is above the threshold of their fold."""
    targets, risks, cases = by_patient(tested)
    return targets, risks[:, 0] > np.array([case.decision.threshold for case in cases])


def summarise(tested: Tested, seed: int) -> SurvivalMetrics:
    bootstrap = bootstrap_of(tested, seed)
    table, (targets, high) = statistics(tested, Concordance(), bootstrap), risk_groups(tested)
    # Groups from a cross-validation vary more than the usual formulas allow, and patients who may
    # be one person count once.
    widening, ratio = (bootstrap.overlap * len(high) / bootstrap.draws.shape[1]) ** 0.5, None
    if found := log_hazard_ratio(targets, high):
        value, low, up = np.exp(found[0] + np.array([0, -Z, Z]) * found[1] * widening).tolist()
        ratio = Estimate(value=value, low=low, high=up, folds=[])
    return SurvivalMetrics(
        c_index=estimates(table),
        ensemble_gain=ensemble_gain(table),
        risk_groups={
            name: RiskGroup(
                patients=len(own), events=own[:, 1].sum(), median=kaplan_meier(own).median
            )
            for name, own in (("low", targets[~high]), ("high", targets[high]))
        },
        hazard_ratio=ratio,
        log_rank_p=two_sided(log_rank(targets, high) / widening),
    )
