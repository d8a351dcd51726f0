"""Scoring slides from elsewhere: what it cannot know, it says, and it loses nothing."""

import numpy as np
import pytest

import featstore_heads
from featstore.errors import SettingsError
from featstore.exchange import merge, pack
from featstore.patient_ids import patient_digest
from tests.heads import cohorts
from tests.stores import make_store

LABELS = [0, 1] * 10


@pytest.fixture
def trained(tmp_path):
    cohort = cohorts.make(tmp_path, LABELS, classes=["MSS", "MSI"])
    cohort.train(tmp_path / "model", positive="MSI")
    return cohort


def score(tmp_path, store, model="model", **options):
    options = {"out": tmp_path / "scores.csv", "log": print} | options
    return featstore_heads.score(tmp_path / model, store, **options)


def later_slides(trained, tmp_path):
    """Other slides of the training patients, and their table."""
    later = cohorts.make(tmp_path, LABELS, name="t", seed=1)
    rows = [a | {"slide": b["slide"]} for a, b in zip(trained.table, later.table, strict=True)]
    return later, cohorts.write_csv(tmp_path / "later.csv", rows)


@pytest.mark.parametrize("independent", [False, True])
def test_a_packed_model_scores_its_own_slides_by_the_folds_that_tested_them(
    trained, tmp_path, independent
):
    pack(tmp_path / "model", tmp_path / "model.zip")
    options = {"labels": trained.labels, "independent": independent}
    result = score(tmp_path, trained.path, "model.zip", **options)
    tested = cohorts.read_csv(tmp_path / "model/predictions.csv")
    assert {row["in_training"] for row in result.rows} == {"slide"}
    for name in ("probability", "threshold"):
        assert cohorts.column(result.rows, name) == pytest.approx(cohorts.column(tested, name))
    assert result.validation is None and "auc" not in result.to_json()


def test_a_packed_model_names_nobody_and_validates_only_on_the_users_word(trained, tmp_path):
    pack(tmp_path / "model", tmp_path / "model.zip")
    data = (tmp_path / "model.zip").read_bytes()
    for row in trained.table:
        secrets = row["slide"], row["patient"], patient_digest(row["patient"])
        for secret in (*secrets, trained.store[row["slide"]].record.fingerprint):
            assert secret.encode() not in data
    later, table = later_slides(trained, tmp_path)
    result = score(tmp_path, later.path, "model.zip", labels=table)
    assert {row["in_training"] for row in result.rows} == {"unknown"}
    assert result.auc is None and "packed model" in result.withheld
    result = score(tmp_path, later.path, "model.zip", labels=table, independent=True)
    assert result.validation.independent and "--independent" in result.report.read_text()


def test_a_pseudonym_is_known_by_its_key_and_withheld_without(trained, tmp_path):
    later, table = later_slides(trained, tmp_path)
    file = tmp_path / "sent" / "later.zip"
    key = pack(later.path, file, pseudonymize=True, labels=table, columns="label").key
    key = key.rename(key.with_name("mapping.csv"))
    assert {r["in_training"] for r in score(tmp_path, file, labels=file).rows} == {"patient"}
    (tmp_path / "safe").mkdir()
    key = key.rename(tmp_path / "safe" / "secret.csv")
    result = score(tmp_path, file, labels=file)
    assert result.auc is None and "--key" in result.withheld
    assert {r["in_training"] for r in score(tmp_path, file, key=key).rows} == {"patient"}


def test_recorded_patients_are_seen_whatever_two_studies_tables_call_them(tmp_path):
    tables = {}
    for start, name in enumerate(("first", "second")):
        seeds = {f"{name}{n}": 100 * start + n for n in range(20)}
        make_store(tmp_path / name, seeds, patients={s: f"MRN{n % 100}" for s, n in seeds.items()})
        rows = [{"slide": s, "patient": f"study-{n}", "y": n % 2} for s, n in seeds.items()]
        tables[name] = cohorts.write_csv(tmp_path / f"{name}.csv", rows)
    options = {"labels": tables["first"], "target": "y", "head": "linear"}
    featstore_heads.train(tmp_path / "first", out=tmp_path / "model", **options)
    result = score(tmp_path, tmp_path / "second", labels=tables["second"])
    assert {row["in_training"] for row in result.rows} == {"patient"} and result.auc is None


