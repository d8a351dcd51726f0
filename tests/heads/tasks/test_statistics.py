"""The survival statistics and the ridge models against scikit-survival, scikit-learn and SciPy."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_curve
from sklearn.preprocessing import scale
from sksurv.compare import compare_survival
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from featstore_heads.evaluation import survival
from featstore_heads.evaluation.intervals import Bootstrap
from featstore_heads.evaluation.measure import Items
from featstore_heads.evaluation.regression import Pearson
from featstore_heads.evaluation.roc import GRID, roc_by_class
from featstore_heads.trainers.losses import CoxLoss, CrossEntropy, SquaredError
from featstore_heads.trainers.penalised import fit_penalised


def follow_up(rng, risks):
    """With many tied times."""
    ends, lost = rng.exponential(8 * np.exp(-risks)), rng.exponential(15, len(risks))
    return np.c_[np.minimum(ends, lost).round(), ends < lost]


def structured(targets):
    return Surv.from_arrays(targets[:, 1] > 0, targets[:, 0])


@pytest.mark.parametrize("seed", range(3))
def test_survival_statistics(seed):
    rng = np.random.default_rng(seed)
    risks = rng.normal(size=80).round(1)
    targets, high = follow_up(rng, risks), risks > 0
    event, time = targets[:, 1] > 0, targets[:, 0]
    assert survival.Concordance().exact(targets, risks[:, None]) == pytest.approx(
        concordance_index_censored(event, time, risks)[0]
    )
    ours = survival.kaplan_meier(targets)
    times, shares, band = kaplan_meier_estimator(event, time, conf_type="log-log")
    np.testing.assert_allclose(
        ours[1:], np.vstack([shares, band])[:, np.isin(times, ours.times)], atol=1e-9
    )
    assert survival.log_rank(targets, high) ** 2 == pytest.approx(
        compare_survival(structured(targets), high)[0]
    )
    cox = CoxPHSurvivalAnalysis(ties="efron").fit(high[:, None] * 1.0, structured(targets))
    log_ratio, error = survival.log_hazard_ratio(targets, high)
    assert log_ratio == pytest.approx(cox.coef_[0], abs=1e-5)
    # A ridge penalty shrinks the estimate by its share of the information.
    shrunk = CoxPHSurvivalAnalysis(0.01, ties="efron").fit(high[:, None] * 1.0, structured(targets))
    assert error**2 == pytest.approx((cox.coef_[0] / shrunk.coef_[0] - 1) / 0.01, rel=0.01)
    assert survival.log_hazard_ratio(targets, event) is None


@pytest.mark.parametrize("width", [5, 90])
def test_ridge_models(width):
    rng = np.random.default_rng(width)
    x = rng.normal(size=(60, width)) * rng.uniform(1, 9, width) + 5
    z, total = scale(x), 60 * width
    strengths = np.array([0.02])

    loss = CoxLoss(follow_up(rng, z[:, 0]))
    theirs = CoxPHSurvivalAnalysis(0.02 * total * loss.curvature).fit(z, structured(loss.targets))
    ours = fit_penalised(x, loss, strengths=strengths)
    np.testing.assert_allclose(ours(x)[:, 0], theirs.predict(z), atol=5e-3)

    loss = CrossEntropy(np.digitize(z[:, 0] + rng.normal(size=60), [-1, 0.5]), 3)
    theirs = LogisticRegression(C=1 / (0.02 * total * loss.curvature), tol=1e-8).fit(
        z, loss.targets
    )
    ours = fit_penalised(x, loss, strengths=strengths)
    np.testing.assert_allclose(ours(x), theirs.decision_function(z), atol=5e-3)

    y = z[:, :1] + rng.normal(size=(60, 1))
    ours = fit_penalised(x, SquaredError(y))
    theirs = RidgeCV(ours.strengths * total).fit(z, y[:, 0])
    np.testing.assert_allclose(ours(x)[:, 0], theirs.predict(z), atol=1e-6)


def test_features_that_never_vary_give_the_mean():
    x, y = np.full((12, 3), 0.1), np.arange(12.0)[:, None]
    assert fit_penalised(x, SquaredError(y))(x + 1) == pytest.approx(5.5)
    assert not fit_penalised(x, CoxLoss(np.c_[y, np.ones(12)]))(x + 1).any()


@pytest.mark.parametrize("measure", [survival.Concordance(), Pearson()])
def test_intervals_hold_their_estimate_and_cover_the_truth(measure):
    def draw(rng, count):
        scores = rng.normal(size=(count, 1))
        if isinstance(measure, Pearson):
            return scores + rng.standard_t(5, (count, 1)), scores
        return follow_up(rng, scores[:, 0]), scores

    rng, covered = np.random.default_rng(0), []
    truth = measure.exact(*draw(rng, 3000))
    bootstrap = Bootstrap(map(str, range(50)), 0, cross_validated=False)
    for _ in range(200):
        found = measure.statistic([Items(*draw(rng, 50), np.arange(50))], bootstrap).estimate()
        assert found.low < found.value < found.high
        covered.append(found.low <= truth <= found.high)
    assert 0.91 <= np.mean(covered) < 1


def test_a_roc_curve_is_scikit_learns_and_its_band_covers_the_truth():
    rng, labels, covered = np.random.default_rng(0), np.arange(80) % 2, []
    bootstrap = Bootstrap(map(str, range(80)), 0, cross_validated=False)
    for _ in range(60):
        scores = rng.normal(size=(80, 2)) + labels[:, None]
        roc = roc_by_class([Items(labels, scores, np.arange(80))], bootstrap)[1]
        low, high = roc.band()
        covered.append(low[220] <= 0.8413 <= high[220])  # Φ(1), at a specificity of a half
    false, true, _ = roc_curve(labels, scores[:, 1])
    assert roc.sensitivity == pytest.approx(np.interp(GRID + 1e-9, false, true))
    assert np.mean(covered) > 0.88
    assert high[220] - low[220] < 0.45
