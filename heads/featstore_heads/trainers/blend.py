"""The default head: seven ridge models of each slide's summary, blended by how they validate.

It learns from the training and the validation slides, with a cross-validation among them.
docs/head-speed.md says on which tasks the constants were chosen.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from featstore_heads.data.bags import Bags
from featstore_heads.data.summaries import summary_blocks
from featstore_heads.trainers.interface import (
    Curve,
    Fit,
    InnerFits,
    Job,
    SlidePredictor,
    Tensors,
    softmax,
)
from featstore_heads.trainers.linear import SEPARATION, Linear
from featstore_heads.trainers.ridge import ridge_regressions

_BLOCK_VARIANCE = 192  # of a block of features, whatever its width: the unit of the ridges
_SHARPNESS = 4  # a model that is one standard error ahead gets e⁴ times the weight
_MOST_TRAINING_GROUPS = 4
_PATCH_MODEL = 5  # whitened, with a ridge of 1: the ridge discriminant of the rows


@dataclass(frozen=True)
class _View:
    """(B, P) features that are linear in the first P entries of the centred summaries.

    `restore` turns (M, P) slopes on the features into slopes on those entries.
    """

    features: np.ndarray
    restore: Callable[[np.ndarray], np.ndarray]
    ridges: tuple[float, ...]
    prior: float


@dataclass(frozen=True)
class _Blended:
    """A model is (K, S + 1): each class's slopes on the centred values, and its intercept.

    `models` have learnt from all bags. `blend` has two that give logits: one without the
    validation bags and one with them. `held_out` has (B, K) probabilities from the inner fits.
    """

    models: np.ndarray
    separations: list["_Separation"]
    blend: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Blend:
    """A slide's probabilities come from the blend, and a location's from one of its models."""

    name = "blend"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        bags = Bags([*train.parts, *validation.parts], train.classes)
        summaries = np.stack([own for part in bags.parts for own in part.summaries])
        center, variance = _centre(summaries)
        mean = slice(bags.dim)
        views = chain(
            [_summary_view(summaries, variance, bags.dim)],
            _mean_views(bags, summaries[:, mean], variance[mean]),
        )
        found = _cross_validate(bags, summaries, views, _inner_folds(train, validation))
        slide = found.blend.copy()
        slide[..., -1] -= slide[..., :-1] @ center

        rows = found.models[_PATCH_MODEL]
        scale, bias = found.separations[_PATCH_MODEL].logits(_within_variance(bags, rows[:, mean]))
        rows = np.c_[scale * rows[:, mean], scale * rows[:, -1] + bias]
        merits = [own.merit for own in found.separations]
        numbers, best = [*map(float, range(1, len(merits) + 1))], int(np.argmax(merits))
        return Fit(
            {**_linear_tensors(rows, center[mean]), "slide": slide[1]},
            Curve("Model in the blend", "Inner separation (z)", numbers, merits, best),
            inner=InnerFits(found.held_out, slide[0]),
        )

    def load(self, tensors: Tensors) -> SlidePredictor:
        return SlidePredictor(Linear().load(tensors), tensors["slide"])


def blend_of_means(train: Bags, validation: Bags) -> Tensors:
    """A linear head for slides' mean rows. The validation slides only weight its models."""
    bags = Bags([*train.parts, *validation.parts], train.classes)
    means = np.concatenate([part.moments.means for part in bags.parts])
    center, variance = _centre(means)
    views = _mean_views(bags, means, variance)
    found = _cross_validate(bags, means, views, _inner_folds(train, validation))
    return _linear_tensors(found.blend[0], center)


def _cross_validate(
    bags: Bags, values: np.ndarray, views: Iterable[_View], groups: np.ndarray
) -> _Blended:
    """Fits the views' models without each group of the (B, S) centred values, and with all."""
    used = groups != np.arange(groups.max() + 2)[:, None]
    models, priors = _fit_models(bags, views, used, values.shape[1])
    scores = np.empty((len(models), len(bags), bags.classes))
    for group in range(groups.max() + 1):
        own, tested = models[:, group], groups == group
        scores[:, tested] = values[tested] @ own[..., :-1].mT + own[:, None, :, -1]
    separations = [_Separation(own, bags) for own in scores]
    shares = softmax(_SHARPNESS * np.array([own.merit for own in separations]) + np.log(priors))
    shares /= [own.total_deviation for own in separations]
    blended = np.tensordot(shares, scores, 1)
    scale, bias = _Separation(blended, bags).logits()
    blend = scale * np.tensordot(shares, models[:, -2:], 1)
    blend[..., -1] += bias
    return _Blended(models[:, -1], separations, blend, softmax(scale * blended + bias))


