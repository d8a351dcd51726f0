"""Whether a slide's features are unlike those of the training slides."""

from collections.abc import Mapping

import numpy as np

from featstore_heads.trainers.interface import Tensors

_MARGIN = 1.25


def typical_range(means: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From the (N, D) mean vectors of the training slides in each set. None of them is kept.

    A slide's distance is the root mean square of its mean vector's z-scores. The limit is a margin
    above the 99th percentile of the training slides' distances, each measured without itself.
    """
    tensors = {}
    for name, rows in means.items():
        count, center = len(rows), rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        squares = (rows - center) ** 2
        variance = squares.sum(axis=0) / (count - 1)
        varying = variance[variance > 0]
        floor = 0.05 * np.median(varying) if len(varying) else 1e-12
        inflation = count / (count - 1)
        others = np.maximum(squares.sum(axis=0) - squares * inflation, 0) / (count - 2)
        distances = np.sqrt((squares * inflation**2 / (others + floor)).mean(axis=1))
        limit = _MARGIN * max(np.percentile(distances, 99), 1e-3)
        tensors[f"center/{name}"] = center
        tensors[f"reach/{name}"] = (np.sqrt(variance + floor) * limit).astype(np.float32)
    return tensors


def distance(typical: Tensors, means: Mapping[str, np.ndarray]) -> float:
    """In the set where the slide is most unusual. Above 1 it is unlike the training slides."""
    offsets = ((mean - typical[f"center/{s}"]) / typical[f"reach/{s}"] for s, mean in means.items())
    return max(float(np.sqrt((offset**2).mean())) for offset in offsets)
