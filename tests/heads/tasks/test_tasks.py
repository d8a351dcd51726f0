import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.stats import pearsonr
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score
from sksurv.metrics import concordance_index_censored

import featstore.exchange
import featstore_heads
from featstore.annotations import annotate
from featstore.errors import FeatstoreError, SettingsError
from featstore_cli.commands import main
from featstore_heads import Fit, Prediction, score
from featstore_heads.comparison.models import compare_models
from tests.heads import cohorts
from tests.heads.tasks.conftest import OPTIONS, make, train

MEASURES = {
    "survival": lambda t, c: concordance_index_censored(t.event > 0, t.time, t[c])[0],
    "regression": lambda t, c: pearsonr(t.label, t[c])[0],
    "classification": lambda t, c: roc_auc_score(t.label == "high", t[c]),
}
NAMES = {"survival": ("c_index", "risk"), "regression": ("pearson", "prediction")}
each_task = pytest.mark.parametrize("kind", NAMES)


def by_fold(table, kind, column):
    return [MEASURES[kind](own, column) for _, own in table.groupby("fold")]


@each_task
def test_the_figures_are_those_of_other_libraries(models, kind):
    (name, column), result = NAMES[kind], models[kind]
    slides = pd.read_csv(result.model / "predictions.csv")
    assert (slides.groupby("patient").fold.nunique() == 1).all()
    patients, found = slides.groupby("patient").mean(numeric_only=True), result.to_json()
    assert found.keys() & {"auc", "c_index", "pearson"} == {name}
    for level, table in (("slide", slides), ("patient", patients)):
        for features, own in {"5x": "5x", "ensemble": column}.items():
            expected = np.mean(by_fold(table, kind, own))
            assert found[name][features][level] == pytest.approx(expected, abs=1e-6)
    estimate = result.results.estimates["ensemble"]["patient"]
    assert {"survival": 0.5, "regression": 0}[kind] < estimate.low < estimate.value < estimate.high
    metrics = result.results.metrics
    if kind == "regression":
        pair = patients.label, patients.prediction
        assert metrics.r_squared["patient"].value == pytest.approx(r2_score(*pair))
        assert metrics.mean_absolute_error["patient"].value == pytest.approx(
            mean_absolute_error(*pair)
        )
    else:
        high = patients.risk > patients.threshold
        assert metrics.risk_groups["high"].events == patients.event[high].sum()
        assert metrics.hazard_ratio.value > 1.5


@each_task
def test_scoring_validating_packing_and_drawing(models, clinic, other_clinic, kind, tmp_path):
    (name, column), model = NAMES[kind], models[kind].model
    again = score(model, clinic.path, out=tmp_path / "own.csv", labels=clinic.labels)
    assert [row[column] for row in again.rows] == pytest.approx(
        [row[column] for row in models[kind].predictions], abs=1e-4
    )
    assert not again.to_json().keys() & {"auc", "c_index", "pearson"}

    files = {"out": tmp_path / "s.csv", "locations": tmp_path / "l.csv", "heatmaps": tmp_path / "h"}
    new = score(model, other_clinic.path, labels=other_clinic.labels, **files)
    expected = MEASURES[kind](pd.read_csv(new.out), column)
    assert new.to_json()[name]["ensemble"]["patient"] == pytest.approx(expected, abs=1e-6)
    assert "External validation" in new.report.read_text(encoding="utf-8")
    locations = pd.read_csv(files["locations"]).groupby("slide")[column].mean()
    assert pearsonr(locations, [row["hidden"] for row in other_clinic.table])[0] > 0.8
    squares = json.loads((tmp_path / "h/n000-0.geojson").read_text())["features"]
    assert len({tuple(square["properties"]["color"]) for square in squares}) > 4

    featstore.exchange.pack(model, tmp_path / "m.zip")
    packed = score(tmp_path / "m.zip", other_clinic.path, labels=other_clinic.labels, **files)
    assert [row[column] for row in packed.rows] == [row[column] for row in new.rows]
    assert name not in packed.to_json()


