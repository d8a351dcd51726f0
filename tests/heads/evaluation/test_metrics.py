import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from featstore_heads import metrics
from featstore_heads.evaluation.decision import fit_decision, platt, youden


@st.composite
def scored(draw):
    """Labels of both classes, and scores with few or many ties."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    positive = np.r_[True, False, rng.random(draw(st.integers(0, 60))) < 0.3]
    return positive, (rng.normal(size=len(positive)) + positive).round(draw(st.integers(0, 3)))


@given(scored())
def test_auc_and_average_precision_are_scikit_learns(case):
    ranking = metrics.Ranking(*case)
    assert ranking.exact(metrics.roc_area) == pytest.approx(roc_auc_score(*case))
    assert ranking.exact(metrics.precision_area) == pytest.approx(average_precision_score(*case))


def test_many_classes_are_each_judged_against_the_rest():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(3, size=50), rng.dirichlet(np.ones(3), 50)
    expected = roc_auc_score(labels, probabilities, multi_class="ovr")
    assert metrics.auc(labels, probabilities) == pytest.approx(expected)


@given(scored())
def test_the_threshold_reaches_the_best_point_of_the_roc_curve(case):
    positive, scores = case
    called = scores >= youden(positive, scores)
    false, true, _ = roc_curve(positive, scores)
    assert called[positive].mean() - called[~positive].mean() == pytest.approx(max(true - false))


@pytest.mark.parametrize("gap", [1, 20])
def test_calibration_is_a_logistic_fit_to_platts_targets(gap):
    positive = np.arange(100) < 20
    scores = np.random.default_rng(0).normal(size=100) + gap * positive
    targets = np.where(positive, 21 / 22, 1 / 82)
    expected = LogisticRegression(C=1e9, tol=1e-10).fit(
        np.tile(scores, 2)[:, None], np.repeat([1, 0], 100), np.r_[targets, 1 - targets]
    )
    assert platt(positive, scores) == pytest.approx(
        (expected.coef_[0, 0], expected.intercept_[0]), abs=1e-4
    )


@pytest.mark.parametrize("scores", [np.full(40, 0.5), np.linspace(0, 1, 40)])
def test_useless_or_reversed_scores_are_calibrated_to_the_class_share(scores):
    decision = fit_decision((np.arange(40) < 10) * 1, np.stack([1 - scores, scores], axis=1))
    assert decision.calibrate(np.array([0.1, 0.9]))[1] == pytest.approx(0.25, abs=0.01)
