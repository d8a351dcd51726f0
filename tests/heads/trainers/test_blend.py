import hashlib
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import featstore_heads
from featstore_heads.data import bags
from featstore_heads.data.summaries import summarise
from featstore_heads.trainers import choose_head
from featstore_heads.trainers.ridge import ridge_regressions
from tests.heads import cohorts
from tests.heads.cohorts import DIM, column

one_scale = partial(cohorts.make, scales=["10x"])


def documented_summary(rows):
    """As docs/model-format.md defines it."""
    rows, dim = rows.astype(float), rows.shape[1]
    stream = hashlib.shake_128(b"featstore").digest(32768 + dim)
    signs = 2.0 * np.unpackbits(np.frombuffer(stream, np.uint8)) - 1
    directions = signs[:262144].reshape(256, 1024)[np.arange(dim) % 256]
    along = rows * signs[262144:][:dim] @ directions
    return np.r_[rows.mean(axis=0), rows.std(axis=0), along.std(axis=0)]


@pytest.mark.parametrize("shape", [(1, 5), (40, 5), (30, 192), (700, 300), (70, 2560)])
def test_a_summary_is_the_mean_and_the_deviations(shape):
    rows = (np.random.default_rng(0).normal(size=shape) + 200).astype(np.float16)
    np.testing.assert_allclose(summarise(rows), documented_summary(rows), rtol=1e-4)


@pytest.mark.parametrize("width", [7, 90])
def test_the_regressions_are_scikit_learns(width):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(40, width)).astype(np.float32), rng.normal(size=(2, 40))
    weights = rng.random((3, 40)) * (rng.random((3, 40)) > 0.3)
    weights /= weights.sum(axis=1, keepdims=True)
    slopes, intercepts = ridge_regressions(features, targets, weights, (0.1, 3))
    for at in np.ndindex(2, 3):
        plain = Ridge((0.1, 3)[at[0]]).fit(features, targets.T, sample_weight=weights[at[1]])
        np.testing.assert_allclose(slopes[at], plain.coef_, atol=1e-3)
        np.testing.assert_allclose(intercepts[at], plain.intercept_, atol=1e-3)


def test_the_default_is_the_blend_unless_an_option_means_the_mlp():
    asked = [(None, None), ("paper", None), (None, 3)]
    assert [choose_head(None, *own).name for own in asked] == ["blend", "mlp", "mlp"]


def test_saved_tensors_mean_what_the_model_format_says(cohort, tmp_path):
    result = cohort.train(tmp_path / "model", head=None, scales=10)
    assert "blend of seven" in result.report.read_text() and result.head.name == "blend"
    first = result.predictions[0]
    saved = load_file(result.model / f"heads/10x-r1f{first['fold']}.safetensors")
    rows = cohort.store[first["slide"]].features("10x")
    logits = saved["slide"] @ np.r_[documented_summary(rows), 1]
    assert softmax(logits)[1] == pytest.approx(first["probability"], abs=1e-4)
    featstore_heads.score(result, cohort.path, out=tmp_path / "s", locations=tmp_path / "l.csv")
    logits = (rows - saved["center"]) @ saved["weight"].T + saved["bias"]
    found = column(cohorts.read_csv(tmp_path / "l.csv")[: len(rows)], "probability")
    assert found == pytest.approx(softmax(logits, axis=1)[:, 1], abs=1e-4)


def test_it_sees_how_rows_vary_together_where_means_are_alike(tmp_path):
    def draw(rng, rows, label, patient):
        values = rng.normal(size=(rows, DIM))
        values[:, :4] += 2 * rng.normal(size=(rows, 1)) * [1, 1, 2 * label - 1, 2 * label - 1]
        return values

    made = one_scale(tmp_path, [0, 1] * 20, draw=draw, rows=40)
    assert made.train(tmp_path / "line").auc["10x"]["slide"] < 0.7
    assert made.train(tmp_path / "blend", head="blend").auc["10x"]["slide"] > 0.97


def test_classes_along_one_axis_are_all_called(tmp_path):
    def draw(rng, rows, label, patient):
        return rng.normal(size=(rows, DIM)) + label

    made = one_scale(tmp_path, [*range(6)] * 10, draw=draw, classes="abcdef")
    rows = made.train(tmp_path / "model", head="blend").predictions
    assert np.mean([row["call"] == row["label"] for row in rows]) > 0.85


@pytest.mark.parametrize(("dim", "rows"), [(1, 1), (300, 1), (300, 3)])
def test_the_smallest_cohort_trains(dim, rows, tmp_path):
    def draw(rng, rows, label, patient):
        return rng.normal(size=(rows, dim)) + 9 * label

    made = one_scale(tmp_path, [0, 1] * 3, draw=draw, rows=rows)
    assert made.train(tmp_path / "model", head="blend", folds=3).auc["10x"]["slide"] == 1


def test_a_folds_threshold_and_calibration_are_blind_to_its_labels(cohort, trained, tmp_path):
    tested = {row["slide"] for row in trained.predictions if row["fold"] == 1}
    flipped = [r | {"label": 1 - r["label"]} if r["slide"] in tested else r for r in cohort.table]
    options = {"head": "blend", "folds_from": trained.model}
    first, second = (
        cohort.train(tmp_path / "m", labels=labels, **options).predictions
        for labels in (cohort.labels, cohorts.write_csv(tmp_path / "flipped.csv", flipped))
    )
    for a, b in zip(first, second, strict=True):
        same = (a["threshold"], a["calibrated"]) == (b["threshold"], b["calibrated"])
        assert same == (a["slide"] in tested)


def test_noise_that_can_be_learnt_by_heart_gives_no_confidence(tmp_path):
    made = one_scale(tmp_path, [0, 1] * 30, draw=lambda rng, n, *_: rng.normal(size=(n, 400)))
    rows = made.train(tmp_path / "model", head="blend").predictions
    assert np.abs(column(rows, "calibrated") - 0.5).mean() < 0.15


def test_each_slide_is_summarised_once(cohort, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(bags, "summarise", lambda rows: calls.append(1) or summarise(rows))
    cohort.train(tmp_path / "model", head="blend", scales=10, repeats=2)
    assert len(calls) == len(cohort.table)


def test_each_region_rule_is_scored_as_in_training(tmp_path):
    def draw(rng, rows, label, patient):
        values = rng.normal(size=(rows, DIM))
        values[:8, :2] += [0.7 * label, 5]
        return values

    made = cohorts.make(tmp_path, [0, 1] * 10, draw=draw, rows=24)
    for slide in made.store.slide_ids:
        made.store.set_outlines(slide, [cohorts.top_rows(2)])
    result = made.train(tmp_path / "model", head="blend", region="Tumour")
    labels, folds = (column(result.predictions, name) for name in ("label", "fold"))
    for rule, name in {"Tumour": "outlined", "auto": "detected", "tissue": "tissue"}.items():
        rows = featstore_heads.score(result, made.path, out=tmp_path / "o.csv", region=rule).rows
        scores = column(rows, "probability")
        areas = [roc_auc_score(labels[folds == f], scores[folds == f]) for f in range(1, 6)]
        reported = result.to_json()["detection"]["auc"][name]["slide"]
        assert np.mean(areas) == pytest.approx(reported["value"])
