"""How a cohort's features are laid out: a map of the slides, site effects, and kinds of tissue."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from featstore.explore.codes import unit
from featstore.explore.quality.profiles import Profile
from featstore.store import StoredSlide

FOLDS = 5
_TSNE_SLIDES, _COMPONENTS = 100, 50
_CLUSTERS, _EXAMPLES = 12, 8


@dataclass(frozen=True)
class SiteEffect:
    """Cross-validated, of the `sites` that have five patients. By chance the AUC is 0.5."""

    auc: float
    balanced_accuracy: float
    sites: int
    slides: int


class Location(NamedTuple):
    slide: StoredSlide
    row: int


@dataclass(frozen=True)
class Cluster:
    """`share` is of a slide's rows on average, and `shares` of each slide that has any."""

    share: float
    shares: dict[str, float]
    examples: list[Location]


def slide_map(profiles: Sequence[Profile]) -> tuple[str, np.ndarray]:
    """The method's name, and (N, 2) places from 0 to 1. Few slides are too few for t-SNE."""
    places = np.pad(_reduced(np.stack([profile.mean for profile in profiles])), ((0, 0), (0, 2)))
    method = "t-SNE" if len(profiles) >= _TSNE_SLIDES and places.any() else "PCA"
    places = TSNE(random_state=0).fit_transform(places) if method == "t-SNE" else places[:, :2]
    middle = (places.max(axis=0) + places.min(axis=0)) / 2
    return method, 0.5 + (places - middle) / (np.ptp(places, axis=0).max() or 1)


def site_effect(
    profiles: Sequence[Profile], sites: Mapping[str, str], groups: Mapping[str, int]
) -> SiteEffect | None:
    """Logistic regression on the slides' means. Slides of one of `groups` share a fold."""
    sizes = Counter(site for site, _ in {(sites[s], groups[s]) for s in groups if s in sites})
    used = [p for p in profiles if p.slide.id in sites and sizes[sites[p.slide.id]] >= FOLDS]
    names, truth = np.unique([sites[p.slide.id] for p in used], return_inverse=True)
    if len(names) < 2:
        return None
    means, people = np.stack([p.mean for p in used]), [groups[p.slide.id] for p in used]
    folds = list(
        StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(means, truth, people)
    )
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, class_weight="balanced"))
    with warnings.catch_warnings(action="ignore"):  # the figure settles long before the weights
        found = cross_val_predict(model, means, truth, cv=folds, method="predict_proba")
    # Within folds, since pooling them would push a chance result below 0.5.
    aucs = [
        roc_auc_score(truth[test] == site, found[test, site])
        for _, test in folds
        for site in set(truth[test])
        if len(set(truth[test])) > 1
    ]
    accuracy = balanced_accuracy_score(truth, found.argmax(axis=1))
    return SiteEffect(float(np.mean(aucs)), accuracy, len(names), len(used)) if aucs else None


def tissue_clusters(profiles: Sequence[Profile]) -> list[Cluster]:
    """k-means on the sampled rows, the largest first. Each slide has the same weight."""
    locations = [Location(p.slide, int(row)) for p in profiles for row in p.rows]
    weights = np.concatenate([np.full(len(p.rows), 1 / len(p.rows)) for p in profiles])
    points = _reduced(unit(np.concatenate([p.sample for p in profiles])))
    count = min(_CLUSTERS, len(np.unique(points, axis=0)) // _EXAMPLES)
    if count < 2:
        return []
    fitted = KMeans(count, n_init=3, random_state=0).fit(points, sample_weight=weights)
    distances, clusters = fitted.transform(points).min(axis=1), []
    for cluster in np.unique(fitted.labels_):
        members = np.flatnonzero(fitted.labels_ == cluster)
        shares: dict[str, float] = {}
        ranked: list[tuple[int, int, int]] = []  # each slide's first row before any second one
        seen: Counter[str] = Counter()
        for at in members[np.argsort(distances[members])]:
            slide = locations[at].slide.id
            shares[slide] = shares.get(slide, 0) + weights[at]
            ranked.append((seen[slide], len(ranked), at))
            seen[slide] += 1
        examples = [locations[at] for *_, at in sorted(ranked)[:_EXAMPLES]]
        clusters.append(Cluster(weights[members].sum() / len(profiles), shares, examples))
    return sorted(clusters, key=lambda cluster: -cluster.share)


def _reduced(rows: np.ndarray) -> np.ndarray:
    if not np.ptp(rows, axis=0).any():
        return np.zeros((len(rows), 1))
    return PCA(
        min(_COMPONENTS, *rows.shape), svd_solver="randomized", random_state=0
    ).fit_transform(rows)
