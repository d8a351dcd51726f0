"""Whether the site or the scan resolution could explain a result by itself."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from featstore.validated import Frozen
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.summary import Tested
from featstore_heads.metrics import auc
from featstore_heads.outcomes import mean


class Stratum(Frozen):
    """One site or resolution: its slides per class, and the slide AUC if it has every class."""

    name: str
    slides: list[int]
    auc: float | None


class Confounder(Frozen):
    """`alone` is the slide AUC of each stratum's class shares, with no features at all.

    `within` is the mean of the strata's AUCs, weighted by their positive-negative pairs.
    """

    strata: list[Stratum]
    alone: float
    within: float | None


def confounders(tested: Tested) -> dict[str, Confounder]:
    """For the site and the resolution, where the slides differ in them."""
    subjects = list({case.subject.id: case.subject for cases in tested for case in cases}.values())
    ways = {
        "site": {subject.id: subject.site or "unknown" for subject in subjects},
        "resolution": _resolutions(subjects),
    }
    return {
        name: _measure(tested, subjects, strata)
        for name, strata in ways.items()
        if len(set(strata.values())) > 1
    }


def _resolutions(subjects: Sequence[Subject]) -> dict[str, str]:
    """Resolutions that lie within 2% of the next count as one."""
    mpp = {s.id: math.sqrt(np.nan_to_num(s.slide.mpp).prod()) for s in subjects}
    values = np.unique(list(mpp.values()))
    names: dict[float, str] = {}
    for run in np.split(values, np.flatnonzero(values[1:] > 1.02 * values[:-1]) + 1):
        ends = dict.fromkeys(f"{value:.3g}" for value in (run[0], run[-1]))
        names |= dict.fromkeys(run.tolist(), f"{'–'.join(ends)} µm/px")
    return {slide: names[value] if value else "unknown" for slide, value in mpp.items()}


def _stratified_folds(subjects: Sequence[Subject], labels: np.ndarray) -> list[np.ndarray]:
    """Folds of one external test set, so that class shares are tested on other patients."""
    people = sorted({s.cluster: s.label for s in subjects}.items(), key=lambda item: item[::-1])
    count = min(5, *Counter(label for _, label in people).values())
    number = {person: place % count for place, (person, _) in enumerate(people)}
    folds = np.array([number[subject.cluster] for subject in subjects])
    tests = (folds == fold for fold in range(count))
    return [test for test in tests if not test.all() and set(labels[test]) == set(labels)]


def _measure(tested: Tested, subjects: Sequence[Subject], of: Mapping[str, str]) -> Confounder:
    seen = defaultdict(list)
    for case in (case for cases in tested for case in cases):
        seen[case.subject.id].append(case.probabilities)
    probabilities = np.stack([mean(seen[subject.id]) for subject in subjects])
    classes = probabilities.shape[1]
    labels = np.array([subject.label for subject in subjects])
    names, places = np.unique([of[subject.id] for subject in subjects], return_inverse=True)

    def counts(mask: np.ndarray) -> np.ndarray:
        cells = places[mask] * classes + labels[mask]
        return np.bincount(cells, minlength=len(names) * classes).reshape(-1, classes)

    alone = []
    tests = [np.isin(list(seen), [case.subject.id for case in cases]) for cases in tested]
    for test in _stratified_folds(subjects, labels) if tests[0].all() else tests:
        known = counts(~test)
        shares = (known + known.sum(axis=0) / known.sum()) / (known.sum(axis=1, keepdims=True) + 1)
        alone.append(auc(labels[test], shares[places[test]]))

    strata, weights = [], []
    for place, own in enumerate(counts(np.ones(len(labels), bool))):
        area = auc(labels[places == place], probabilities[places == place]) if own.all() else None
        strata.append(Stratum(name=str(names[place]), slides=own.tolist(), auc=area))
        weights.append(0 if area is None else own.sum() ** 2 - (own**2).sum())
    areas = [stratum.auc or 0 for stratum in strata]
    within = float(np.average(areas, weights=weights)) if any(weights) else None
    return Confounder(strata=strata, alone=float(np.mean(alone or 0.5)), within=within)
