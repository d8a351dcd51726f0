"""Linear models with a ridge penalty, whose strength is chosen by an inner cross-validation.

All strengths and inner folds are solved together, in the basis of the features' principal axes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from featstore_heads.trainers.losses import Loss, SquaredError

INNER_FOLDS = 4
STRENGTHS = 10.0 ** np.arange(1, -3.1, -0.5)
"""Strongest first, in units of the features' total variance times the loss's curvature."""

_SQUARED_STRENGTHS = 10.0 ** np.arange(1, -6.1, -0.5)  # a measurement can be nearly free of noise
_MOST_STEPS = 200


@dataclass(frozen=True)
class LinearModel:
    """`held_out` has each patient's (K,) scores from the inner fit that left them out.

    `losses` is the held-out loss per patient at each of the `strengths`.
    """

    center: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    held_out: np.ndarray
    strengths: np.ndarray
    losses: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(N, K) scores of (N, D) features."""
        return (features - self.center) @ self.weight.T + self.bias


def standardiser(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (D,) center and factor that standardise (N, D) features. Constant ones become 0."""
    center, deviation = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float)
    varying = deviation > 1e-6 * np.abs(center)
    return center, np.divide(1, deviation, out=np.zeros(len(center)), where=varying)


def encoder_standardiser(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For features of one unit. One that barely varies here must not swamp a new slide's score."""
    center, factor = standardiser(features)
    return center, np.minimum(factor, 30 * np.median(factor[factor > 0]) if factor.any() else 0)


def fit_penalised(
    features: np.ndarray,
    loss: Loss,
    *,
    scaling: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] = standardiser,
    strengths: np.ndarray | None = None,
) -> LinearModel:
    """From the (N, D) features of patients. `scaling` gives their center and a factor for each."""
    center, factor = scaling(features)
    standard = (features - center) * factor
    axes, squares = principal_axes(standard)
    closed_form = isinstance(loss, SquaredError)
    if strengths is None:
        strengths = _SQUARED_STRENGTHS if closed_form else STRENGTHS
    solve = _leave_one_out if closed_form else _inner_folds
    along, bias, held_out, losses = solve(axes, squares, loss, strengths * squares.sum())
    best = int(losses.argmin())
    weight = (along[best] / squares) @ axes.T @ standard * factor
    return LinearModel(center, weight, bias[best], held_out[best].T, strengths, losses / len(axes))


def principal_axes(standard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (N, R) left singular vectors and (R,) squared singular values, from the smaller Gram."""
    wide = standard.shape[1] >= len(standard)
    squares, vectors = np.linalg.eigh(standard @ standard.T if wide else standard.T @ standard)
    kept = squares > 1e-10 * max(squares[-1], 0)
    squares, vectors = squares[kept], vectors[:, kept]
    return vectors if wide else standard @ vectors / np.sqrt(squares), squares


Path = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""By penalty: (K, R) scores along the axes, (K,) intercepts, (K, N) held-out scores, their loss."""


def _leave_one_out(
    axes: np.ndarray, squares: np.ndarray, loss: Loss, penalties: np.ndarray
) -> Path:
    """Ridge regression, whose leave-one-out errors follow from one fit."""
    count, mean = len(axes), loss.targets.mean(axis=0)
    centred = (loss.targets - mean).T
    kept = squares / (squares + penalties[:, None])
    along = kept[:, None] * (centred @ axes)
    leverage = 1 / count + kept @ (axes**2).T
    errors = (centred - along @ axes.T) / np.maximum(1 - leverage, 1e-12)[:, None]
    # The others' mean falls as a patient's own target rises, which is no part of the prediction.
    held_out = loss.targets.T - errors + centred / (count - 1)
    return along, np.tile(mean, (len(penalties), 1)), held_out, (errors**2).sum(axis=(1, 2)) / 2


def inner_folds(loss: Loss) -> np.ndarray:
    """Each patient's inner fold."""
    return np.argsort(loss.order) % INNER_FOLDS


def _inner_folds(axes: np.ndarray, squares: np.ndarray, loss: Loss, penalties: np.ndarray) -> Path:
    """Any likelihood. A fold's loss is what its patients add to that of the others.

    For Cox's model this is the criterion of Verweij and van Houwelingen (1993).
    """
    count, dealt, fits = len(axes), inner_folds(loss), INNER_FOLDS + 1
    used = np.tile(dealt != np.arange(fits)[:, None], (len(penalties), 1)).astype(float)
    ridge = np.repeat(penalties, fits)[:, None] * used.mean(axis=1, keepdims=True) / squares
    design = axes
    if loss.has_intercept:
        design = np.c_[axes, np.full(count, count**-0.5)]
        ridge = np.c_[ridge, np.full(len(ridge), 1e-4)]  # finite even if a fit lacks a class
    along = minimise(design, loss, used, loss.curvature * ridge)
    scores = along @ design.T
    added = loss(scores, np.ones_like(used))[0] - loss(scores, used)[0]
    along, scores = (own.reshape(len(penalties), fits, *own.shape[1:]) for own in (along, scores))
    bias = along[:, -1, :, len(squares) :].sum(axis=2) * count**-0.5
    held_out = np.moveaxis(scores[:, dealt, :, np.arange(count)], 0, 2)
    return along[:, -1, :, : len(squares)], bias, held_out, added.reshape(-1, fits).sum(axis=1)


def minimise(design: np.ndarray, loss: Loss, used: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """The (M, K, R) coefficients of M models of one orthonormal (N, R) design.

    Each minimises its loss plus half the sum of (M, R) `ridge` times its squared coefficients.
    """
    from scipy.optimize import minimize

    shape, ridge = (len(used), loss.outputs, design.shape[1]), ridge[:, None]
    step = (loss.curvature + ridge) ** -0.5  # every direction then has about the same curvature

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        along = flat.reshape(shape) * step
        scores = (along.reshape(-1, shape[2]) @ design.T).reshape(*shape[:2], -1)
        losses, gradient = loss(scores, used)
        gradient = (gradient.reshape(-1, len(design)) @ design).reshape(shape) + ridge * along
        return losses.sum() + (ridge * along**2).sum() / 2, (gradient * step).ravel()

    if not shape[2]:
        return np.zeros(shape)
    options = {"maxiter": _MOST_STEPS, "maxcor": 5, "gtol": 1e-3, "ftol": 1e-12}
    start = np.zeros(shape).ravel()
    found = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(shape) * step
