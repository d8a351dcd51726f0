"""What a head has to provide."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import numpy as np

from featstore_heads.data.bags import Bags
from featstore_heads.data.rows import widen
from featstore_heads.data.summaries import summarise

Tensors = Mapping[str, np.ndarray]

_PIECE = 512


@dataclass(frozen=True)
class Prediction:
    """(N, K) class probabilities of N rows, and (N,) attention logits if the head has them.

    `slide` has the (K,) probabilities of all the rows together, from a `SlidePredictor`.
    """

    probabilities: np.ndarray
    attention: np.ndarray | None = None
    slide: np.ndarray | None = None

    def at(self, rows: np.ndarray | slice) -> "Prediction":
        attention = None if self.attention is None else self.attention[rows]
        return Prediction(self.probabilities[rows], attention)

    def pooled(self) -> np.ndarray:
        """(K,) for the slide: its own, the rows' mean, or their attention-pooled logits."""
        if self.slide is not None:
            return self.slide.astype(np.float64)
        if self.attention is None:
            return self.probabilities.mean(axis=0, dtype=np.float64)
        logits = np.log(np.maximum(self.probabilities, 1e-37), dtype=np.float64)
        return softmax(softmax(self.attention.astype(np.float64)) @ logits)

    @staticmethod
    def join(pieces: "list[Prediction]") -> "Prediction":
        attention = [piece.attention for piece in pieces if piece.attention is not None]
        return Prediction(
            np.concatenate([piece.probabilities for piece in pieces], dtype=np.float32),
            np.concatenate(attention, dtype=np.float32) if attention else None,
        )


Predictor = Callable[[np.ndarray], Prediction]
"""Takes (N, D) float32 rows. A row's prediction must not depend on the other rows."""


@dataclass(frozen=True)
class SlidePredictor:
    """A predictor of `rows`, whose slide is judged by its summary: see `slide_probabilities`."""

    rows: Predictor
    slide: np.ndarray

    def __call__(self, rows: np.ndarray) -> Prediction:
        return self.rows(rows)


@dataclass(frozen=True)
class InnerFits:
    """What sets the threshold of a head that has learnt from its validation slides too.

    `held_out` is (B, K), for the training and then the validation bags, each from a fit without
    that slide. `validation` is the slide model that was fitted without the validation bags.
    """

    held_out: np.ndarray
    validation: np.ndarray


@dataclass(frozen=True)
class Curve:
    """How the validation fold chose among settings or stopping points."""

    x_label: str
    y_label: str
    x: list[float]
    validation: list[float]
    chosen: int
    training_loss: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Fit:
    """A trained head. One that tensors cannot describe gives a `predictor`, and is not saved."""

    tensors: Tensors
    curve: Curve | None = None
    predictor: Predictor | None = None
    inner: InnerFits | None = None


@dataclass(frozen=True)
class Job:
    """A fit's seed, and where it may report the fraction of its work that is done."""

    seed: int
    progress: Callable[[float], None] = lambda fraction: None


@runtime_checkable
class Head(Protocol):
    """A way to train one classifier. It is called once per feature set and fold."""

    @property
    def name(self) -> str: ...

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit: ...

    def load(self, tensors: Tensors) -> Predictor: ...


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    # Reducing over a short last axis is slow in NumPy, so that axis goes first.
    leading = np.ascontiguousarray(logits.T)
    powers = np.exp(leading - leading.max(axis=0))
    return (powers / powers.sum(axis=0)).T


def slide_probabilities(model: np.ndarray, summary: np.ndarray) -> np.ndarray:
    """(K,), from each class's slopes on the (S,) summary and its intercept, as (K, S + 1).

    A single output is a risk or a measurement, and stays as it is.
    """
    scores = model[:, :-1] @ summary + model[:, -1]
    return (softmax(scores) if len(scores) > 1 else scores).astype(np.float32)


def predict(
    predictor: Predictor, rows: np.ndarray, summary: Callable[[], np.ndarray] | None = None
) -> Prediction:
    """Apply a head to a slide's (N, D) float16 rows, a piece at a time.

    `summary` gives that of the rows, where the caller keeps it for several heads.
    """
    starts = range(0, len(rows), _PIECE)
    found = Prediction.join([predictor(widen(rows[at : at + _PIECE])) for at in starts])
    if not isinstance(predictor, SlidePredictor):
        return found
    own = summary() if summary else summarise(rows)
    return replace(found, slide=slide_probabilities(predictor.slide, own))
