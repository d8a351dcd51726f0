import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.stats import pearsonr
from sklearn.metrics import roc_auc_score

import featstore_heads
from featstore.errors import FeatstoreError
from featstore.store import StoredSlide
from featstore_cli.commands import main


@pytest.fixture(scope="module")
def genes(clinic, tmp_path_factory):
    """One mutation that the image shows, twelve that it does not, and one that is too rare."""
    table = pd.DataFrame(clinic.table).drop(columns="slide").groupby("patient").first()
    mutated = table.hidden > 0.3
    rng = np.random.default_rng(0)
    columns = {"<b>real": mutated, "rare": np.arange(60) < 2}
    columns |= {f"null{at}": rng.permutation(mutated) for at in range(12)}
    for name, values in columns.items():
        table[f"{name}_mut"] = np.where(values, "MUT", "WT")
    table.to_csv(path := tmp_path_factory.mktemp("genes") / "genes.csv")
    return {"labels": path, "slide_table": clinic.labels}


def test_a_screen_reads_the_store_once_and_finds_what_is_there(
    clinic, genes, tmp_path, monkeypatch
):
    reads, features = Counter(), StoredSlide.features

    def counted(slide, name, *more):
        reads[slide.id, name] += 1
        return features(slide, name, *more)

    monkeypatch.setattr(StoredSlide, "features", counted)
    result = featstore_heads.train(clinic.store, target="*_MUT", out=tmp_path / "s", **genes)
    assert (len(reads), max(reads.values())) == (240, 1)
    table = pd.read_csv(tmp_path / "s/screen.csv")
    assert table[table.discovery].target.tolist() == ["<b>real_mut"] == [table.target[0]]
    assert set(table.positive) == {"MUT"}
    adjusted = (table.p * 13 / np.arange(1, 14))[::-1].cummin()[::-1]
    assert table.q.tolist() == pytest.approx(adjusted.tolist())
    assert table.auc[1:].mean() == pytest.approx(0.5, abs=0.08)
    assert "in only 2 of the patients" in result.skipped["rare_mut"]

    scores = pd.read_csv(tmp_path / "s/screen-predictions.csv").query("target == '<b>real_mut'")
    patients = scores.assign(label=scores.label == "MUT").groupby("patient").mean(numeric_only=True)
    areas = [roc_auc_score(own.label, own.score) for _, own in patients.groupby("fold")]
    assert table.auc[0] == pytest.approx(np.mean(areas))
    options = {"target": "<b>real_mut", "positive": "MUT", "head": "linear", "sets": "5x"}
    alone = featstore_heads.train(clinic.store, out=tmp_path / "m", **options, **genes)
    assert dict(zip(scores.slide, scores.fold, strict=True)) == {
        row["slide"]: row["fold"] for row in alone.predictions
    }
    page = result.report.read_text(encoding="utf-8")
    assert "&lt;b&gt;real_mut" in page
    assert "<b>real" not in page


def test_measurements_are_screened_and_a_named_target_that_fails_is_an_error(clinic, tmp_path):
    words = ["train", clinic.path, "--labels", str(clinic.labels), "--out", str(tmp_path), "--json"]
    words += [word for name in ("age", "size", "grade") for word in ("--target", name)]
    run = CliRunner().invoke(main, [*words, "--task", "regression"])
    found = json.loads(run.stdout)
    assert (run.exit_code, found["refused"]) == (1, ["grade"])
    assert [(row["target"], row["discovery"]) for row in found["targets"]] == [
        ("size", True),
        ("age", False),
    ]
    scores = pd.read_csv(tmp_path / "screen-predictions.csv").query("target == 'size'")
    folds = scores.groupby("patient").mean(numeric_only=True).groupby("fold")
    expected = np.mean([pearsonr(own.label, own.score)[0] for _, own in folds])
    assert found["targets"][0]["pearson"] == pytest.approx(expected)
    assert str(clinic.labels.parent) not in (tmp_path / "screen.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["screen.csv", "screen-predictions.csv", "screen.html"])
def test_a_screen_leaves_a_users_file_alone(clinic, genes, tmp_path, name):
    (tmp_path / name).write_text("slide,note\na,mine\n")
    with pytest.raises(FeatstoreError, match=name):
        featstore_heads.train(clinic.store, target="*_mut", out=tmp_path, **genes)
    assert (tmp_path / name).read_text() == "slide,note\na,mine\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "*_cnv"}, r"no column named '\*_cnv'"),
        ({"target": "*_mut", "positive": "mutant"}, "mutant is a label of no target"),
        ({"target": "rare*"}, "None of the targets can be tested"),
    ],
)
def test_a_screen_with_nothing_to_test(clinic, genes, tmp_path, options, message):
    with pytest.raises(FeatstoreError, match=message):
        featstore_heads.train(clinic.store, out=tmp_path, **options, **genes)


def test_a_discovery_that_the_site_explains_is_named(clinic, tmp_path):
    table = pd.DataFrame(clinic.table)
    site = np.where(table.hidden > 0, "A", "B")
    table = table.assign(site=site, local=site == "A", even=table.site == "A")
    table.to_csv(labels := tmp_path / "t.csv", index=False)
    options = {"labels": labels, "target": ["local", "even"], "out": tmp_path / "s"}
    result = featstore_heads.train(clinic.store, site_column="site", **options)
    assert "The site alone predicts 1 of the discoveries (local)" in " ".join(result.cautions)
