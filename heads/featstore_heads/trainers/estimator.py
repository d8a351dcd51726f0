"""Any scikit-learn classifier as a head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from featstore_heads.data.bags import Bags
from featstore_heads.data.rows import widen
from featstore_heads.trainers.interface import Fit, Job, Prediction, Predictor, Tensors, softmax
from featstore_heads.trainers.linear import Linear


@dataclass(frozen=True)
class Estimator:
    """Fits a copy of `classifier` to a class-balanced sample of at most `rows` training rows.

    One whose logits are linear in the rows is saved as a linear head. Others would need a pickle,
    so they can score only in the process that trained them.
    """

    classifier: Any
    rows: int = 20_000

    @property
    def name(self) -> str:
        return f"scikit-learn {type(self.classifier).__name__}"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        rng = np.random.default_rng(job.seed)
        firsts = np.unique(train.labels, return_index=True)[1]  # so that no class can be missed
        numbers = train.draw(min(self.rows, train.sizes.sum()), rng)
        numbers = np.concatenate([numbers, *(train.draw_from(bag, 1, rng) for bag in firsts)])
        rows = widen(train.take(numbers))
        fitted = clone(self.classifier)
        unseeded = [
            name
            for name, value in fitted.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        fitted.set_params(**dict.fromkeys(unseeded, job.seed))
        fitted.fit(rows, train.labels[train.owners(numbers)])

        def predictor(rows: np.ndarray) -> Prediction:
            if hasattr(fitted, "predict_proba"):
                return Prediction(fitted.predict_proba(rows))
            if hasattr(fitted, "decision_function"):
                return Prediction(softmax(_logits(fitted, rows)))
            return Prediction(np.eye(train.classes)[fitted.predict(rows)])

        if hasattr(fitted, "decision_function"):
            tensors = _tangent(fitted, rows.mean(axis=0))
            unseen = widen(validation.take(validation.spread(512)))
            ours, theirs = self.load(tensors)(unseen), predictor(unseen)
            if np.allclose(ours.probabilities, theirs.probabilities, rtol=0, atol=1e-4):
                return Fit(tensors)
        return Fit({}, predictor=predictor)

    def load(self, tensors: Tensors) -> Predictor:
        return Linear().load(tensors)


def _logits(fitted: Any, rows: np.ndarray) -> np.ndarray:
    scores = fitted.decision_function(rows)
    return np.stack([-scores / 2, scores / 2], axis=1) if scores.ndim == 1 else scores


def _tangent(fitted: Any, center: np.ndarray) -> Tensors:
    """The linear head that agrees with the classifier at `center` and one step along each axis."""
    steps = np.concatenate([np.zeros((1, len(center))), np.eye(len(center))])
    logits = _logits(fitted, center + steps)
    weight = np.ascontiguousarray((logits[1:] - logits[0]).T, np.float32)
    return {"weight": weight, "bias": logits[0].astype(np.float32), "center": center}
