import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from benchmarks import coverage
from featstore_heads import metrics
from featstore_heads.evaluation.discrimination import Items, by_class
from featstore_heads.evaluation.intervals import Bootstrap


def bootstrap(count, cross_validated=False):
    return Bootstrap((f"{n:04}" for n in range(count)), 0, cross_validated=cross_validated)


def measured(positive, scores, folds=1):
    every = np.arange(len(scores))
    items = Items(positive * 1, np.stack([-scores, scores], axis=1), every)
    parts = [Items(*(own[every % folds == fold] for own in items)) for fold in range(folds)]
    return by_class(parts, bootstrap(len(scores), folds > 1))[1]


@pytest.mark.parametrize(("rows", "tolerance"), [(4, 1e-6), (400, 1e-3)])
def test_a_resample_weighs_every_row_by_how_often_its_patient_was_drawn(rows, tolerance):
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(30), rows)
    positive = patients % 3 == 0
    scores = rng.normal(size=len(patients)) + rng.normal(size=30)[patients] + positive
    draws = bootstrap(30).draws[:10]
    found = metrics.roc_area(*metrics.Ranking(positive, scores).resampled(patients, draws))
    expected = [roc_auc_score(positive, scores, sample_weight=own[patients]) for own in draws]
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("right", "tolerance"), [(29, 1e-9), (0, 1e-9), (20, 0.012)])
@pytest.mark.parametrize("copies", [1, 4])
def test_a_share_has_wilsons_interval_for_its_patients(right, tolerance, copies):
    patients = np.repeat(np.arange(29), copies)
    found = bootstrap(29).share(patients < right, patients).estimate()
    expected = stats.binomtest(right, 29).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=tolerance)


def test_a_large_cohort_gets_delongs_interval_and_p_value():
    rng = np.random.default_rng(3)
    positive, shared = np.arange(1000) < 400, rng.normal(size=1000)
    both = [shared + 0.5 * rng.normal(size=1000) + gain * positive for gain in (1.0, 0.93)]
    wins = [1.0 * (s[positive, None] > s[~positive]) for s in both]

    def error(won):
        return np.sqrt(won.mean(axis=1).var(ddof=1) / 400 + won.mean(axis=0).var(ddof=1) / 600)

    a, b = (measured(positive, scores).auc for scores in both)
    found = a.estimate()
    assert found.high - found.low == pytest.approx(2 * 1.96 * error(wins[0]), rel=0.08)
    expected = 2 * stats.norm.sf(abs((wins[0] - wins[1]).mean()) / error(wins[0] - wins[1]))
    assert a.minus(b).p == pytest.approx(expected, abs=0.04)
    assert a.minus(a).p == 1


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([1, 3, 5]), st.sampled_from([-50, 0, 1, 50]))
def test_an_interval_holds_its_estimate_and_has_width(seed, folds, gap):
    rng = np.random.default_rng(seed)
    positives = folds + rng.integers(4)
    positive = np.arange(positives + folds + rng.integers(60)) < positives
    scores = (rng.normal(size=len(positive)) * rng.integers(2) + gap * positive).round(1)
    auc, precision = measured(positive, scores, folds)
    for found in (auc.estimate(), precision.estimate(), auc.minus(auc).gain):
        assert found.low <= found.value <= found.high
        assert found.high - found.low > 0.05


@pytest.mark.parametrize("name", ["Rare positives, external", "Several slides a patient, 5 folds"])
def test_intervals_cover_the_truth_of_simulated_cohorts(name):
    figures = coverage.measure(coverage.SCENARIOS[name], cohorts=200, seed=2).values()
    assert np.mean([found["coverage"] for found in figures]) >= coverage.TARGET
    assert min(found["coverage"] for found in figures) >= 0.89  # 200 cohorts give ±3 points
    assert max(found["width"] / found["needed"] for found in figures) < 1.7


def test_the_simulations_truth_is_that_of_a_large_sample():
    world = coverage.Population(coverage.Scenario((160_000, 80_000, 40_000), 2.0, spread=1.3))
    _, labels, vectors = world.draw(np.random.default_rng(0))
    head = world.fit(labels[::500], vectors[::500])
    ranking = metrics.Ranking(labels == 2, vectors @ head[2])
    expected = ranking.exact(metrics.roc_area), ranking.exact(metrics.precision_area)
    assert world.truth([head], 2) == pytest.approx(expected, abs=0.01)
