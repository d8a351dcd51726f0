"""Large stores of synthetic vectors that are spread like real features."""

from pathlib import Path

import numpy as np

from featstore.store import Store, create_store

_KINDS, _FACTORS = 200, 384


class Tissue:
    """Vectors that are not negative and have a power-law spectrum, like a ResNet's.

    Each is one of 200 kinds of tissue, common or rare, moved by its slide and by noise. The noise
    in all `dim` directions is what makes the neighbours hard to find from a few principal axes.
    """

    def __init__(self, dim: int) -> None:
        rng = np.random.default_rng(0)
        spectrum = np.arange(1, _FACTORS + 1)[:, None] ** -0.55
        self._mixing = (rng.normal(size=(_FACTORS, dim)) * spectrum / 2).astype(np.float32)
        self._kinds = rng.normal(size=(_KINDS, _FACTORS)).astype(np.float32)
        # Drawing normal numbers is slow, so the noise of a row is a window on one long series.
        noise = rng.normal(0, 0.3, 2**22).astype(np.float32)
        self._noise = np.lib.stride_tricks.sliding_window_view(noise, dim)

    def slide(self, seed: int, rows: int) -> np.ndarray:
        rng = np.random.default_rng(seed + 1)
        shares = rng.dirichlet(20 / np.arange(1, _KINDS + 1) / 6)
        factors = self._kinds[rng.choice(_KINDS, rows, p=shares)] * 0.7
        factors += 0.6 * rng.standard_normal(factors.shape, np.float32)
        factors += 0.3 * rng.standard_normal(_FACTORS, np.float32)
        values = factors @ self._mixing + self._noise[rng.integers(len(self._noise), size=rows)]
        return np.maximum(values + 0.4, 0).astype(np.float16)


def grid(rows: int, step: float = 448) -> np.ndarray:
    across = int(np.ceil(rows**0.5))
    return (np.stack(np.divmod(np.arange(rows), across)[::-1], axis=1) + 0.5) * step


def vector_store(path: Path, slides: int, rows: int, dim: int = 2048) -> Store:
    """Adds the slides that it does not have yet."""
    store, tissue = create_store(path, encoder="synthetic", dims={"10x": dim}), Tissue(dim)
    for number in range(slides):
        if (name := f"s{number:04}") not in store:
            features = {"10x": tissue.slide(number, rows)}
            store.add_slide(name, centers=grid(rows), mpp=0.5, features=features)
    return store