def test_slides_of_unknown_patients_give_no_external_figure(trained, tmp_path):
    later, table = later_slides(trained, tmp_path)
    rows = [{"slide": row["slide"], "label": row["label"]} for row in cohorts.read_csv(table)]
    result = score(tmp_path, later.path, labels=cohorts.write_csv(table, rows))
    assert result.auc is None and "patient column" in result.withheld


def test_random_sites_alone_give_chance_and_telling_ones_do_not(trained, tmp_path):
    def alone(name, site):
        other = cohorts.make(tmp_path, LABELS * 2, name=name, seed=1, rows=1, site=site)
        result = score(tmp_path, other.path, labels=other.labels, positive=1, site_column="site")
        return result.validation.confounders["site"].alone

    draws = np.random.default_rng(0).integers(0, 15, (6, 40))
    assert np.mean([alone(f"r{n}", draws[n].__getitem__) for n in range(6)]) < 0.62
    assert alone("telling", lambda patient: patient % 2) == 1


def test_positive_names_another_labs_word_for_one_class(trained, tmp_path):
    other = cohorts.make(tmp_path, LABELS, name="t", seed=1, classes=["MSS", "MSI-H"])
    result = score(tmp_path, other.path, labels=other.labels, positive="MSI-H")
    assert result.auc["ensemble"]["slide"] > 0.9


def test_an_input_is_not_overwritten_and_one_damaged_record_costs_one_slide(trained, tmp_path):
    pack(trained.path, tmp_path / "s.zip")
    with pytest.raises(SettingsError, match="already uses"):
        score(tmp_path, tmp_path / "s.zip", out=tmp_path / "s.zip")
    (tmp_path / "s.zarr/slides/s003-0/zarr.json").write_text("{")
    result = score(tmp_path, trained.path)
    assert (list(result.refused), result.slides) == (["s003-0"], 19)


def test_a_pseudonymized_copy_with_fewer_scales_stays_with_its_original(trained, tmp_path):
    pack(trained.path, tmp_path / "p.zip", pseudonymize=True, scales="10")
    alias = {r["slide"]: r["slide_pseudonym"] for r in cohorts.read_csv(tmp_path / "p.key.csv")}
    copies = [
        row | {"slide": alias[row["slide"]], "patient": alias[row["slide"]]}
        for row in trained.table
    ]
    table = cohorts.write_csv(tmp_path / "both.csv", trained.table + copies)
    options = {
        "labels": table,
        "target": "label",
        "positive": "MSI",
        "head": "linear",
        "scales": 10,
    }
    result = featstore_heads.train(
        [trained.path, tmp_path / "p.zip"], out=tmp_path / "m", **options
    )
    folds = {row["slide"]: row["fold"] for row in result.predictions}
    assert all(folds[slide] == folds[copy] for slide, copy in alias.items())
    assert any("several names" in caution for caution in result.results.cautions)


def test_a_later_batch_keeps_its_pseudonyms_and_goes_out_under_the_given_origin(trained, tmp_path):
    merge([trained.path], tmp_path / "merged.zarr")
    options = {"pseudonymize": True, "slide_table": trained.labels, "key": tmp_path / "key.csv"}
    pack(trained.path, tmp_path / "first.zip", **options)
    pack(tmp_path / "merged.zarr", tmp_path / "second.zip", origin="north", **options)
    key = cohorts.read_csv(tmp_path / "key.csv")
    assert {row["origin"] for row in key} == {"", "north"}
    assert len({row["patient_pseudonym"] for row in key}) == 20
