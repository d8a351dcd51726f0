"""The default head: seven ridge models of each slide's summary, blended by how they validate.

It learns from the training and the validation slides, with a cross-validation among them.
docs/head-speed.md says on which tasks the constants were chosen.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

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
class Blend:
    """A slide's probabilities come from the blend, and a location's from one of its models."""

    name = "blend"

    def fit(self, train: Bags, validation: Bags, job: Job) -> Fit:
        bags = Bags([*train.parts, *validation.parts], train.classes)
        summaries = np.stack([own for part in bags.parts for own in part.summaries])
        center = summaries.mean(axis=0, dtype=np.float64)
        summaries -= center.astype(np.float32)
        groups = _inner_folds(train, validation)
        models, priors = _fit_models(bags, summaries, center, groups)

        scores = np.empty((len(models), len(bags), bags.classes))
        for group in range(groups.max() + 1):
            own, slides = models[:, group], summaries[groups == group]
            scores[:, groups == group] = slides @ own[..., :-1].mT + own[:, None, :, -1]
        separations = [_Separation(own, bags) for own in scores]
        merits = np.array([own.merit for own in separations])
        shares = softmax(_SHARPNESS * merits + np.log(priors))
        shares /= [own.total_deviation for own in separations]
        blended = np.tensordot(shares, scores, 1)
        scale, bias = _Separation(blended, bags).logits()
        slide = scale * np.tensordot(shares, models[:, -2:], 1)
        slide[..., -1] += bias - slide[..., :-1] @ center

        rows, part = models[_PATCH_MODEL, -1], slice(bags.dim)
        within = _within_variance(bags, rows[:, part])
        row_scale, row_bias = separations[_PATCH_MODEL].logits(within)
        patch = {
            "weight": row_scale * rows[:, part],
            "bias": row_scale * rows[:, -1] + row_bias,
            "center": center[part],
        }
        numbers, best = [*map(float, range(1, len(models) + 1))], int(merits.argmax())
        return Fit(
            {name: own.astype(np.float32) for name, own in patch.items()} | {"slide": slide[1]},
            Curve("Model in the blend", "Inner separation (z)", numbers, merits.tolist(), best),
            inner=InnerFits(softmax(scale * blended + bias), slide[0]),
        )

    def load(self, tensors: Tensors) -> SlidePredictor:
        return SlidePredictor(Linear().load(tensors), tensors["slide"])


def _inner_folds(train: Bags, validation: Bags) -> np.ndarray:
    """Each bag's group. The last is the validation fold, so any group leaves every class behind.

    They are made of the outer folds, and so keep patients or sites together as those do.
    """
    groups = np.arange(len(train.parts)) % _MOST_TRAINING_GROUPS
    sizes = [len(part.bags) for part in train.parts]
    return np.repeat([*groups, groups.max() + 1], [*sizes, len(validation)])


def _fit_models(
    bags: Bags, summaries: np.ndarray, center: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, list[float]]:
    """(7, G + 1, K, S + 1) slopes and intercept, without each group and then with all; priors."""
    members = np.eye(bags.classes)[bags.labels].T
    weights = bags.weights * (groups != np.arange(groups.max() + 2)[:, None])
    weights /= bags.classes * (weights @ members.T)[:, bags.labels]
    models, priors = [], []
    for view in _views(bags, summaries, center):
        # The classes' targets sum to zero, so the first needs no solve of its own.
        targets = members[1:] - 1 / bags.classes
        slopes, intercepts = ridge_regressions(view.features, targets, weights, view.ridges)
        own = np.zeros((*slopes.shape[:2], bags.classes, len(center) + 1), np.float32)
        width = slopes.shape[-1]
        own[:, :, 1:, :width] = view.restore(slopes.reshape(-1, width)).reshape(slopes.shape)
        own[:, :, 1:, -1] = intercepts
        own[:, :, 0] = -own.sum(axis=2)
        models.append(own)
        priors += [view.prior] * len(view.ridges)
    return np.concatenate(models), priors


def _views(bags: Bags, summaries: np.ndarray, center: np.ndarray) -> Iterator[_View]:
    variance = summaries.var(axis=0, dtype=np.float64)
    variance[variance < (1e-6 * center) ** 2] = 0  # only rounding makes these differ
    blocks = zip(summary_blocks(bags.dim), (1, 0.5, 1), strict=True)
    factor = np.concatenate(
        [
            _inverse_deviation(own := variance[block]) * np.sqrt(share * _BLOCK_VARIANCE / len(own))
            for block, share in blocks
        ],
        dtype=np.float32,
    )
    yield _View(summaries * factor, lambda slopes: slopes * factor, (1, 3), 1)
    means, first = summaries[:, : bags.dim], factor[: bags.dim]
    yield _View(means * first, lambda slopes: slopes * first, (1, 3), 0.3)
    yield _whitened(bags, means * (first > 0), variance[: bags.dim])


def _inverse_deviation(variance: np.ndarray) -> np.ndarray:
    """With a floor, so that a feature that barely varies here cannot swamp a new slide's score."""
    varying = variance > 0
    floor = 1e-3 * np.median(variance[varying]) if varying.any() else 1
    return varying / np.sqrt(variance + floor)


def _whitened(bags: Bags, means: np.ndarray, between: np.ndarray) -> _View:
    """The means in units of how rows vary within a slide, which even a few slides show well."""
    from scipy.linalg import cholesky, solve_triangular

    moments = [part.moments for part in bags.parts]
    covariance = moments[0].scatter + moments[1].scatter
    for other in moments[2:]:
        covariance += other.scatter
    covariance /= sum(own.count for own in moments)
    factor = _inverse_deviation(covariance.diagonal() + between).astype(np.float32)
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
        self._own = means.diagonal()
        self._gaps = (self._own - means.mean(axis=0)) * classes / (classes - 1)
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
        own = np.maximum(self._own, 0) * (self._classes > 2)  # two classes lie alike about zero
        return float(scale), -0.5 * scale * own