@each_task
def test_models_are_compared_by_their_own_measure(models, clinic, kind, tmp_path):
    name, first = NAMES[kind][0], models[kind]
    second = train(clinic, tmp_path / "b", kind, head="linear", folds_from=first.model, sets="5x")
    (found,) = compare_models([first.model, second.model], tmp_path / "c").to_json()[name].values()
    assert found[kind]["ensemble"] == pytest.approx(getattr(first, name)["ensemble"])
    gains = pd.read_csv(tmp_path / "c/differences.csv").set_index(["scale", "level"]).difference
    ours, theirs = (getattr(own, name)["ensemble"]["patient"] for own in (second, first))
    assert gains["ensemble", "patient"] == pytest.approx(ours - theirs)
    with pytest.raises(FeatstoreError, match="their tasks are"):
        compare_models([first.model, models["classification"].model], tmp_path / "d")


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_image_and_a_covariate_together_beat_each_alone(models, kind):
    found, table = (
        models[kind].results,
        pd.read_csv(models[kind].model / "covariate-predictions.csv"),
    )
    values = {name: np.mean(by_fold(table, kind, name)) for name in found.clinical.models}
    for name, levels in found.clinical.models.items():
        assert levels["slide"].value == pytest.approx(values[name])
    assert found.clinical.models["image"]["slide"] == found.estimates["ensemble"]["slide"]
    gain = found.clinical.differences["both - clinical"]["slide"].gain
    assert gain.value == pytest.approx(values["both"] - values["clinical"])
    assert values["both"] > max(values["image"], values["clinical"]) + 0.03


@pytest.mark.parametrize(
    ("kind", "head"), [("survival", None), ("regression", None), ("classification", "linear")]
)
def test_a_test_folds_targets_have_no_part_in_its_scores(clinic, models, kind, head, tmp_path):
    fold = [row["slide"] for row in models[kind].predictions if row["fold"] == 1]
    table = pd.DataFrame(clinic.table).set_index("slide")
    columns = ["days", "status", "size", "grade"]
    table.loc[fold, columns] = table.loc[fold[::-1], columns].to_numpy()
    table.to_csv(tmp_path / "other.csv")
    options = {"folds_from": models[kind].model, "covariate": "age", "head": head, "sets": "5x"}
    for name, labels in (("a", clinic.labels), ("b", tmp_path / "other.csv")):
        train(clinic, tmp_path / name, kind, labels=labels, **options)
    a, b = (pd.read_csv(tmp_path / name / "covariate-predictions.csv") for name in "ab")
    scores = ["image", "clinical", "both"]
    assert a[a.fold == 1][scores].equals(b[b.fold == 1][scores])
    assert not a[a.fold == 2][scores].equals(b[b.fold == 2][scores])


@each_task
@pytest.mark.parametrize("head", ["ridge", "linear"])
def test_shuffled_targets_give_chance(clinic, kind, head, tmp_path):
    table = pd.DataFrame(clinic.table).drop(columns="slide").groupby("patient").first()
    table.index = pd.Index(np.random.default_rng(0).permutation(table.index), name="patient")
    table.to_csv(tmp_path / "t.csv")
    options = {"labels": tmp_path / "t.csv", "slide_table": clinic.labels, "sets": "5x"}
    found = train(clinic, tmp_path / "m", kind, head=head, **options).results.estimates["ensemble"]
    assert found["patient"].low < {"survival": 0.5, "regression": 0}[kind] < found["patient"].high


