"""How often the 95% intervals cover the truth, on simulated cohorts.

    python -m benchmarks.coverage [--cohorts 1000] [--seed 1] [--scenarios NAME ...]

A slide is a Gaussian vector: its class's mean, its patient's offset and noise of its own. A head is
linear, so its scores are Gaussian within each class and its true figures are known exactly. In a
cross-validation the heads are really trained, on the other folds, and the truth is the mean of
those heads' figures on the whole population.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from featstore_heads.evaluation.discrimination import Discrimination, Items, by_class
from featstore_heads.evaluation.intervals import Bootstrap, Estimate
from featstore_heads.metrics import evaluated_classes

TARGET = 0.92
_DIM = 20
_QUANTILES = ndtri((np.arange(200) + 0.5) / 200)


@dataclass(frozen=True)
class Scenario:
    """`patients` per class. `separation` is the distance between class means, in deviations.

    A patient has 1 to `slides` slides, which share 70% of their variance. The last class's
    deviation is `spread`. One fold is an external set, scored by a head trained on another cohort.
    """

    patients: tuple[int, ...]
    separation: float
    folds: int = 1
    slides: int = 1
    spread: float = 1.0
    repeats: int = 1


TUNING = {
    "rare, external": Scenario((150, 10), 1.8),
    "rare and wide, external": Scenario((200, 15), 1.3, spread=1.3),
    "slides, external": Scenario((30, 20), 1.6, slides=4),
    "rare, 5 folds": Scenario((150, 10), 2.0, 5),
    "slides, 5 folds": Scenario((50, 30), 1.6, 5, slides=4),
    "five, 5 folds": Scenario((80, 40, 30, 15, 6), 2.2, 5),
    "high, external": Scenario((60, 30), 3.6, spread=1.4),
    "high, 5 folds": Scenario((100, 30), 3.5, 5),
    "null, 5 folds": Scenario((100, 100), 0.0, 5),
}
"""The constants of the intervals were chosen on these, with seed 0."""

SCENARIOS = {
    "Balanced, external": Scenario((90, 110), 1.4),
    "Rare positives, external": Scenario((240, 12), 1.7, spread=1.2),
    "Several slides a patient, external": Scenario((45, 25), 1.9, slides=6),
    "Five classes, external": Scenario((70, 50, 25, 12, 8), 2.0),
    "High AUC, external": Scenario((80, 29), 3.9, spread=1.3),
    "Rare positives, 5 folds": Scenario((280, 14), 1.9, 5),
    "Several slides a patient, 5 folds": Scenario((70, 35), 1.5, 5, slides=5),
    "Five classes, 5 folds": Scenario((120, 50, 40, 20, 7), 2.0, 5),
    "High AUC, 5 folds": Scenario((120, 29), 3.8, 5, spread=1.2),
    "Weak signal, 3 × 4 folds": Scenario((60, 40), 0.9, 4, repeats=3),
    "No signal, 5 folds": Scenario((90, 60), 0.0, 5),
}


class Population:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.classes = scenario, len(scenario.patients)
        self.means = np.eye(self.classes, _DIM) * scenario.separation / 2**0.5
        self.spreads = np.r_[np.ones(self.classes - 1), scenario.spread]
        self.shares = np.array(scenario.patients) / sum(scenario.patients)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each slide's patient, label and vector."""
        labels = np.repeat(np.arange(self.classes), self.scenario.patients)
        slides = rng.integers(self.scenario.slides, size=len(labels)) + 1
        patients = np.repeat(np.arange(len(labels)), slides)
        noise = 0.7**0.5 * rng.normal(size=(len(labels), _DIM))[patients]
        noise += 0.3**0.5 * rng.normal(size=noise.shape)
        labels = labels[patients]
        return patients, labels, self.means[labels] + noise * self.spreads[labels, None]

    def fit(self, labels: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """(K, D) unit vectors, from the mean of the class means to each one."""
        means = np.stack([vectors[labels == k].mean(axis=0) for k in range(self.classes)])
        head = means - means.mean(axis=0)
        return head / np.linalg.norm(head, axis=1, keepdims=True)

    def above(self, head: np.ndarray, k: int, thresholds: np.ndarray) -> np.ndarray:
        """(K, T) shares of each class whose score for class `k` passes each threshold."""
        return ndtr(((self.means @ head[k])[:, None] - thresholds) / self.spreads[:, None])

    def truth(self, heads: list[np.ndarray], k: int) -> tuple[float, float]:
        """The AUC and average precision of class `k`, if each slide gets one of the `heads`."""
        scores = np.ravel([self.means[k] @ h[k] + self.spreads[k] * _QUANTILES for h in heads])
        passed = np.mean([self.above(h, k, scores) for h in heads], axis=0) * self.shares[:, None]
        false = passed.sum(axis=0) - passed[k]
        return 1 - false.mean() / (1 - self.shares[k]), (passed[k] / passed.sum(axis=0)).mean()


def trial(world: Population, rng: np.random.Generator) -> Iterator[tuple[str, Estimate, float]]:
    """Each figure of one cohort, with its truth."""
    scenario, count = world.scenario, world.scenario.folds
    patients, labels, vectors = world.draw(rng)
    if count == 1:
        tests, heads = [np.ones(len(labels), bool)], [world.fit(*world.draw(rng)[1:])]
    else:  # as in `train`: stratified, and the fold after the test fold is kept for validation
        tests, heads = [], []
        for _ in range(scenario.repeats):
            order = np.repeat(np.arange(world.classes), scenario.patients)
            folds = np.argsort(np.argsort(order + rng.random(len(order))))[patients] % count
            for fold in range(count):
                train = (folds != fold) & (folds != (fold + 1) % count)
                tests.append(folds == fold)
                heads.append(world.fit(labels[train], vectors[train]))
    names = [str(patient) for patient in patients]
    bootstrap = Bootstrap(names, int(rng.integers(2**31)), cross_validated=count > 1)
    clusters, classes = bootstrap.numbers(names), list(evaluated_classes(world.classes))

    def tested(own: list[np.ndarray]) -> list[Items]:
        pairs = zip(tests, own, strict=True)
        return [Items(labels[t], vectors[t] @ head.T, clusters[t]) for t, head in pairs]

    def truths(own: list[np.ndarray]) -> np.ndarray:
        return np.mean([[world.truth([head], k) for k in classes] for head in own], axis=0)

    items, true = tested(heads), truths(heads)
    per_class = by_class(items, bootstrap)
    found = Discrimination.mean(per_class.values())
    yield "AUC", found.auc.estimate(), true[:, 0].mean()
    yield "Average precision", found.average_precision.estimate(), true[:, 1].mean()
    if world.classes > 2:
        rarest = per_class[classes[-1]]
        yield "Rarest class's AUC", rarest.auc.estimate(), true[-1, 0]
        yield "Rarest class's precision", rarest.average_precision.estimate(), true[-1, 1]
    if count > 1:
        starts = range(0, len(heads), count)
        joined = [
            Items(*map(np.concatenate, zip(*items[s : s + count], strict=True))) for s in starts
        ]
        pooled = Discrimination.mean(by_class(joined, bootstrap).values())
        mixed = np.mean([world.truth(heads[s : s + count], k) for s in starts for k in classes], 0)
        yield "Pooled AUC", pooled.auc.estimate(), mixed[0]
        yield "Pooled average precision", pooled.average_precision.estimate(), mixed[1]

    rivals = [head * (np.arange(_DIM) % 3 != 1) for head in heads]  # blind to a third of the vector
    rivals = [head / np.linalg.norm(head, axis=1, keepdims=True) for head in rivals]
    rival = Discrimination.mean(by_class(tested(rivals), bootstrap).values())
    yield "Difference", found.auc.minus(rival.auc).gain, (true - truths(rivals))[:, 0].mean()

    last, every = world.classes - 1, Items(*map(np.concatenate, zip(*items, strict=True)))
    passing = np.mean([world.above(head, last, np.zeros(1))[:, 0] for head in heads], axis=0)
    for name, k, share in (("Sensitivity", last, passing[-1]), ("Specificity", 0, 1 - passing[0])):
        own = every.targets == k
        hits = (every.scores[own, last] > 0) == (k == last)
        yield name, bootstrap.share(hits, every.clusters[own]).estimate(), share


def measure(scenario: Scenario, cohorts: int, seed: int) -> dict[str, dict[str, float]]:
    """Per figure: its coverage, its mean width, and the `needed` width.

    That is the width of the range which holds 95% of the estimate's real errors.
    """
    world, rng = Population(scenario), np.random.default_rng([seed, *scenario.patients])
    seen = defaultdict(list)
    for _ in range(cohorts):
        for name, found, truth in trial(world, rng):
            seen[name].append((found.low, found.value, found.high, truth))
    figures = {}
    for name, rows in seen.items():
        low, value, high, truth = np.transpose(rows)
        figures[name] = {
            "truth": truth.mean(),
            "bias": (value - truth).mean(),
            "coverage": ((low <= truth) & (truth <= high)).mean(),
            "width": (high - low).mean(),
            "needed": np.ptp(np.percentile(value - truth, [2.5, 97.5])),
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cohorts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scenarios", nargs="+", choices=[*SCENARIOS, *TUNING], default=SCENARIOS)
    options = parser.parse_args()
    lowest = 1.0
    for name in options.scenarios:
        print(name, flush=True)
        figures = measure((SCENARIOS | TUNING)[name], options.cohorts, options.seed)
        for figure, found in figures.items():
            print(f"  {figure:26}" + "  ".join(f"{key} {n:6.3f}" for key, n in found.items()))
            lowest = min(lowest, found["coverage"])
    print(f"The lowest coverage is {lowest:.1%}; the target is {TARGET:.0%}.")
    raise SystemExit(int(lowest < TARGET))


if __name__ == "__main__":
    main()
