"""Stain concentrations by non-negative lasso, which has a closed form for two stains."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")

CONCENTRATION_PENALTY = 0.01


def unmixing(vectors: np.ndarray, penalty: float) -> np.ndarray:
    """(4, 4): from optical density, with a column of offsets, to the candidates of `unmix`.

    `vectors` is (2, 3) with non-negative unit rows. The first two candidates are the solution when
    both stains are present, and the last two each stain's solution when it is alone.
    """
    alone = np.column_stack([vectors, np.full(2, -penalty)])
    # The small ridge keeps two equal vectors from making the system singular.
    return np.vstack([np.linalg.solve(vectors @ vectors.T + 1e-9 * np.eye(2), alone), alone])


def unmix(density: Array, matrix: Array) -> Array:
    """(2, N) concentrations from (3, N) optical densities and an `unmixing` matrix."""
    candidates = matrix[:, :3] @ density
    candidates += matrix[:, 3:]
    # A stain's joint solution exceeds its lone one exactly when the other's is negative.
    return candidates[:2].clip(max=candidates[2:]).clip(min=0)
