import csv
import json
import random

import pytest
import torch
from click.testing import CliRunner

from featstore_cli.commands import main
from featstore_cli.workflows.demo import demo
from tests import synthetic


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


def test_the_demo_says_that_it_is_synthetic_and_goes_all_the_way(tmp_path):
    said = []
    result = demo(tmp_path, patients=10, new_slides=2, log=said.append)
    assert "synthetic" in said[0]
    assert "synthetic" in result.trained.report.read_text()
    sparse, dense = (float(row["probability"]) for row in result.scored.rows)
    assert sparse < dense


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
