import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

import featstore
import featstore_heads
from featstore.errors import (
    DamagedStoreError,
    FeatureSpaceError,
    SettingsError,
    StoreError,
)
from featstore_cli.commands import main
from featstore_heads import ModelError, progress
from featstore_heads.data import rows
from featstore_heads.trainers.linear import Linear
from featstore_heads.trainers.mlp import Mlp
from featstore_heads.trainers.paper import PaperMlp
from featstore_heads.training.draft import Draft
from tests.heads import cohorts


def test_the_commands_train_the_papers_network_and_score_with_it(tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 3, scales=["10x"], classes=["nonEBV", "EBV"])
    options = [*made.options(tmp_path / "model"), "--folds", "3", "--epochs", "1", "--json"]
    assert CliRunner().invoke(main, ["train", *options]).exit_code == 2
    run = CliRunner().invoke(main, ["train", *options, "--positive", "EBV"])
    found = json.loads(run.stdout)
    assert (found["slides"], found["positive"], list(found["auc"])) == (
        6,
        "EBV",
        ["10x", "ensemble"],
    )
    assert run.stderr.index("EBV (positive class): 3 slides") < run.stderr.index("Training the mlp")
    weights = featstore_heads.model.Model(tmp_path / "model").tensors("heads/10x-r1f1.safetensors")
    shapes = [weights[f"{name}.weight"].shape for name in ("hidden1", "hidden2", "output")]
    assert shapes == [(2048, cohorts.DIM), (2048, 2048), (2, 2048)]

    out = tmp_path / "scores.csv"
    run = CliRunner().invoke(main, ["score", str(tmp_path / "model"), made.path, "--out", str(out)])
    assert run.exit_code == 0
    assert "probabilities of EBV" in run.stderr
    for table, start in (
        (out, "slide,probability,10x,"),
        (tmp_path / "model/predictions.csv", "slide,patient,fold,label,probability,"),
    ):
        assert table.read_text().startswith(start)
        assert {row["positive_class"] for row in cohorts.read_csv(table)} == {"EBV"}


