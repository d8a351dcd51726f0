import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from click.testing import CliRunner
from sklearn.metrics import roc_auc_score

import featstore
import featstore_heads
from featstore.encoders.device import pick_device
from featstore.errors import FeatstoreError
from featstore.pretrain.finetune import Finetuner
from featstore.pretrain.network import Network
from featstore_cli.commands import main
from featstore_cli.workflows.compare.checks import check_cohort, require_unseen
from featstore_cli.workflows.compare.plan import read_plan
from tests import synthetic
from tests.browser import rendered

EXPERIMENT = """
methods = ["imagenet", "finetune", "neighbor"]
scales = [10]
stain = "none"
device = "cpu"
imagenet = "weights.safetensors"

[pretrain]
slides = "unlabelled"
steps = 2
batch_size = 4
crop = 32

[finetune]
epochs = 1
batch_size = 4
crop = 32

[heads]
head = "linear"
folds = 3

[cohorts.toy]
slides = "cohort"
labels = "labels.csv"
target = "dark"
"""
SHARED_PATIENT = 'allow_overlap = true\n[pretrain]\nmanifest = "manifest.csv"'


def run(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)])


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Six synthetic slides, of which every other one is dark, and one without a label."""
    folder = tmp_path_factory.mktemp("lab")
    for n in range(6):
        pixels = synthetic.tissue(224, 224, n, strength=(1, 0.5 + n % 2))
        synthetic.write_svs(folder / f"cohort/s{n}.svs", pixels, 1.0)
    synthetic.write_svs(folder / "unlabelled/u.svs", synthetic.tissue(448, 448, 9), 1.0)
    labels = "".join(f"s{n},p{n},{n % 2}\n" for n in range(6))
    (folder / "labels.csv").write_text(f"slide,patient,dark\n{labels}")
    (folder / "manifest.csv").write_text("path,patient\nunlabelled/u.svs,P4\n")
    tensors = Network([], None, pick_device("cpu"), 0, quick_start=True).backbone_tensors()
    weights = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    return folder


def plan(lab, name, old="", new=""):
    (lab / f"{name}.toml").write_text(EXPERIMENT.replace(old, new))
    return lab / f"{name}.toml"


def test_an_experiment_runs_every_method_on_the_same_folds_and_resumes(lab, tmp_path, monkeypatch):
    fits, fit = [], Finetuner.fit

    def watched(self, scale, train, validation, *rest):
        fits.append([{slide.source.id for slide in role} for role in (train, validation)])
        if len(fits) == 2:
            raise KeyboardInterrupt
        return fit(self, scale, train, validation, *rest)

    monkeypatch.setattr(Finetuner, "fit", watched)
    experiment = plan(lab, "whole", '[pretrain]\nslides = "unlabelled"', SHARED_PATIENT)
    assert run(experiment, "--out", tmp_path).exit_code == 1
    heavy = [*tmp_path.glob("encoders/*/*.safetensors"), *tmp_path.glob("toy/*/model.json")]
    written = [path.stat().st_mtime_ns for path in heavy]
    done = run(experiment, "--out", tmp_path, "--json")
    assert done.exit_code == 0, done.stderr
    assert len(heavy) == 3 and [path.stat().st_mtime_ns for path in heavy] == written

    folds = rows(tmp_path / "toy/imagenet/folds.csv")
    assert folds == rows(tmp_path / "toy/neighbor/folds.csv")
    for fold, (train, validation) in zip("1223", fits, strict=True):
        assert validation == {row["slide"] for row in folds if row["validates"] == fold}
        assert train == {row["slide"] for row in folds if row["fold"] != fold} - validation
    auc = json.loads(done.stdout)["auc"]["toy"]
    assert list(auc) == ["imagenet", "finetune", "neighbor"]
    assert auc["imagenet"]["10x"] == auc["neighbor"]["ensemble"] == {"patch": 1, "slide": 1}
    assert len(rows(tmp_path / "differences.csv")) == 3 * 2 * 2
    assert "2 steps on 4 patches" in (tmp_path / "comparison.md").read_text()
    assert "Neighbour MoCo: The encoder was pretrained on 1 of the test slides" in done.stderr
    assert "or on their patients (s4)" in (tmp_path / "toy/neighbor/report.html").read_text()
    assert not list(tmp_path.rglob("*.rgb"))


def test_pretraining_on_a_test_slide_or_its_patient_is_refused_before_any_work(lab, tmp_path):
    shutil.copy(lab / "cohort/s2.svs", tmp_path / "renamed.svs")
    leaks = {"s2": f"slides = '{tmp_path}'", "s4": "manifest = 'manifest.csv'"}
    for slide, line in leaks.items():
        done = run(plan(lab, "leak", 'slides = "unlabelled"', line), "--out", tmp_path / "out")
        assert done.exit_code == 1 and f"their patients ({slide})" in done.stderr
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stepz", "pretrain.stepz: there is no such setting"),
        ("steps = 2", "steps = 2\nepochs = 1", "Give one of them"),
        ('"finetune", "neighbor"', '"imagenet"', "each once"),
        ("cohorts.toy", 'cohorts."../up"', "cannot name its folder"),
        ('target = "dark"', "", "the cohort toy needs a target"),
        ("[heads]", "[heads", "not a TOML file"),
    ],
)
def test_a_wrong_file_is_wrong_usage(lab, tmp_path, old, new, message):
    done = run(plan(lab, "wrong", old, new), "--out", tmp_path / "out")
    assert done.exit_code == 2 and message in done.stderr
    assert not (tmp_path / "out").exists()


def test_the_ebv_pages_experiment_fits_the_real_tables(samples, tmp_path):
    """The slides are synthetic, under the names that TCGA gives its files."""
    page = (Path(__file__).parents[2] / "docs/ebv.md").read_text("utf-8")
    (tmp_path / "ebv.toml").write_text(re.search("```toml(.*?)```", page, re.DOTALL)[1])
    clinical = pd.read_csv(
        shutil.copy(samples / "labels/TCGA_STAD_DX_CLINI.csv", tmp_path / "clinical.csv")
    )
    for n, name in enumerate(pd.read_csv(samples / "labels/TCGA_STAD_DX_SLIDE.csv").FILENAME):
        file = tmp_path / f"stad/{n}/{name}.{n:08x}-0000-0000-0000-000000000000.svs"
        synthetic.write_svs(file, synthetic.tissue(16, 16, n), 0.25)
    experiment, said = read_plan(tmp_path / "ebv.toml"), []
    rolls = {name: check_cohort(name, own, said.append) for name, own in experiment.cohorts.items()}
    assert "32 slides of 28 patients" in said[0] and "351 slides of 330 patients" in said[0]
    labelled = clinical.dropna(subset="isEBV")[["PATIENT"]]
    labelled.to_csv(tmp_path / "labelled.csv", index=False)
    require_unseen(experiment, rolls, [])
    labelled[:100].to_csv(tmp_path / "labelled.csv", index=False)
    with pytest.raises(FeatstoreError, match="Pretraining sees"):
        require_unseen(experiment, rolls, [])


def trained(folder, name, signal, classes=2, **options):
    """A model on synthetic vectors, in which the label shows as clearly as `signal` says."""
    rng, dims = np.random.default_rng(0), {"10x": 4, "5x": 4}
    store = featstore.create_store(folder / f"{name}.zarr", encoder=name, dims=dims)
    for n in range(30):
        features = {s: rng.normal(signal * (n % classes) + rng.normal(), 1, (5, 4)) for s in dims}
        store.add_slide(f"-{n}", centers=rng.random((5, 2)), mpp=1, features=features)
    labels = "".join(f"-{n},p{n // classes // 2}{n % classes},{n % classes}\n" for n in range(30))
    (folder / "labels.csv").write_text(f"slide,patient,<i>y\n{labels}")
    asked = {"labels": folder / "labels.csv", "target": "<i>y", "head": "linear", "folds": 3}
    return featstore_heads.train(store, out=folder / name, **asked | options)


@pytest.mark.parametrize("options", [{}, {"classes": 3, "repeats": 2}])
def test_trained_models_get_the_aucs_of_their_own_reports(tmp_path, options):
    results = {name: trained(tmp_path, name, s, **options) for name, s in (("a", 0.5), ("b", 1))}
    stores = [f"--store={tmp_path / name}.zarr" for name in "ba"]
    command = [tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out", "--json"]
    for given, levels in (([], ["slide"]), (stores, ["patch", "slide"])):
        auc = json.loads(run(*command, *given).stdout)["auc"]["<i>y"]
        for name, result in results.items():
            for scale, found in auc[name].items():
                assert found == pytest.approx({level: result.auc[scale][level] for level in levels})
    assert list(auc["a"]) == ["5x", "10x", "ensemble"]
    assert "No store has slide" in run(*command, stores[0]).stderr


def test_differences_are_paired_and_names_stay_text(tmp_path):
    models = {"=weak": 0.1, "<b>same|": 0.1, "strong": 3}
    results = [trained(tmp_path, name, signal) for name, signal in models.items()]
    assert run(*(r.model for r in results), "--out", tmp_path / "out").exit_code == 0
    table = [r for r in rows(tmp_path / "out/differences.csv") if r["scale"] == "ensemble"]
    same, better, _ = ({k: float(r[k]) for k in ("difference", "low", "high", "p")} for r in table)
    assert same == {"difference": 0, "low": 0, "high": 0, "p": 1}

    def area(result):
        folds = [[p for p in result.predictions if p["fold"] == fold] for fold in (1, 2, 3)]
        pairs = (zip(*((p["label"], p["probability"]) for p in own), strict=True) for own in folds)
        return np.mean([roc_auc_score(*pair) for pair in pairs])

    assert better["difference"] == pytest.approx(area(results[2]) - area(results[0]))
    assert 0 < better["low"] < better["difference"] < better["high"]
    assert table[0]["versus"] == "'=weak"
    assert r"| \<b\>same\| |" in (tmp_path / "out/comparison.md").read_text()
    page = rendered(tmp_path / "out/comparison.html")
    assert "&lt;b&gt;same|" in page and "<i>" not in page


def test_models_on_other_folds_or_with_altered_predictions_are_refused(tmp_path):
    a, b = trained(tmp_path, "a", 1), trained(tmp_path, "b", 1, seed=1)
    done = run(a.model, b.model, "--out", tmp_path / "out")
    assert done.exit_code == 1 and "their folds differ" in done.stderr
    assert run(a.model, "--out", tmp_path / "out").exit_code == 2
    table = a.model / "predictions.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    assert "missing or altered" in run(a.model, b.model, "--out", tmp_path / "out").stderr


def test_an_experiment_on_survival(lab, tmp_path):
    times = "".join(f"s{n},p{n},{n + 1},Dead\n" for n in range(6))
    (lab / "times.csv").write_text(f"slide,patient,days,status\n{times}")
    columns = '"times.csv"\ntime = "days"\nevent = "status"'
    experiment = plan(lab, "survival", '"labels.csv"\ntarget = "dark"', columns)
    assert "no classes for finetune" in run(experiment, "--out", tmp_path).stderr
    experiment.write_text(experiment.read_text().replace('"finetune", "neighbor"', '"start"'))
    found = json.loads(run(experiment, "--out", tmp_path, "--json").stdout)["c_index"]["toy"]
    own = json.loads((tmp_path / "toy/start/metrics.json").read_text())["c_index"]
    assert found["start"] == own
