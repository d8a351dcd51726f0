"""The linear head: a class-balanced ridge discriminant, solved from sums that folds share.

With two classes this has the direction of ridge regression on standardised rows. One Krylov basis
gives the solution for every ridge strength, and NumPy does it all, so torch is never loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from featstore_heads.data.bags import Bags
from featstore_heads.trainers.interface import (
    Curve,
    Fit,
    Job,
    Prediction,
    Predictor,
    Tensors,
    softmax,
)

RIDGES = 10.0 ** np.arange(3, -2.1, -0.5)
"""Strongest first, in units of one standardised feature's variance."""

_KRYLOV_STEPS = 96
# The separation that sets the logits' scale is kept in this range: a head that validates badly
# still ranks its rows, and one that validates perfectly does not round to 0 and 1.
SEPARATION = (0.25, 4.0)


class Spread:
    """The class means (K, D) of weighted bags, and the rows' covariance within a class."""

    def __init__(self, bags: Bags) -> None:
        moments = [part.moments for part in bags.parts]
        means = np.concatenate([moment.means for moment in moments])
        weights = bags.weights.astype(np.float32)
        members = np.eye(bags.classes, dtype=np.float32)[bags.labels].T
        self.class_means = (members * weights * bags.classes) @ means
        self.center = self.class_means.mean(axis=0)
        self.between = (means - self.class_means[bags.labels]) * np.sqrt(weights)[:, None]
        self._scatters = [moment.scatter for moment in moments]
        self._count = sum(moment.count for moment in moments)

    def deviation(self) -> np.ndarray:
        """(D,) standard deviation over all classes, with a floor for features that barely vary."""
        variance = sum(scatter.diagonal() for scatter in self._scatters) / self._count
        variance = variance + (self.between**2).sum(axis=0) + self.class_means.var(axis=0)
        varying = variance[variance > 0]
        return np.sqrt(variance + (1e-3 * np.median(varying) if len(varying) else 1))

    def covariance_times(self) -> Callable[[np.ndarray], np.ndarray]:
        """Multiplies the covariance with a (D,) vector or (D, M) matrix."""
        first, *rest = self._scatters
        scatter = first + rest[0] if rest else first
        for other in rest[1:]:
            scatter += other
        return lambda v: scatter @ v / self._count + self.between.T @ (self.between @ v)


def ridge_path(times: Callable[[np.ndarray], np.ndarray], target: np.ndarray) -> np.ndarray:
    """(L, D) solutions of `(A + ridge) w = target` for all `RIDGES`; `times(v)` is `A v`."""
    basis = np.zeros((min(_KRYLOV_STEPS, len(target)), len(target)), np.float32)
    images = np.zeros_like(basis)
    vector = target
    for step in range(len(basis)):
        before = np.linalg.norm(vector)
        for _ in range(2):  # once is not enough in float32
            vector = vector - (basis[:step] @ vector) @ basis[:step]
        if (length := np.linalg.norm(vector)) <= 1e-5 * before:
            break
        basis[step] = vector / length
        vector = images[step] = times(basis[step])
    values, vectors = np.linalg.eigh((basis @ images.T).astype(np.float64))
    along = vectors.T @ (basis @ target) / (np.maximum(values, 0) + RIDGES[:, None])
    return (along @ vectors.T).astype(np.float32) @ basis


@dataclass(frozen=True)
class Linear:
    """The validation fold picks the ridge strength, and the scale of the logits."""

    name = "linear"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        spread, classes = Spread(train), train.classes
        deviation, covariance = spread.deviation(), spread.covariance_times()
        offsets = spread.class_means - spread.center
        paths = [
            ridge_path(lambda v: covariance(v / deviation) / deviation, offset / deviation)
            for offset in offsets[1:]
        ]
        # The offsets sum to zero, so the first class needs no solve of its own.
        weights = np.stack([-np.sum(paths, axis=0), *paths], axis=1) / deviation  # (L, K, D)

        gaps, widths, slide_widths = _separation(weights, validation)
        # Patches and slides count alike, each in standard errors of its own separation.
        patch_widths = widths * np.median(slide_widths / widths)
        leads = (gaps / patch_widths + gaps / slide_widths).mean(axis=1) / 2
        merits = leads / (2 * np.linalg.norm(validation.weights))
        # A few validation slides can favour any strength by chance, so one that is far from the
        # usual strength for this many rows must earn its place.
        usual = np.clip(train.dim / train.sizes.sum(), 0.03, 3)
        best = int((merits - np.log10(RIDGES / usual) ** 2 / 8).argmax())
        gap = np.clip(gaps[best] / widths[best], *SEPARATION) * widths[best]
        weight = weights[best] * (classes - 1) / classes * gap.sum() / (widths[best] ** 2).sum()
        return Fit(
            {
                "weight": weight.astype(np.float32),
                "bias": (-0.5 * (weight * offsets).sum(axis=1)).astype(np.float32),
                "center": spread.center,
            },
            Curve(
                "Ridge strength (log10)",
                "Validation separation (z)",
                np.log10(RIDGES).tolist(),
                merits.tolist(),
                best,
            ),
        )

    def load(self, tensors: Tensors) -> Predictor:
        weight = tensors["weight"]
        bias = tensors["bias"] - weight @ tensors["center"]
        # One product per class: BLAS is several times slower on a matrix with so few columns.
        return lambda rows: Prediction(softmax(np.stack([rows @ w for w in weight]).T + bias))


def _separation(weights: np.ndarray, validation: Bags) -> tuple[np.ndarray, ...]:
    """Per (L, K) direction: its class's lead, and the deviation of rows and of slides' means."""
    ridges, classes, dim = weights.shape
    held_out, flat = Spread(validation), weights.reshape(-1, dim).T
    offsets = held_out.class_means - held_out.center
    gaps = (weights * offsets).sum(axis=2, dtype=np.float64) * classes / (classes - 1)
    rows = (flat * held_out.covariance_times()(flat)).sum(axis=0, dtype=np.float64)
    # Rows that are all alike have no deviation, and then any lead is a perfect one.
    rows = np.maximum(rows.reshape(ridges, classes), 1e-6 * gaps**2 + 1e-30)
    slides = ((held_out.between @ flat) ** 2).sum(axis=0).reshape(ridges, classes)
    # A handful of slides may seem not to vary at all.
    return gaps, np.sqrt(rows), np.sqrt(slides + rows / len(validation) ** 2)
