import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import featstore
import featstore_heads
from featstore.errors import FeatstoreError, FeatureSpaceError, SettingsError
from featstore.store import Geometry, SlideRecord
from featstore.store.creation import ensure_store, foreign_space
from featstore_cli.commands import main
from featstore_heads import ModelError, score
from tests.heads import cohorts
from tests.heads.cohorts import DIM, column


def direct(folder, slide, folds):
    """(N,) probabilities from the weight files, as docs/model-format.md describes them."""
    found = []
    for scale in ("5x", "10x"):
        for fold in folds:
            head = load_file(folder / f"heads/{scale}-r1f{fold}.safetensors")
            logits = (slide.features(scale) - head["center"]) @ head["weight"].T + head["bias"]
            found.append(softmax(logits, axis=1)[:, 1])
    return np.mean(found, axis=0)


def test_new_slides_get_the_mean_over_folds_scales_and_rows(trained, newcomers, tmp_path):
    result = score(trained.model, newcomers.path, out=tmp_path / "s.csv", labels=newcomers.labels)
    rows = cohorts.read_csv(tmp_path / "s.csv")
    for row in rows:
        expected = direct(trained.model, newcomers.store[row["slide"]], range(1, 6)).mean()
        assert float(row["probability"]) == pytest.approx(expected, abs=1e-5)
        assert row["call"] == str(int(expected >= trained.results.threshold))
        assert (row["in_training"], row["locations"]) == ("no", "12")
    expected = roc_auc_score(column(rows, "label"), column(rows, "probability"))
    assert result.auc["ensemble"]["slide"] == pytest.approx(expected)
    assert "External validation" in result.report.read_text(encoding="utf-8")


def test_training_slides_and_their_patients_get_only_the_fold_that_tested_them(
    cohort, trained, tmp_path
):
    made = cohorts.make(tmp_path, [0, 1, 0, 1], name="x", seed=7)
    old, tested = cohort.store["s002-0"], trained.predictions[4]
    features = {scale: old.features(scale) for scale in ("5x", "10x")}
    made.store.add_slide("renamed", centers=old.centers, mpp=0.5, features=features)
    made.table[0]["patient"] = " SP002"
    made.table.append({"slide": "renamed", "patient": "", "label": 1})
    table = cohorts.write_csv(made.labels, made.table)

    for option in ("slide_table", "labels"):
        result = score(trained.model, made.path, out=tmp_path / "s.csv", **{option: table})
        renamed, sibling, *others = result.rows
        assert [row["in_training"] for row in result.rows] == ["slide", "patient", *["no"] * 3]
        assert renamed["probability"] == pytest.approx(tested["probability"])
        assert renamed["threshold"] == tested["threshold"]
        assert others[0]["threshold"] == trained.results.threshold
        expected = direct(trained.model, made.store["x000-0"], [tested["fold"]]).mean()
        assert sibling["probability"] == pytest.approx(expected, abs=1e-5)
    assert result.validation.slides == 3


def test_labels_of_training_slides_are_no_external_validation(cohort, trained, tmp_path):
    result = score(trained.model, cohort.path, out=tmp_path / "s.csv", labels=cohort.labels)
    assert (result.slides, result.validation, result.report) == (60, None, None)


def test_slides_unlike_the_training_slides_are_flagged(trained, newcomers, tmp_path):
    odd = cohorts.make(tmp_path, [0] * 3, draw=lambda *given: cohorts.shifted(*given) + 3, name="z")
    rows = score(trained.model, [newcomers.path, odd.path], out=tmp_path / "s.csv").rows
    assert [row["unlike_training"] for row in rows] == [False] * 20 + [True] * 3


def test_another_feature_space_or_a_probe_that_disagrees_is_refused(trained, tmp_path):
    other = featstore.create_store(tmp_path / "o", encoder="other", dims={"5x": DIM, "10x": DIM})
    with pytest.raises(FeatureSpaceError, match="synthetic against other"):
        score(trained.model, other, out=tmp_path / "s.csv")

    probe = np.random.default_rng(0).normal(size=(2, DIM)).astype(np.float32)
    space = foreign_space("synthetic", {"10x": DIM}, 224)
    for name, error in (("a", 0), ("b", 1e-4), ("c", 0.2)):
        ensure_store(tmp_path / f"{name}.zarr", space, {"10x": probe + error}, {})
    a, b, c = (cohorts.make(tmp_path, [0, 1] * 5, scales=["10x"], name=name) for name in "abc")
    a.train(tmp_path / "model")
    assert score(tmp_path / "model", b.path, out=tmp_path / "s.csv").slides == 10
    with pytest.raises(FeatureSpaceError, match="probes disagree at 10x"):
        score(tmp_path / "model", c.path, out=tmp_path / "s.csv")


def test_scores_never_overwrite_the_labels(trained, newcomers):
    with pytest.raises(SettingsError, match="already uses"):
        score(trained.model, newcomers.path, out=newcomers.labels, labels=newcomers.labels)


def test_a_heatmap_that_cannot_be_written_fails_the_command(trained, newcomers, tmp_path):
    last = newcomers.store.slide_ids[-1]
    (tmp_path / f"maps/{last}.png").mkdir(parents=True)
    with pytest.raises(FeatstoreError, match=rf"{last}\.png exists"):
        score(trained.model, newcomers.path, out=tmp_path / "s.csv", heatmaps=tmp_path / "maps")
    assert not (tmp_path / "s.csv").exists()