def _centre(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Subtracts the mean of (B, S) values from them, and gives it and their variance."""
    center = values.mean(axis=0, dtype=np.float64)
    values -= center.astype(np.float32)
    variance = values.var(axis=0)
    return center, variance * (variance > (1e-6 * center) ** 2)  # less is only rounding


def _linear_tensors(model: np.ndarray, center: np.ndarray) -> Tensors:
    tensors = {"weight": model[:, :-1], "bias": model[:, -1], "center": center}
    return {name: own.astype(np.float32) for name, own in tensors.items()}


def _inner_folds(train: Bags, validation: Bags) -> np.ndarray:
    """Each bag's group. The last is the validation fold, so any group leaves every class behind.

    They are made of the outer folds, and so keep patients or sites together as those do.
    """
    groups = np.arange(len(train.parts)) % _MOST_TRAINING_GROUPS
    sizes = [len(part.bags) for part in train.parts]
    return np.repeat([*groups, groups.max() + 1], [*sizes, len(validation)])


def _fit_models(
    bags: Bags, views: Iterable[_View], used: np.ndarray, size: int
) -> tuple[np.ndarray, list[float]]:
    """(M, F, K, size + 1) slopes and intercept for the (F, B) `used` bags, and the M priors."""
    members = np.eye(bags.classes)[bags.labels].T
    weights = bags.weights * used
    weights /= bags.classes * (weights @ members.T)[:, bags.labels]
    models, priors = [], []
    for view in views:
        # The classes' targets sum to zero, so the first needs no solve of its own.
        targets = members[1:] - 1 / bags.classes
        slopes, intercepts = ridge_regressions(view.features, targets, weights, view.ridges)
        own = np.zeros((*slopes.shape[:2], bags.classes, size + 1), np.float32)
        width = slopes.shape[-1]
        own[:, :, 1:, :width] = view.restore(slopes.reshape(-1, width)).reshape(slopes.shape)
        own[:, :, 1:, -1] = intercepts
        own[:, :, 0] = -own.sum(axis=2)
        models.append(own)
        priors += [view.prior] * len(view.ridges)
    return np.concatenate(models), priors


def _summary_view(summaries: np.ndarray, variance: np.ndarray, dim: int) -> _View:
    blocks = zip(summary_blocks(dim), (1, 0.5, 1), strict=True)
    factor = np.concatenate([_block_factor(variance[block], share) for block, share in blocks])
    return _View(summaries * factor, lambda slopes: slopes * factor, (1, 3), 1)


def _mean_views(bags: Bags, means: np.ndarray, variance: np.ndarray) -> Iterator[_View]:
    factor = _block_factor(variance, 1)
    yield _View(means * factor, lambda slopes: slopes * factor, (1, 3), 0.3)
    yield _whitened(bags, means * (factor > 0), variance)


def _block_factor(variance: np.ndarray, share: float) -> np.ndarray:
    return _inverse_deviation(variance) * math.sqrt(share * _BLOCK_VARIANCE / len(variance))


def _inverse_deviation(variance: np.ndarray) -> np.ndarray:
    """With a floor, so that a feature that barely varies here cannot swamp a new slide's score."""
    varying = variance > 0
    floor = 1e-3 * np.median(variance[varying]) if varying.any() else 1
    return (varying / np.sqrt(variance + floor)).astype(np.float32)


def _whitened(bags: Bags, means: np.ndarray, between: np.ndarray) -> _View:
    """The means in units of how rows vary within a slide, which even a few slides show well."""
    from scipy.linalg import cholesky, solve_triangular

    moments = [part.moments for part in bags.parts]
    covariance = moments[0].scatter + moments[1].scatter
    for other in moments[2:]:
        covariance += other.scatter
    covariance /= sum(own.count for own in moments)
    factor = _inverse_deviation(covariance.diagonal() + between)
    covariance *= factor
    covariance *= factor[:, None]
    covariance[np.diag_indices(bags.dim)] += np.clip(bags.dim / bags.sizes.sum(), 0.3, 3)
    root = cholesky(covariance.T, overwrite_a=True, check_finite=False)
    features = solve_triangular(root, (means * factor).T, trans="T", check_finite=False).T

    def restore(slopes: np.ndarray) -> np.ndarray:
        return solve_triangular(root, slopes.T, check_finite=False).T * factor

    return _View(features, restore, (0.1, 1, 10), 0.2)


def _within_variance(bags: Bags, slopes: np.ndarray) -> np.ndarray:
    """(K,) variance of the rows' scores about their slide's, for (K, D) slopes."""
    moments = [part.moments for part in bags.parts]
    scatter = sum((slopes @ own.scatter * slopes).sum(axis=1) for own in moments)
    return np.maximum(scatter / sum(own.count for own in moments), 0)


class _Separation:
    """How far each class leads the others in its own column of (B, K) held-out scores."""

    def __init__(self, scores: np.ndarray, bags: Bags) -> None:
        self._classes = classes = bags.classes
        means = (np.eye(classes)[bags.labels].T * bags.weights * classes) @ scores
        self._middle = means.mean(axis=0)
        self._gaps = (means.diagonal() - self._middle) * classes / (classes - 1)
        within = bags.weights @ (scores - means[bags.labels]) ** 2
        # Slides that are all alike have no deviation, and then any lead is a perfect one.
        self._variance = np.maximum(within, 1e-6 * self._gaps**2 + 1e-12)
        self.total_deviation = float(np.sqrt((self._variance + means.var(axis=0)).mean()))
        leads = self._gaps / np.sqrt(self._variance)
        self.merit = float(leads.mean() / (2 * np.linalg.norm(bags.weights)))
        """In standard errors."""

    def logits(self, added_variance: np.ndarray | float = 0.0) -> tuple[float, np.ndarray]:
        """The scale and (K,) bias that make the scores the logits of equally likely classes."""
        least, most = SEPARATION
        widths = np.maximum(np.sqrt(self._variance + added_variance), self._gaps / most)
        gaps = np.maximum(self._gaps, least * widths)
        scale = (self._classes - 1) / self._classes * gaps.sum() / (widths**2).sum()
        leads = np.maximum(self._gaps, 0) * (self._classes - 1) / self._classes
        return float(scale), -scale * (self._middle + leads / 2)
