"""Every figure that is reported for a set of held-out predictions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featstore.validated import Frozen
from featstore_heads import metrics
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.decision import Decision
from featstore_heads.outcomes import Outcome
from featstore_heads.settings import ENSEMBLE

LEVELS = ("patch", "slide", "patient")


@dataclass(frozen=True)
class Case:
    """A slide as one fold saw it in testing, with a decision that its label had no part in."""

    subject: Subject
    outcome: Outcome
    decision: Decision

    @property
    def probabilities(self) -> np.ndarray:
        return self.outcome.pooled[ENSEMBLE]


Tested = Sequence[Sequence[Case]]
"""The cases of each fold."""


class Estimate(Frozen):
    """A value with its 95% bootstrap interval. For a mean over folds, `folds` has each one's."""

    value: float
    low: float
    high: float
    folds: list[float]

    @classmethod
    def of(cls, value: float, resampled: np.ndarray, folds: Sequence[float] = ()) -> "Estimate":
        low, high = metrics.interval(resampled)
        return cls(value=value, low=low, high=high, folds=list(folds))


class Difference(Frozen):
    """The ensemble's AUC less one scale's, on the same resampled patients."""

    gain: Estimate
    p: float


class Metrics(Frozen):
    """Tables are by scale or ensemble, then by level. `recall` is per class, for the calls."""

    auc: dict[str, dict[str, Estimate]]
    average_precision: dict[str, dict[str, Estimate]]
    ensemble_gain: dict[str, dict[str, Difference]]
    recall: list[Estimate]
    confusion: list[list[float]]
    """Slides by label, then by call. With repeats, the mean count."""
    brier: dict[str, float]


class Bootstrap:
    """One set of resamplings of the patients, for all scales, levels and folds.

    Patients are drawn within their class, so that no resampling lacks one.
    """

    def __init__(self, tested: Tested, seed: int) -> None:
        subjects = [case.subject for cases in tested for case in cases]
        self._numbers = {p: n for n, p in enumerate(sorted({s.cluster for s in subjects}))}
        sizes = np.bincount([subject.label for subject in subjects])
        strata = np.zeros(len(self._numbers), int)
        for subject in sorted(subjects, key=lambda s: (-sizes[s.label], s.label)):
            strata[self._numbers[subject.cluster]] = subject.label  # the rarest class comes last
        self.draws = metrics.draw_patients(strata, np.random.default_rng(seed))

    def patients(self, cases: Sequence[Case]) -> np.ndarray:
        return np.array([self._numbers[case.subject.cluster] for case in cases])

    def measure(
        self, tested: Tested, column: str, level: str, measures: Sequence[metrics.Measure]
    ) -> list[tuple[Estimate, np.ndarray]]:
        """For each measure: its mean over the folds, and that mean under each resampling."""
        exact, resampled = [], []
        for cases in tested:
            labels, scores, owners = items(cases, column, level)
            patients = self.patients(cases)[owners]
            classes = metrics.judged_classes(scores.shape[1])
            rankings = [metrics.Ranking(labels == k, scores[:, k]) for k in classes]
            rankings = [ranking for ranking in rankings if ranking.positives.any()]
            counts = [ranking.resampled(patients, self.draws) for ranking in rankings]
            exact.append([np.mean([r.exact(measure) for r in rankings]) for measure in measures])
            resampled.append(
                [metrics.mean_defined(np.array([m(*c) for c in counts])) for m in measures]
            )
        means = metrics.mean_defined(np.array(resampled))
        return [
            (Estimate.of(float(folds.mean()), mean, folds.tolist()), mean)
            for folds, mean in zip(np.transpose(exact), means, strict=True)
        ]


def items(cases: Sequence[Case], column: str, level: str) -> tuple[np.ndarray, ...]:
    """The labels and (N, K) probabilities of patches, slides or patients, and a case of each.

    A patient's probability is the mean over their slides that have one label.
    """
    labels = np.array([case.subject.label for case in cases])
    if level == "patch":
        rows = [case.outcome.locations[column] for case in cases]
        owners = np.repeat(np.arange(len(cases)), [len(found) for found in rows])
        return labels[owners], np.concatenate(rows), owners
    slides = np.stack([case.outcome.pooled[column] for case in cases])
    if level == "slide":
        return labels, slides, np.arange(len(cases))
    people = defaultdict(list)
    for index, case in enumerate(cases):
        people[case.subject.person, case.subject.label].append(index)
    owners = np.array([members[0] for members in people.values()])
    return labels[owners], np.stack([slides[m].mean(axis=0) for m in people.values()]), owners


def summarise(tested: Tested, seed: int) -> Metrics:
    bootstrap = Bootstrap(tested, seed)
    cases = [case for own in tested for case in own]
    columns = list(cases[0].outcome.pooled)
    several = len({case.subject.person for case in cases}) < len({c.subject.id for c in cases})
    measured: dict[tuple[str, str], list[tuple[Estimate, np.ndarray]]] = {}
    for column in columns:
        for level in LEVELS:
            both = [metrics.roc_area, metrics.precision_area]
            same_as_slide = level == "patient" and not several
            measured[column, level] = (
                measured[column, "slide"]
                if same_as_slide
                else bootstrap.measure(tested, column, level, both)
            )

    def gain(scale: str, level: str) -> Difference:
        (ours, our_draws), (theirs, their_draws) = (
            measured[c, level][0] for c in (ENSEMBLE, scale)
        )
        draws = our_draws - their_draws
        estimate = Estimate.of(ours.value - theirs.value, draws)
        return Difference(gain=estimate, p=metrics.two_sided_p(draws))

    scales = columns[:-1] if len(columns) > 2 else []
    labels = np.array([case.subject.label for case in cases])
    calls = np.array([case.decision.call(case.probabilities) for case in cases])
    classes = len(cases[0].probabilities)
    confusion = np.bincount(labels * classes + calls, minlength=classes**2).reshape(classes, -1)
    repeats = len(cases) / len({case.subject.id for case in cases})
    patients = bootstrap.patients(cases)
    return Metrics(
        auc={c: {level: measured[c, level][0][0] for level in LEVELS} for c in columns},
        average_precision={
            c: {level: measured[c, level][1][0] for level in LEVELS} for c in columns
        },
        ensemble_gain={s: {level: gain(s, level) for level in LEVELS} for s in scales},
        recall=[
            _share(calls[labels == k] == k, bootstrap.draws[:, patients[labels == k]])
            for k in np.unique(labels)
        ],
        confusion=(confusion / repeats).tolist(),
        brier={
            "raw": _brier(labels, np.stack([case.probabilities for case in cases])),
            "calibrated": _brier(labels, calibrated(cases)),
        },
    )


def calibrated(cases: Sequence[Case]) -> np.ndarray:
    return np.stack([case.decision.calibrate(case.probabilities) for case in cases])


def _share(hits: np.ndarray, times: np.ndarray) -> Estimate:
    drawn = times.sum(axis=1)
    return Estimate.of(float(hits.mean()), times[:, hits].sum(axis=1)[drawn > 0] / drawn[drawn > 0])


def _brier(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """With two classes the usual mean squared error; with more, its sum over the classes."""
    errors = (probabilities - np.eye(probabilities.shape[1])[labels]) ** 2
    return float(errors[:, metrics.judged_classes(errors.shape[1])].sum(axis=1).mean())