def test_heatmaps_put_each_probability_where_its_location_is(trained, tmp_path):
    store = cohorts.make(tmp_path, [1], name="h").store
    rows = (np.eye(DIM)[[0] * 4 + [1] * 4] * 9).astype(np.float16)
    thumbnail = np.full((300, 300, 3), 255, np.uint8)
    thumbnail[100:150, 100:200] = (0, 160, 0)  # under the top row of locations
    geometry = Geometry(mpp=(0.5, 0.5), bounds_origin=(1000, 500))
    record = SlideRecord(
        id="../a b", status="done", fingerprint="f", geometry=geometry, thumbnail_mpp=8.96
    )
    centers = cohorts.centers(8) + 1792
    store.commit(record, {"centers": centers, "5x": rows, "10x": rows, "thumbnail": thumbnail})
    score(trained.model, store, out=tmp_path / "s.csv", heatmaps=tmp_path / "maps")

    tiles = json.loads(next((tmp_path / "maps").glob("*a%20b.geojson")).read_text())["features"]
    rings = np.array([tile["geometry"]["coordinates"][0] for tile in tiles])
    assert rings[:, :4].mean(axis=1) == pytest.approx(centers - (1000, 500))
    assert (np.ptp(rings, axis=1) == cohorts.STEP).all()
    found = [tile["properties"]["measurements"]["probability of 1"] for tile in tiles]
    assert found == pytest.approx(direct(trained.model, store["../a b"], range(1, 6)), abs=1e-5)

    picture = np.asarray(Image.open(next((tmp_path / "maps").glob("*a%20b.png")))).astype(int)
    tissue, *_, ensemble = np.array_split(picture[:-30], 4, axis=1)
    green = np.argwhere((tissue == (0, 160, 0)).all(axis=2))
    redness = ensemble[..., 0] - ensemble[..., 2]
    blue, red = np.argwhere(redness < -40), np.argwhere(redness > 40)
    assert blue[:, 0].min() == pytest.approx(green[:, 0].min(), abs=3)
    assert blue[:, 0].max() < red[:, 0].min()
    assert len(blue) == pytest.approx(len(red), rel=0.03)


@pytest.fixture(scope="module")
def outlined(tmp_path_factory):
    """The top third of each slide is tumour, and only that tells the label. The last ten slides
    have no outlines, and the other tissue varies wildly from slide to slide."""

    def draw(rng, rows, label, patient):
        values = rng.normal(size=(rows, DIM))
        values[:8, [0, 5]] += 2 * label, 6
        values[8:, 0] += 4 * rng.normal()
        return values

    made = cohorts.make(tmp_path_factory.mktemp("outlined"), [0, 1] * 20, draw=draw, rows=24)
    for row in made.table[:30]:
        made.store.set_outlines(row["slide"], [cohorts.top_rows(2), cohorts.top_rows(3, "Stroma")])
    return made


@pytest.fixture(scope="module")
def regional(outlined, tmp_path_factory):
    return outlined.train(tmp_path_factory.mktemp("regional") / "model", region="tumour")


def test_a_store_with_outlines_needs_a_choice_of_rows(outlined, tmp_path):
    with pytest.raises(SettingsError, match="Stroma, Tumour"):
        outlined.train(tmp_path / "model")
    for region, slides, rows in (("any", 30, 12), ("tissue", 40, 24)):
        found = outlined.train(tmp_path / "model", region=region).predictions
        assert column(found, "locations").tolist() == [rows] * slides


def test_slides_without_the_region_are_left_out_and_counted(regional):
    assert regional.slides == 30
    assert list(regional.results.left_out.values()) == ["no 'Tumour' outline"] * 10
    assert set(column(regional.predictions, "locations")) == {8}
    assert "10 left out" in regional.report.read_text(encoding="utf-8")


def test_a_model_remembers_how_much_of_a_patch_must_be_inside(tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 5, scales=["10x"])
    for row in made.table:
        made.store.set_outlines(row["slide"], [cohorts.top_rows(1.6)])
    made.train(tmp_path / "model", region="any", min_region_fraction=0.9)
    for options, expected in (({}, 4), ({"min_region_fraction": 0.5}, 8)):
        rows = score(tmp_path / "model", made.path, out=tmp_path / "o.csv", **options).rows
        assert set(column(rows, "locations")) == {expected}


def test_a_slide_without_the_models_region_is_refused(outlined, regional, newcomers, tmp_path):
    out = tmp_path / "s.csv"
    with pytest.raises(FeatstoreError, match=r"--region auto.*--region tissue"):
        score(regional.model, newcomers.path, out=out)
    assert not out.exists()
    command = ["score", str(regional.model), outlined.path, "--out", str(out), "--json"]
    run = CliRunner().invoke(main, command)
    assert (run.exit_code, len(json.loads(run.stdout)["refused"])) == (1, 10)
    assert len(cohorts.read_csv(out)) == 30
    assert CliRunner().invoke(main, [*command, "--region", "tissue"]).exit_code == 0
    assert {(row["region"], row["locations"]) for row in cohorts.read_csv(out)} == {
        ("tissue", "24")
    }


def test_the_detector_stands_in_for_outlines(outlined, regional, trained, tmp_path):
    found = regional.results.detection
    areas = {way: levels["slide"].value for way, levels in found.by_rule.items()}
    assert areas["outlined"] == regional.auc["ensemble"]["slide"]
    assert areas["detected"] > 0.95 > 0.85 > areas["tissue"]
    assert found.dice > 0.9
    assert "Detected region" in regional.report.read_text(encoding="utf-8")

    options = {"out": tmp_path / "s.csv", "region": "auto", "labels": outlined.labels}
    result = featstore_heads.score(regional.model, outlined.path, **options)
    assert result.validation.slides == 10
    assert result.auc["ensemble"]["slide"] > 0.95
    assert np.median(column(result.rows, "locations")) == 8
    with pytest.raises(ModelError, match="no region detector"):
        score(trained.model, outlined.path, **options)