@pytest.mark.parametrize("head", ["blend", "linear"])
def test_a_linear_run_loads_neither_torch_nor_scikit_learn(cohort, head, tmp_path):
    script = (
        "import sys; from featstore_cli.commands import main; main(standalone_mode=False);"
        "assert not {'torch', 'sklearn', 'matplotlib', 'openslide'} & set(sys.modules)"
    )
    options = ["train", *cohort.options(tmp_path / "model"), "--head", head]
    subprocess.run([sys.executable, "-c", script, *options], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"folds": 2}, "--folds"),
        ({"repeats": 0}, "--repeats"),
        ({"seed": -1}, "--seed"),
        ({"split_by": "ward"}, "--split-by"),
        ({"min_region_fraction": 2}, "--min-region-fraction"),
        ({"memory": "lots"}, "--memory"),
        ({"scales": "20"}, "scales 5x, 10x.*20x"),
        ({"preset": "paper"}, "--preset"),
        ({"epochs": 3}, "--epochs"),
        ({"region": "auto"}, "--region"),
    ],
)
def test_a_bad_option_is_named(cohort, tmp_path, options, named):
    with pytest.raises(SettingsError, match=named):
        cohort.train(tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_a_scale_trains_alike_with_or_without_the_others(cohort, trained, tmp_path):
    found = cohort.train(tmp_path / "model", scales="10").auc
    assert found == {"10x": trained.auc["10x"], "ensemble": trained.auc["10x"]}


def test_stores_of_one_feature_space_train_together(cohort, newcomers, tmp_path):
    labels = cohorts.write_csv(tmp_path / "labels.csv", cohort.table + newcomers.table)

    def train(*stores):
        options = {"labels": labels, "target": "label", "head": "linear"}
        return featstore_heads.train([cohort.path, *stores], out=tmp_path / "model", **options)

    assert train(newcomers.path, cohort.path).slides == 80
    with pytest.raises(StoreError, match="different slide named s000-0"):
        train(cohorts.make(tmp_path, [0], seed=5).path)
    other = featstore.create_store(tmp_path / "o", encoder="other", dims={"5x": 16, "10x": 16})
    with pytest.raises(FeatureSpaceError, match="synthetic against other"):
        train(other)


def test_a_damaged_slide_is_refused_and_no_model_appears(cohort, trained, tmp_path):
    copy = shutil.copytree(cohort.path, tmp_path / "copy.zarr")
    (copy / "slides/s007-1/10x/c/0/0").unlink()
    with pytest.raises(DamagedStoreError, match="s007-1"):
        featstore_heads.train(
            copy, labels=cohort.labels, target="label", out=tmp_path / "model", head="linear"
        )
    assert not (tmp_path / "model").exists()
    with pytest.warns(UserWarning, match="s007-1"):
        result = featstore_heads.score(trained.model, copy, out=tmp_path / "s.csv")
    assert (list(result.refused), result.slides) == (["s007-1"], 59)


def test_an_interrupted_run_resumes_only_what_is_whole_and_its_own(
    cohort, trained, tmp_path, monkeypatch
):
    fit, calls = Linear.fit, []

    def run(stop_after=None, **options):
        def counted(*arguments):
            if len(calls) == stop_after:
                raise KeyboardInterrupt
            calls.append(1)
            return fit(*arguments)

        calls.clear()
        monkeypatch.setattr(Linear, "fit", counted)
        return cohort.train(tmp_path / "model", **options)

    with pytest.raises(KeyboardInterrupt):
        run(stop_after=7)
    assert not (tmp_path / "model").exists()
    next(tmp_path.glob(".model.partial/model/heads/5x-*")).write_bytes(b"cut")
    assert run().predictions == trained.predictions
    assert len(calls) == 4
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

    with pytest.raises(KeyboardInterrupt):
        run(stop_after=7, seed=1)
    assert featstore_heads.model.Model(tmp_path / "model").manifest.settings.seed == 0
    run(seed=2)
    assert len(calls) == 10


def test_two_runs_never_write_one_model(cohort, tmp_path):
    held = Draft(tmp_path / "model", "label").open(None)
    with held, pytest.raises(ModelError, match="Another run"):
        cohort.train(tmp_path / "model")


def test_a_long_run_says_how_long_it_will_take(monkeypatch):
    now, said = [0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    clock = progress.Clock(15, "fits", said.append)
    for now[0] in (1, 6, 7):
        clock.within(now[0] / 600)
    assert said == ["0 of 15 fits done, about 2 h 30 min left."]


def test_every_float16_is_widened_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.tile(values[np.isfinite(values)], 5).reshape(-1, 64)
    assert rows.widen(finite).tobytes() == finite.astype(np.float32).tobytes()


@pytest.mark.parametrize("head", ["blend", "linear", Mlp(2, width=16), PaperMlp(1, width=16)])
def test_a_small_budget_holds_and_changes_no_result(head, tmp_path, monkeypatch):
    def draw(rng, count, label, patient):
        return rng.random((count, 256), np.float32) + 0.02 * label

    made = cohorts.make(tmp_path, [0, 1] * 20, draw=draw, rows=2000, scales=["10x"])
    size = 40 * 2000 * 256 * 2
    monkeypatch.setattr(rows, "WORKING_BYTES", 0)
    monkeypatch.setattr(rows, "_MIN_BLOCK_BYTES", 0)
    roomy = made.train(tmp_path / "a", head=head, folds=3)

    def restart(message):
        if message.startswith("Training"):  # the table is read by now
            tracemalloc.reset_peak()

    tracemalloc.start()
    tight = made.train(tmp_path / "b", head=head, folds=3, memory=size / 4e9, log=restart)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tight.predictions == roomy.predictions
    assert peak < 0.8 * size
