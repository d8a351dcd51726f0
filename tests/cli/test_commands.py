import csv
import json
import os
import random
import subprocess

import pytest
import torch
from click.testing import CliRunner

from featstore_cli.commands import main
from tests import synthetic
from tests.service.jobs import FEATSTORE


def run(*arguments, status=0):
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def test_extract_info_and_verify_report_to_people_and_to_programs(tmp_path):
    synthetic.write_svs(tmp_path / "in/[bold]a.svs", synthetic.tissue(224, 448), 1)
    (tmp_path / "in/junk.svs").write_text("junk")
    store = tmp_path / "s.zarr"
    first = run("extract", tmp_path / "in", "--store", store, "--scales", "10", "--json", status=1)
    summary = json.loads(first.stdout)
    assert (summary["extracted"], summary["failed"]) == (["[bold]a"], ["junk"])
    for words in ("[bold]a: 2 locations", "junk.svs: It is not a slide", "1 extracted", "encoding"):
        assert words in first.stderr
    assert "failed: junk: It is not a slide" in run("info", store).stdout
    assert json.loads(run("info", store, "--json").stdout)["locations"] == 2
    assert json.loads(run("verify", store, "--json").stdout)["ok"]
    next(store.glob("slides/*/10x/c/0/0")).unlink()
    assert "Slide [bold]a" in run("verify", store, status=1).stderr


def test_wrong_usage_exits_with_two_and_a_refusal_with_one(tmp_path):
    assert "--manifest" in run("extract", "--store", tmp_path, status=2).stderr
    assert "no slides" in run("extract", tmp_path, "--store", tmp_path / "s", status=1).stderr
    assert "no store" in run("info", tmp_path, status=1).stderr
    (tmp_path / "thesis.txt").touch()
    assert "holds other files" in run("demo", tmp_path, status=1).stderr


def test_benchmark_checks_the_rows_that_it_timed(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(448, 448), 1)
    found = json.loads(run("benchmark", path, "--json").stdout)
    assert (found["embeddings"], found["synthetic"], found["ok"]) == (12, False, True)
    assert found["lowest_cosine"] > 0.999


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_benchmark_finds_the_gpu_and_needs_no_slides():
    found = json.loads(run("benchmark", "--json").stdout)
    assert found["ok"] and found["synthetic"] and found["device"] != "cpu"


def test_options_come_from_a_toml_file_and_typed_ones_win(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(224, 224), 1)
    (tmp_path / "lab.toml").write_text(
        '[extract]\nslides = "a.svs"\nstore = "s"\nscales = [5, 10]\nstain = "staintools"\n'
        "json = true\nlog_format = 'json'\n[train]\nfolds = 3\n"
    )
    assert json.loads(run("extract", "--config", "lab.toml", "--stain", "none").stdout)["extracted"]
    found = json.loads(run("info", "s", "--json").stdout)
    assert (found["scales"], found["space"]["sets"]["10x"]["stain"]) == (["5x", "10x"], "none")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[extract]\noverlapp = 0.5", "Did you mean overlap"),
        ("[extrakt]\noverlap = 0.5", "Did you mean extract"),
        ("[extract]\nworkers = 1.5", "not a valid integer"),
        ("overlap: 0.5", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_toml_file_is_named(tmp_path, text, message):
    (tmp_path / "lab.toml").write_text(text)
    refused = run("extract", "a.svs", "--store", "s", "--config", tmp_path / "lab.toml", status=2)
    assert message in refused.stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ext", "plain,extract"), ("extract --stain va", "plain,vahadane"), ("info co", "file,co")],
)
def test_the_shell_completes_commands_choices_and_paths(typed, offered):
    words = {"COMP_WORDS": f"featstore {typed}", "COMP_CWORD": str(len(typed.split()))}
    env = {"_FEATSTORE_COMPLETE": "bash_complete", **words}
    assert CliRunner().invoke(main, prog_name="featstore", env=env).stdout.split() == [offered]


def test_without_a_network_missing_weights_say_how_to_supply_them(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(224, 224), 1)
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [FEATSTORE, "extract", path, "--store", tmp_path / "s"]
    refused = subprocess.run(command, env=env, capture_output=True, text=True)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "hf download timm/resnet50.tv_in1k" in refused.stderr
    assert "--encoder" in refused.stderr


def test_the_main_job_on_a_real_cohort(samples, tmp_path):
    store, labels = tmp_path / "cohort.zarr", samples / "cohort/labels.csv"
    summary = json.loads(
        run("extract", samples / "cohort/slides", "--store", store, "--json").stdout
    )
    assert len(summary["extracted"]) == 58

    def auc(table, out):
        options = ["--target", "diagnosis", "--positive", "malignant", "--split-by", "slide"]
        trained = run("train", store, "--labels", table, *options, "--out", out, "--json")
        return json.loads(trained.stdout)["auc"]["ensemble"]

    real = auc(labels, tmp_path / "model")
    assert real["slide"] >= 0.95 and real["patch"] >= 0.90

    header, *rows = csv.reader(labels.read_text().splitlines())
    slides, classes = zip(*rows, strict=True)
    shuffled = zip(slides, random.Random(0).sample(classes, len(classes)), strict=True)
    (tmp_path / "shuffled.csv").write_text("\n".join(map(",".join, [header, *shuffled])))
    assert 0.3 < auc(tmp_path / "shuffled.csv", tmp_path / "chance")["slide"] < 0.7

    run("score", tmp_path / "model", store, "--out", tmp_path / "scores.csv")
    scores = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert sorted(row["slide"] for row in scores) == sorted(slides)
    assert list(scores[0])[:5] == ["slide", "probability", "2.5x", "5x", "10x"]
