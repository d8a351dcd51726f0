import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, recall_score, roc_auc_score

import featstore_heads
from featstore.store.records import Sampling
from featstore_heads.tasks import Task
from tests.heads import cohorts
from tests.heads.conftest import draw


def by_fold(table, measure, name="probability"):
    return [measure(own.label, own[name]) for _, own in table.groupby("fold")]


def test_every_figure_can_be_recomputed_from_the_tables(cohort, trained, tmp_path):
    featstore_heads.score(
        trained.model, cohort.path, out=tmp_path / "s.csv", locations=tmp_path / "l.csv"
    )
    slides = pd.read_csv(trained.model / "predictions.csv")
    columns = {"5x": "5x", "10x": "10x", "ensemble": "probability"}
    levels = {
        "slide": slides,
        "patient": slides.groupby("patient")[["fold", "label", *columns.values()]].mean(),
        "patch": pd.read_csv(tmp_path / "l.csv").merge(slides[["slide", "fold", "label"]]),
    }
    found = trained.results.metrics
    for level, table in levels.items():
        for column, name in columns.items():
            areas = by_fold(table, roc_auc_score, name)
            assert found.auc[column][level].folds == pytest.approx(areas, abs=1e-3)
            assert trained.auc[column][level] == pytest.approx(np.mean(areas), abs=1e-3)
            precision = np.mean(by_fold(table, average_precision_score, name))
            assert found.average_precision[column][level].value == pytest.approx(precision, 1e-3)
    assert 0.7 < trained.auc["ensemble"]["patch"] < 0.99
    assert (slides.call == (slides.probability >= slides.threshold)).all()
    expected = recall_score(slides.label, slides.call, average=None)
    assert [recall.value for recall in found.recall] == pytest.approx(expected)
    assert found.brier["calibrated"] == pytest.approx(
        brier_score_loss(slides.label, slides.calibrated)
    )
    assert trained.results.fold_slides == [[8, 4]] * 5
    assert json.loads((trained.model / "metrics.json").read_text())["auc"] == trained.auc


def test_more_rows_of_the_same_patients_do_not_narrow_the_interval(tmp_path):
    def width(name, slides):
        def draw(rng, rows, label, patient):
            own = np.random.default_rng(patient).normal(size=cohorts.DIM)
            return own + np.eye(cohorts.DIM)[label] + 0.01 * rng.normal(size=(rows, cohorts.DIM))

        options = {"draw": draw, "slides": slides, "scales": ["10x"], "name": name}
        result = cohorts.make(tmp_path, [0, 1] * 15, **options).train(tmp_path / name)
        found = result.results.metrics.auc["ensemble"]["patch"]
        return found.high - found.low

    assert width("three", 3) > 0.8 * width("one", 1) > 0.2


def test_a_result_that_rests_on_the_site_and_the_scanner_is_exposed(tmp_path):
    def draw(rng, rows, label, patient):
        return cohorts.shifted(rng, rows, patient // 40, patient)

    made = cohorts.make(
        tmp_path,
        [0, 0, 0, 0, 1] * 8 + [1, 1, 1, 1, 0] * 8,
        draw=draw,
        scales=["10x"],
        site=lambda patient: "AB"[patient // 40],
        mpp=lambda patient: (0.2525, 0.2527, 0.499, 0.5021)[patient // 20],
    )
    result = made.train(tmp_path / "model", site_column="site")
    site, resolution = result.results.confounders.values()
    assert result.auc["ensemble"]["slide"] > 0.7
    assert site.alone == pytest.approx(0.8, abs=0.03)
    assert site.within < 0.68
    for stratum, (_, own) in zip(
        site.strata, pd.DataFrame(result.predictions).groupby("site"), strict=True
    ):
        assert stratum.value == pytest.approx(roc_auc_score(own.label, own.probability))
    assert [stratum.name for stratum in resolution.strata] == ["0.253 µm/px", "0.499–0.502 µm/px"]
    assert "The site alone gives" in result.report.read_text(encoding="utf-8")


def test_a_result_that_rests_on_the_tissue_rule_is_exposed(tmp_path):
    def draw(rng, rows, label, patient):
        return cohorts.shifted(rng, rows, patient // 20, patient)

    labels = [0, 0, 0, 0, 1] * 4 + [1, 1, 1, 1, 0] * 4
    made = cohorts.make(tmp_path, labels, draw=draw, scales=["10x"])
    for patient, record in enumerate(made.store.records()):
        sampling = Sampling(stride_um=224, tissue_rule=1 + patient // 20)
        made.store.extend(record.model_copy(update={"sampling": sampling}), {})
    result = made.train(tmp_path / "model")
    found = result.results.confounders["tissue rule"]
    assert [(s.name, s.slides) for s in found.strata] == [("rule 1", [16, 4]), ("rule 2", [4, 16])]
    assert found.alone == pytest.approx(0.8, abs=0.05)
    assert "The tissue rule alone gives" in result.report.read_text(encoding="utf-8")


def test_pooled_and_per_class_figures_are_scikit_learns(tmp_path):
    names = ["a", "b", "rare"]
    made = cohorts.make(tmp_path, [0, 1] * 15 + [2] * 5, draw=draw, classes=names, scales=["10x"])
    result = made.train(tmp_path / "model")
    slides, found = pd.DataFrame(result.predictions), result.results.metrics
    areas = []
    for name, own in found.per_class.items():
        table = slides.assign(label=slides.label == name, probability=slides[f"probability_{name}"])
        areas.append(roc_auc_score(table.label, table.probability))
        assert own.pooled_auc.value == pytest.approx(areas[-1])
        assert own.auc.folds == pytest.approx(by_fold(table, roc_auc_score))
        assert own.pooled_average_precision.value == pytest.approx(
            average_precision_score(table.label, table.probability)
        )
        rates = recall_score(table.label, table.call == name, average=None)
        assert [own.specificity.value, own.sensitivity.value] == pytest.approx(rates)
    assert list(found.per_class) == names
    assert result.to_json()["pooled_auc"]["ensemble"]["slide"] == pytest.approx(np.mean(areas))


def test_repeats_are_pooled_one_at_a_time(cohort, tmp_path):
    result = cohort.train(tmp_path / "model", repeats=2, scales="10")
    repeats = pd.read_csv(result.model / "repeats.csv").groupby("repeat")
    expected = [roc_auc_score(own.label, own.probability) for _, own in repeats]
    assert result.results.metrics.pooled_auc["ensemble"]["slide"].folds == pytest.approx(expected)


def test_held_out_predictions_do_not_stay_in_memory(tmp_path, monkeypatch):
    made = cohorts.make(tmp_path, list(range(10)) * 3, rows=2000, classes="abcdefghij")
    held, evaluate = [], Task.evaluate

    def evaluate_and_record(*arguments):
        held.append(tracemalloc.get_traced_memory()[0])
        return evaluate(*arguments)

    monkeypatch.setattr(Task, "evaluate", evaluate_and_record)
    tracemalloc.start()
    try:
        made.train(tmp_path / "model", folds=3)
    finally:
        tracemalloc.stop()
    one_scale = 30 * 2000 * 10 * 4
    assert held[0] < one_scale