def test_regions_sites_and_repeats_work_for_survival(tmp_path):
    made = make(tmp_path, 30, 2, scales=["10x"])
    (tmp_path / "outlines").mkdir()
    outline = {"type": "Feature", "geometry": cohorts.top_rows(1).model_dump()["geometry"]}
    outline["properties"] = {"classification": {"name": "Tumour"}}
    for row in made.table:
        (tmp_path / f"outlines/{row['slide']}.geojson").write_text(json.dumps(outline))
    annotate(made.path, tmp_path / "outlines")
    made.store = featstore.open_store(made.path)
    options = {"region": "Tumour", "split_by": "site", "site_column": "site", "repeats": 2}
    result = train(made, tmp_path / "m", "survival", **options)
    assert len({(row["site"], row["fold"]) for row in result.predictions}) == 2
    detection = result.to_json()["detection"]["c_index"]
    assert detection["outlined"]["slide"]["value"] == result.c_index["ensemble"]["slide"]
    tissue = pd.DataFrame(
        score(result.model, made.path, out=tmp_path / "o.csv", region="tissue").rows
    )
    table = pd.DataFrame(result.predictions).assign(risk=tissue.risk)
    assert detection["tissue"]["slide"]["value"] == pytest.approx(
        np.mean(by_fold(table, "survival", "risk")), abs=0.05
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "days"}, "both --time and --event"),
        ({"target": "size", **OPTIONS["survival"]}, "Leave out --target"),
        ({"head": "mlp", **OPTIONS["survival"]}, "are ridge and linear"),
        ({"positive": "1", **OPTIONS["regression"]}, "regression has none"),
        ({"covariate": "SIZE", **OPTIONS["regression"]}, "is what is being predicted"),
        ({"target": ["size", "age"], "covariate": "site"}, "takes one target"),
    ],
)
def test_options_that_do_not_go_together(clinic, tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        featstore_heads.train(clinic.store, labels=clinic.labels, out=tmp_path / "m", **options)


def test_too_few_events_are_refused_before_training(clinic, tmp_path):
    rows = [row | {"status": int(row["patient"] < "sP002")} for row in clinic.table]
    with pytest.raises(
        FeatstoreError, match="an event and a patient who outlasts it in every fold"
    ):
        train(
            clinic, tmp_path / "m", "survival", labels=cohorts.write_csv(tmp_path / "t.csv", rows)
        )


@each_task
def test_the_commands(clinic, other_clinic, kind, tmp_path):
    options = [word for name, value in OPTIONS[kind].items() for word in (f"--{name}", value)]
    model, scores = str(tmp_path / "m"), str(tmp_path / "s.csv")
    for made, words in (
        (
            clinic,
            ["train", clinic.path, *options, "--covariate", "site", "--sets", "5x", "--out", model],
        ),
        (other_clinic, ["score", model, other_clinic.path, "--out", scores]),
    ):
        run = CliRunner().invoke(main, [*words, "--labels", str(made.labels), "--json"])
        assert run.exit_code == 0, run.output
        assert f"{json.loads(run.stdout)[NAMES[kind][0]]['ensemble']['slide']:.3f}" in run.stderr


def test_several_classes_against_the_rest_carry_over_to_scoring(clinic, other_clinic, tmp_path):
    def staged(made, extra):
        stages = np.array(["I", "II", "III", "IV"])
        rows = [
            r | {"stage": stages[np.searchsorted([-0.7, 0, 0.7], r["hidden"])]} for r in made.table
        ]
        rows[0]["stage"] = extra or rows[0]["stage"]
        return rows, cohorts.write_csv(tmp_path / f"{extra}.csv", rows)

    options = {"target": "stage", "positive": ["III", "IV"], "labels": staged(clinic, None)[1]}
    result = train(clinic, tmp_path / "m", "classification", head="linear", sets="5x", **options)
    assert result.results.classes == ["neither III nor IV", "III or IV"]
    rows, labels = staged(other_clinic, "IIIb")
    new = score(result.model, other_clinic.path, out=tmp_path / "s.csv", labels=labels)
    expected = [None] + [result.results.classes[row["stage"] in ("III", "IV")] for row in rows[1:]]
    assert [row["label"] for row in new.rows] == expected
    assert new.auc["ensemble"]["slide"] > 0.9


def test_a_model_of_another_event_is_not_replaced(clinic, models):
    with pytest.raises(FeatstoreError, match="is a model of 'days' and 'status', not of"):
        train(clinic, models["survival"].model, "survival", event="grade")


@each_task
def test_features_without_signal_or_coordinates_give_chance_and_a_report(kind, tmp_path):
    store = featstore.create_store(tmp_path / "flat.zarr", encoder="synthetic", dims={"5x": 4})
    for at in range(9):
        store.add_slide(f"s{at}", centers=None, mpp=None, features={"5x": np.ones((at + 1, 4))})
    table = [{"slide": f"s{at}", "days": at, "status": 1, "size": at} for at in range(9)]
    made = cohorts.Synthetic(store, table, cohorts.write_csv(tmp_path / "t.csv", table))
    result = train(made, tmp_path / "m", kind, folds=3, split_by="slide")
    assert result.results.estimates["5x"]["slide"].value == {"survival": 0.5, "regression": 0}[kind]
    json.dumps(result.to_json(), allow_nan=False)
    assert not re.search(r"[ >,](nan|inf)\b", result.report.read_text(encoding="utf-8"))


def test_a_head_of_your_own_gets_the_measurements(clinic, tmp_path):
    class LeastSquares:
        name = "least squares"

        def fit(self, train, validation, job):
            means = np.stack([rows.mean(axis=0) for rows in train])
            return Fit({"weight": np.linalg.lstsq(means, train.values - 50)[0]})

        def load(self, tensors):
            return lambda rows: Prediction(rows @ tensors["weight"] + 50)

    result = train(clinic, tmp_path / "m", "regression", head=LeastSquares(), sets="5x")
    assert result.pearson["ensemble"]["patient"] > 0.3


def test_an_event_code_keeps_its_meaning_in_a_validation(clinic, other_clinic, tmp_path):
    table = pd.DataFrame([*clinic.table, *other_clinic.table])
    died = (table.status == "1:DECEASED").astype(int)
    table.assign(state=1 - died, died=died).to_csv(labels := tmp_path / "t.csv", index=False)
    model = train(clinic, tmp_path / "m", "survival", labels=labels, event="state", positive="0")
    expected = [int(row["status"] == "1:DECEASED") for row in other_clinic.table]
    for event in (None, "died"):
        found = score(model, other_clinic.path, out=tmp_path / "s.csv", labels=labels, event=event)
        assert [row["event"] for row in found.rows] == expected
