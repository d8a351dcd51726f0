"""Whether the site, the scan resolution or the tissue rule could explain a result by itself."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import model_serializer

from featstore.validated import Frozen
from featstore_heads.data.study import Subject, targets_of
from featstore_heads.evaluation.measure import Measure
from featstore_heads.evaluation.summary import Tested
from featstore_heads.outcomes import mean


class Stratum(Frozen):
    """One site, resolution or rule: its slides per class, and its AUC if it has every class."""

    name: str
    slides: list[int]
    measure: str
    value: float | None

    @model_serializer
    def _named_as_its_measure(self) -> dict[str, Any]:
        return {"name": self.name, "slides": self.slides, self.measure: self.value}


class Confounder(Frozen):
    """`alone` is the measure by slide of each stratum's mean target, with no features at all.

    `within` is the mean of the strata's values, each with the weight that the measure gives it.
    """

    strata: list[Stratum]
    alone: float
    within: float | None


def confounders(tested: Tested, measure: Measure, classes: int) -> dict[str, Confounder]:
    """For the site, the resolution and the tissue rule, where the slides differ in them."""
    subjects = list({case.subject.id: case.subject for cases in tested for case in cases}.values())
    ways = {
        "site": {subject.id: subject.site or "unknown" for subject in subjects},
        "resolution": _resolutions(subjects),
        "tissue rule": {subject.id: _tissue_rule(subject) for subject in subjects},
    }
    return {
        name: _measure(tested, subjects, strata, measure, classes)
        for name, strata in ways.items()
        if len(set(strata.values())) > 1
    }


def _tissue_rule(subject: Subject) -> str:
    sampling = subject.slide.sampling
    return f"rule {sampling.tissue_rule}" if sampling else "unknown"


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


def _measure(
    tested: Tested,
    subjects: Sequence[Subject],
    of: Mapping[str, str],
    measure: Measure,
    classes: int,
) -> Confounder:
    seen = defaultdict(list)
    for case in (case for cases in tested for case in cases):
        seen[case.subject.id].append(case.prediction)
    scores = np.stack([mean(seen[subject.id]) for subject in subjects])
    labels, targets = np.array([subject.label for subject in subjects]), targets_of(subjects)
    names, places = np.unique([of[subject.id] for subject in subjects], return_inverse=True)

    alone = []
    tests = [np.isin(list(seen), [case.subject.id for case in cases]) for cases in tested]
    for test in _stratified_folds(subjects, labels) if tests[0].all() else tests:
        if measure.is_defined(targets[test]):
            known = measure.ideal_scores(targets[~test])
            sums = np.zeros((len(names), known.shape[1]))
            np.add.at(sums, places[~test], known)
            sizes = np.bincount(places[~test], minlength=len(names))[:, None]
            means = (sums + known.mean(axis=0)) / (sizes + 1)
            alone.append(measure.exact(targets[test], means[places[test]]))

    strata, weights = [], []
    for place, name in enumerate(names.tolist()):
        own = places == place
        weights.append(measure.weight(targets[own]))
        value = measure.exact(targets[own], scores[own]) if weights[-1] else None
        slides = np.bincount(labels[own], minlength=classes).tolist()
        strata.append(Stratum(name=name, slides=slides, measure=measure.name, value=value))
    values = [stratum.value or 0 for stratum in strata]
    within = float(np.average(values, weights=weights)) if any(weights) else None
    return Confounder(strata=strata, alone=float(np.mean(alone or measure.chance)), within=within)
