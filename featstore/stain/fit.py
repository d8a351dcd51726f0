"""Finds the two stains of a slide or a target image, with the settings of StainTools."""

import os

import numpy as np
from PIL import Image
from scipy.optimize import minimize

from featstore.errors import FeatstoreError
from featstore.stain.unmix import CONCENTRATION_PENALTY, unmix, unmixing
from featstore.store.records import StainFit
from featstore.store.space import Stains

DEFAULT_TARGET = Stains(
    haematoxylin=(0.4662, 0.7916, 0.3949), eosin=(0.2412, 0.8789, 0.4115), strength=(2.1309, 1.1489)
)
"""The fit of the reference image of the Kather lab's DeepHistology (MIT licence)."""

MAX_GAIN = 3.0
"""A stain is amplified no more than this, or a trace of it would become a full stain."""

_DICTIONARY_PENALTY = 0.1
_START = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])  # Ruifrok and Johnston's H and E
_MIN_ANGLE = np.radians(7)
_MIN_PIXELS = 200
_MAX_TARGET_PIXELS = 1_000_000

_LEVELS = np.arange(256) / 255
DENSITY = -np.log(np.maximum(_LEVELS, 1 / 255))
_LINEAR = np.where(_LEVELS <= 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)
_TISSUE_LUMINANCE = ((80 + 16) / 116) ** 3  # CIELAB lightness 80


def fit_slide(pixels: np.ndarray, target: Stains) -> StainFit:
    """How to bring a slide to `target`, from (N, 3) uint8 pixels of its tissue."""
    stained = _stained(pixels)
    fallback = None
    if len(stained) < max(_MIN_PIXELS, 0.01 * len(pixels)):
        fallback = "nearly white: the target's stain vectors were used"
        vectors, stained = stain_vectors(target), pixels
    elif (learned := _learn_vectors(stained)) is None:
        fallback = "one stain only: the target's stain vectors were used"
        vectors = stain_vectors(target)
    else:
        vectors = learned
    stains = _with_strength(vectors, stained)
    gain = np.array(target.strength) / np.maximum(stains.strength, 1e-6)
    if gain.max() > MAX_GAIN:
        fallback = "; ".join(filter(None, [fallback, f"weak stain: gain capped at {MAX_GAIN:g}"]))
    return StainFit(
        stains=stains, gain=gain.clip(max=MAX_GAIN).round(4).tolist(), fallback=fallback
    )


def fit_target(path: str | os.PathLike[str], *, with_glass: bool = False) -> Stains:
    """The stains of a picture. StainTools measures their strength `with_glass` counted in."""
    try:
        with Image.open(path) as image:
            rgba = np.asarray(image.convert("RGBA")).reshape(-1, 4)
    except (OSError, Image.DecompressionBombError) as error:
        raise FeatstoreError(
            f"Cannot read the stain target {path}: {error}. Give a PNG, JPEG or TIFF of H&E tissue."
        ) from error
    pixels = _thinned(rgba[rgba[:, 3] == 255, :3], _MAX_TARGET_PIXELS)
    stained = _stained(pixels)
    vectors = _learn_vectors(stained) if len(stained) >= _MIN_PIXELS else None
    if vectors is None:
        raise FeatstoreError(
            f"The stain target {path} does not show two stains. "
            "Give a picture of tissue with both haematoxylin and eosin."
        )
    return _with_strength(vectors, pixels if with_glass else stained)


def stain_vectors(stains: Stains) -> np.ndarray:
    """(2, 3): haematoxylin, then eosin."""
    return np.array([stains.haematoxylin, stains.eosin])


def _stained(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = _LINEAR[pixels.T]
    return pixels[0.2126 * red + 0.7152 * green + 0.0722 * blue < _TISSUE_LUMINANCE]


def _thinned(pixels: np.ndarray, most: int) -> np.ndarray:
    return pixels[np.linspace(0, len(pixels) - 1, min(most, len(pixels))).astype(int)]


def _colour_bins(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Near-equal colours pooled: their (3, M) mean densities, and their shares of the pixels."""
    red, green, blue = pixels.T.astype(np.int32) >> 2
    bins = red << 12 | green << 6 | blue
    counts = np.bincount(bins)
    used = np.flatnonzero(counts)
    sums = np.array([np.bincount(bins, DENSITY[channel])[used] for channel in pixels.T])
    return sums / counts[used], counts[used] / len(pixels)


def _learn_vectors(pixels: np.ndarray) -> np.ndarray | None:
    """Sparse non-negative dictionary learning in optical density; `None` if one stain is found.

    Concentrations have a closed form, so only the six numbers of the vectors are searched for.
    """
    density, shares = _colour_bins(pixels)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        lengths = np.linalg.norm(flat.reshape(2, 3), axis=1, keepdims=True)
        vectors = flat.reshape(2, 3) / lengths
        amounts = unmix(density, unmixing(vectors, _DICTIONARY_PENALTY))
        residual = vectors.T @ amounts - density
        losses = 0.5 * np.square(residual).sum(axis=0) + _DICTIONARY_PENALTY * amounts.sum(axis=0)
        slope = (amounts * shares) @ residual.T
        slope -= vectors * (slope * vectors).sum(axis=1, keepdims=True)
        return (losses * shares).sum(), (slope / lengths).ravel()

    # Starting from the pixels' own bluest and reddest hues puts both vectors to use at once.
    hues = density / np.linalg.norm(density, axis=0)
    order = np.argsort(hues.T @ (_START[1] - _START[0]), kind="stable")
    start = hues.T[order[np.searchsorted(shares[order].cumsum(), (0.05, 0.95))]]
    found = minimize(
        loss_and_gradient,
        start.ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=[(1e-6, None)] * 6,
        options={"ftol": 1e-13, "gtol": 1e-8, "maxiter": 200},
    ).x.reshape(2, 3)
    vectors = found / np.linalg.norm(found, axis=1, keepdims=True)
    if vectors[0] @ vectors[1] > np.cos(_MIN_ANGLE):
        return None
    return vectors[np.argsort(-vectors[:, 0])]  # haematoxylin absorbs more red


def _with_strength(vectors: np.ndarray, pixels: np.ndarray) -> Stains:
    vectors = vectors.round(4)
    amounts = unmix(DENSITY[pixels.T], unmixing(vectors, CONCENTRATION_PENALTY))
    h, e = np.percentile(amounts, 99, axis=1).round(4) if len(pixels) else np.zeros(2)
    haematoxylin, eosin = vectors.tolist()
    return Stains(haematoxylin=haematoxylin, eosin=eosin, strength=(h, e))
