"""Ensembles of feature sets, on one grid and on several."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import featstore
import featstore_heads
from featstore.errors import SettingsError
from featstore.exchange import merge
from featstore_heads.comparison.models import compare_models
from tests.heads import cohorts
from tests.heads.cohorts import STEP, column, read_csv

PATIENTS, ROWS = 20, 12
COARSE = cohorts.centers(ROWS)
FINE = (COARSE[:, None] + np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)]) * STEP / 4).reshape(-1, 2)


def made(folder, sets, *, lacking=(), name="s"):
    """A store with each of `sets` on its centres. The `lacking` slides have only the first."""
    rng, parts = np.random.default_rng(len(name)), []
    for at, (set_name, centers) in enumerate(sets.items()):
        part = featstore.create_store(
            folder / f"{name}{at}.zarr", encoder=f"encoder {at}", dims={set_name: cohorts.DIM}
        )
        for n in (n for n in range(PATIENTS) if not at or n not in lacking):
            rows = rng.normal(size=(len(centers), cohorts.DIM)) + 0.4 * (n % 2)
            features = {set_name: rows}
            slide = f"{name}{n:02}"
            part.add_slide(slide, centers=centers, mpp=0.5, features=features, fingerprint=slide)
        parts.append(part)
    merge(parts, folder / f"{name}.zarr", origins="lab")
    table = [
        {"slide": f"{name}{n:02}", "patient": f"{name}P{n}", "label": n % 2}
        for n in range(PATIENTS)
    ]
    store = featstore.open_store(folder / f"{name}.zarr")
    return cohorts.Synthetic(store, table, cohorts.write_csv(folder / f"{name}.csv", table))


def scored(model, store, folder, **options):
    outputs = {"locations": folder / "rows.csv", "heatmaps": folder / "maps"}
    result = featstore_heads.score(model, store, out=folder / "scores.csv", **outputs | options)
    return result, read_csv(folder / "rows.csv")


def test_sets_on_one_grid_are_averaged_by_location(tmp_path):
    cohort = made(tmp_path, {"10x": COARSE, "vit-10x": COARSE})
    trained = cohort.train(tmp_path / "model")
    assert list(trained.auc) == ["10x", "vit-10x", "ensemble"]
    assert "patch" in trained.auc["ensemble"]
    _, rows = scored(trained.model, cohort.store, tmp_path)
    assert len(rows) == PATIENTS * ROWS
    expected = (column(rows, "10x") + column(rows, "vit-10x")) / 2
    assert column(rows, "probability") == pytest.approx(expected, abs=2e-6)


def test_sets_on_different_grids_are_averaged_by_slide(tmp_path):
    grids = {"10x": COARSE, "vit-20x": FINE}
    cohort = made(tmp_path, grids)
    trained = cohort.train(tmp_path / "model")
    assert ["patch" in levels for levels in trained.auc.values()] == [True, True, False]
    for name in grids:
        alone = cohort.train(tmp_path / name, sets=name)
        expected = column(alone.predictions, "probability")
        assert column(trained.predictions, name) == pytest.approx(expected)
        assert trained.auc[name] == pytest.approx(alone.auc["ensemble"])
    expected = sum(column(trained.predictions, name) for name in grids) / 2
    assert column(trained.predictions, "probability") == pytest.approx(expected)
    assert "ensemble is by slide" in trained.report.read_text()

    others = made(tmp_path, grids, name="new")
    result, rows = scored(trained.model, others.store, tmp_path, labels=others.labels)
    truth = [row["label"] for row in others.table]
    area = roc_auc_score(truth, column(result.rows, "probability"))
    assert result.auc["ensemble"]["slide"] == pytest.approx(area)
    for name, centers in grids.items():
        own = [row for row in rows if row["slide"] == "new00" and row[name]]
        np.testing.assert_array_equal(np.stack([column(own, "x"), column(own, "y")], 1), centers)
        assert column(own, name).mean() == pytest.approx(result.rows[0][name], abs=1e-5)
    squares = json.loads((tmp_path / "maps" / "new00.geojson").read_text())["features"]
    sides = [np.ptp(square["geometry"]["coordinates"][0], axis=0)[0] for square in squares]
    assert sides == [STEP] * len(COARSE) + [STEP / 2] * len(FINE)
    assert Image.open(tmp_path / "maps" / "new00.png").width > 2 * 640

    models = [trained.model, tmp_path / "10x"]
    table = compare_models(models, tmp_path / "compared", stores=cohort.store).tables["label"]
    assert table.auc["model"]["vit-20x"]["patch"] == pytest.approx(trained.auc["vit-20x"]["patch"])


def test_a_region_and_its_detector_apply_to_each_grid(tmp_path):
    cohort = made(tmp_path, {"10x": COARSE, "vit-20x": FINE})
    for slide in cohort.store:
        cohort.store.set_outlines(slide, [cohorts.top_rows(1)])
    trained = cohort.train(tmp_path / "model", region="Tumour")
    assert list(trained.results.detection.by_rule["detected"]) == ["slide"]
    _, rows = scored(trained.model, cohort.store, tmp_path)
    assert len(rows) == PATIENTS * 5 * cohorts.WIDTH and column(rows, "y").max() < STEP
    _, rows = scored(trained.model, cohort.store, tmp_path, region="auto")
    assert {bool(row["10x"]) for row in rows} == {True, False}


def test_a_set_that_some_slides_lack_never_shrinks_a_cohort_unasked(tmp_path):
    cohort = made(tmp_path, {"10x": COARSE, "vit-10x": COARSE}, lacking=(0, 1))
    with pytest.raises(SettingsError, match=r"2 of the 20 .*s00, s01.* vit-10x.*--sets 10x,"):
        cohort.train(tmp_path / "model")
    assert cohort.train(tmp_path / "model", sets="10x").slides == PATIENTS

    said = []
    trained = cohort.train(tmp_path / "model", sets="10x,vit", log=said.append)
    assert trained.results.left_out == dict.fromkeys(["s00", "s01"], "no vit-10x features")
    assert "no vit-10x features" in said[0]
    result, _ = scored(trained.model, cohort.store, tmp_path, log=said.append)
    assert list(result.refused) == ["s00", "s01"] and result.slides == PATIENTS - 2
