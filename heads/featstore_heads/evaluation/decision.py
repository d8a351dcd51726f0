"""From a slide's probability to a calibrated risk and a predicted class.

In NumPy, because importing `sklearn.linear_model` takes 0.8 s, 25% of a linear head's `train`.
"""

import numpy as np

from featstore.validated import Frozen
from featstore_heads.metrics import Ranking


class Decision(Frozen):
    """Platt scaling per class, and with two classes a threshold on the positive's probability.

    For a risk or a measurement there is no scaling. `threshold` is then the median of the
    held-out scores, and `spread` their standard deviation.
    """

    slopes: list[float]
    offsets: list[float]
    threshold: float | None
    spread: float | None = None

    def call(self, probabilities: np.ndarray) -> int:
        """The class of a slide with (K,) probabilities."""
        if self.threshold is None:
            return int(probabilities.argmax())
        return int(probabilities[1] >= self.threshold)

    def calibrate(self, probabilities: np.ndarray) -> np.ndarray:
        """(K,) probabilities for a cohort with the class shares of the training cohort."""
        risks = _sigmoid(_logit(probabilities) * self.slopes + self.offsets)
        return risks / risks.sum()


def fit_decision(labels: np.ndarray, probabilities: np.ndarray) -> Decision:
    """From the labels and (N, K) probabilities of validation slides."""
    classes = probabilities.shape[1]
    lines = [platt(labels == k, _logit(probabilities[:, k])) for k in range(classes)]
    return Decision(
        slopes=[slope for slope, _ in lines],
        offsets=[offset for _, offset in lines],
        threshold=youden(labels == 1, probabilities[:, 1]) if classes == 2 else None,
    )


def youden(positive: np.ndarray, scores: np.ndarray) -> float:
    """The threshold with the greatest sensitivity plus specificity, midway to the next score."""
    ranking = Ranking(positive, scores)
    false, true = ranking.rates()
    best = int((true - false).argmax())
    return float(ranking.thresholds[best : best + 2].mean())


def platt(positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The slope and offset of a logistic fit. The slope is never negative, so ranks never flip."""
    ones, zeros = positive.sum(), (~positive).sum()
    targets = np.where(positive, (ones + 1) / (ones + 2), 1 / (zeros + 2))  # finite if separable
    flat = np.array([0.0, _logit(targets.mean())])
    center, spread = scores.mean(), max(scores.std(), 1e-9)
    design = np.stack([(scores - center) / spread, np.ones(len(scores))], axis=1)

    def loss(line: np.ndarray) -> float:
        logits = design @ line
        return float((np.logaddexp(0, logits) - targets * logits).sum())

    line = flat
    for _ in range(50):
        risks = _sigmoid(design @ line)
        curvature = (design.T * risks * (1 - risks)) @ design + 1e-9 * np.eye(2)
        step = np.linalg.solve(curvature, design.T @ (risks - targets))
        while loss(line - step) > loss(line) and np.abs(step).max() > 1e-9:
            step /= 2
        line = line - step
        if np.abs(step).max() < 1e-8:
            break
    slope, offset = line if line[0] > 0 else flat
    return float(slope / spread), float(offset - slope * center / spread)


def _logit(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return np.log(clipped / (1 - clipped))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
