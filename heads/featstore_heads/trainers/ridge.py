"""Many weighted ridge regressions on one matrix of slides, solved together."""

from collections.abc import Callable, Sequence

import numpy as np

_MAX_GRAM = 4096
_MAX_STEPS = 300
_TOLERANCE = 1e-4


def ridge_regressions(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, ridges: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Slopes (L, F, K, P) and intercepts (L, F, K), for L ridges and F weightings.

    `features` are (N, P) float32, `targets` (K, N), and each of the (F, N) `weights` sums to 1.
    A slide of weight 0 has no part in that fit.
    """
    count, shape = len(features), (len(ridges), len(weights), len(targets))
    means = weights @ targets.T
    roots = np.sqrt(weights)[:, None]

    def stacked(values: np.ndarray) -> np.ndarray:
        wide = np.broadcast_to(values, (*shape, values.shape[-1]))
        return wide.reshape(-1, values.shape[-1]).astype(np.float32)

    root, ridge = stacked(roots), stacked(np.reshape(ridges, (-1, 1, 1, 1)))
    gram = features @ features.T if count <= min(features.shape[1], _MAX_GRAM) else None

    def centred(dual: np.ndarray) -> np.ndarray:
        """Taking out this direction is the same as centring the features on their mean."""
        return dual - root * (root * dual).sum(axis=1, keepdims=True)

    def times(dual: np.ndarray) -> np.ndarray:
        spread = root * centred(dual)
        image = spread @ features @ features.T if gram is None else spread @ gram
        return centred(root * image) + ridge * dual

    dual = _conjugate_gradients(times, stacked(roots * (targets - means[..., None])))
    slopes = (root * centred(dual) @ features).reshape(*shape, -1)
    centers = weights.astype(np.float32) @ features
    return slopes, means - np.einsum("lfkp,fp->lfk", slopes, centers)


def _conjugate_gradients(
    times: Callable[[np.ndarray], np.ndarray], right: np.ndarray
) -> np.ndarray:
    """Solves a system for each row of `right`. SciPy's takes one at a time, which is far slower."""
    solution, residual, direction = np.zeros_like(right), right.copy(), right.copy()
    error = np.square(residual).sum(axis=1, keepdims=True)
    goal = _TOLERANCE**2 * error
    for _ in range(_MAX_STEPS):
        if not (going := error > goal).any():
            break
        image = times(direction)
        step = going * error / np.where(going, (direction * image).sum(axis=1, keepdims=True), 1)
        solution += step * direction
        residual -= step * image
        before, error = error, np.square(residual).sum(axis=1, keepdims=True)
        direction = residual + going * error / np.where(going, before, 1) * direction
    return solution
