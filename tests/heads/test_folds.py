from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featstore.errors import FeatstoreError
from featstore.identity.people import Identity
from featstore.patient_ids import patient_digest
from featstore.store import documents
from featstore.store.records import Pretraining
from featstore_heads.data.folds import FoldError, make_folds
from featstore_heads.data.study import Subject
from tests.heads import cohorts


def subjects(*rows):
    """From (label, patient, site)."""
    return [
        Subject(SimpleNamespace(id=f"s{at}"), None, *row, None, Identity(f"s{at}", row[1], None))
        for at, row in enumerate(rows)
    ]


def split(people, split_by="patient", folds=5, seed=0):
    ask = SimpleNamespace(split_by=split_by, folds=folds, seed=seed, repeats=1)
    return make_folds(people, [str(k) for k in range(1 + max(s.label for s in people))], ask)


def folds_by(rows, key):
    found = defaultdict(set)
    for row in rows:
        found[row[key]].add(row["fold"])
    return found


@given(st.lists(st.integers(5, 30), min_size=2, max_size=4), st.integers(0, 999))
def test_patients_stay_whole_and_every_role_has_every_class(sizes, seed):
    rng = np.random.default_rng(seed)
    people = subjects(
        *(
            (label, f"p{label}-{patient}", None)
            for label, size in enumerate(sizes)
            for patient in range(size)
            for _ in range(rng.integers(1, 5))
        )
    )
    folds = split(people, seed=seed)
    labels, patients = (
        np.array([getattr(s, name) for s in people]) for name in ("label", "patient")
    )
    assert (sum(f.test for f in folds) == 1).all()
    assert (sum(f.validation for f in folds) == 1).all()
    for fold in folds:
        roles = fold.train, fold.validation, fold.test
        assert sum(len(set(patients[role])) for role in roles) == sum(sizes)
        assert all(len(set(labels[role])) == len(sizes) for role in roles)
        for label, size in enumerate(sizes):
            assert abs(len(set(patients[fold.test & (labels == label)])) - size / 5) < 1


def test_a_patient_may_have_slides_of_two_classes():
    people = subjects(*((label, f"p{n}", None) for n in range(5) for label in (0, 1)))
    assert [fold.test.sum() for fold in split(people)] == [2] * 5


def test_too_few_positive_patients_are_refused_however_many_slides_they_have():
    people = subjects(*((int(n < 12), f"p{n // 3}", None) for n in range(60)))
    with pytest.raises(FoldError, match=r"'1' is in only 4 of the patients.*--folds 4"):
        split(people)
    assert len(split(people, folds=4)) == 4


@pytest.mark.parametrize(("sites", "expected"), [(2, 2), (3, 3), (5, 5), (12, 5)])
def test_a_tested_site_is_never_trained_or_validated_on(sites, expected):
    people = subjects(*((n // sites % 2, f"p{n}", f"site{n % sites}") for n in range(96)))
    places = np.array([subject.site for subject in people])
    folds = split(people, "site")
    assert len(folds) == expected
    for fold in folds:
        assert not set(places[fold.test]) & set(places[~fold.test])
        assert fold.train.sum() > fold.validation.sum() > 0


def test_a_site_without_positives_joins_another_and_one_with_all_is_refused():
    rows = [(int(n % 3 < 2 and n < 30), f"p{n}", "abc"[n % 3]) for n in range(60)]
    assert len(split(subjects(*rows), "site")) == 2
    with pytest.raises(FoldError, match="only 1 of the sites"):
        split(subjects(*((n % 2, f"p{n}", "ab"[n % 2]) for n in range(20))), "site")


def test_folds_depend_on_the_seed_and_not_on_the_order_of_rows(cohort, trained, tmp_path):
    backwards = cohorts.write_csv(tmp_path / "labels.csv", cohort.table[::-1])
    assert cohort.train(tmp_path / "a", labels=backwards).predictions == trained.predictions
    other = cohort.train(tmp_path / "b", seed=1).predictions
    assert folds_by(other, "patient") != folds_by(trained.predictions, "patient")
    assert all(len(folds) == 1 for folds in folds_by(other, "patient").values())


def test_without_patients_the_user_must_choose(cohort, tmp_path):
    table = [{"slide": row["slide"], "label": row["label"]} for row in cohort.table]
    labels = cohorts.write_csv(tmp_path / "labels.csv", table)
    with pytest.raises(FoldError, match=r"--patient-column.*--split-by slide"):
        cohort.train(tmp_path / "model", labels=labels)
    with pytest.raises(FoldError, match="--site-column"):
        cohort.train(tmp_path / "model", split_by="site")
    assert [path.name for path in tmp_path.iterdir()] == ["labels.csv"]


def test_tcga_barcodes_give_patients_and_sites(tmp_path):
    ids = [f"TCGA-{'AB'[n // 2 % 2]}1-{n // 2:04}-01Z-00-DX{n % 2 + 1}" for n in range(48)]
    made = cohorts.make(tmp_path, [n // 4 % 2 for n in range(48)], ids=ids, scales=["10x"])
    cohorts.write_csv(made.labels, [{"slide": r["slide"], "label": r["label"]} for r in made.table])
    patients = folds_by(made.train(tmp_path / "a").predictions, "patient")
    assert len(patients) == sum(map(len, patients.values())) == 24
    sites = folds_by(made.train(tmp_path / "b", split_by="site").predictions, "site")
    assert sorted(map(list, sites.values())) == [[1], [2]]


@pytest.mark.parametrize("split_by", ["patient", "slide"])
def test_one_file_under_two_names_stays_in_one_fold(split_by, tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 6, scales=["10x"])
    for row in made.table[:]:
        slide = made.store[row["slide"]]
        features = {"10x": slide.features("10x")}
        made.store.add_slide(f"copy-{slide.id}", centers=slide.centers, mpp=0.5, features=features)
        made.table.append(row | {"slide": f"copy-{slide.id}", "patient": f"other-{slide.id}"})
    cohorts.write_csv(made.labels, made.table)
    result = made.train(tmp_path / "model", split_by=split_by)
    folds = {row["slide"]: row["fold"] for row in result.predictions}
    assert all(folds[f"copy-{row['slide']}"] == folds[row["slide"]] for row in made.table[:12])
    assert "several names" in " ".join(result.results.cautions)

    made.table[-1]["label"] = 0
    with pytest.raises(FeatstoreError, match=r"copy-s011-0 \(0\), s011-0 \(1\)"):
        made.train(tmp_path / "model", labels=cohorts.write_csv(made.labels, made.table))


def test_repeats_have_their_own_folds_and_can_be_reused(cohort, tmp_path):
    first = cohort.train(tmp_path / "a", repeats=3)
    each = cohorts.read_csv(tmp_path / "a/repeats.csv")
    assert len(first.results.metrics.auc["ensemble"]["slide"].folds) == 15
    assert max(map(len, folds_by(each, "slide").values())) > 1
    own = [row for row in each if row["slide"] == first.predictions[0]["slide"]]
    assert first.predictions[0]["probability"] == pytest.approx(
        cohorts.column(own, "probability").mean()
    )
    assert cohort.train(tmp_path / "b", folds_from=tmp_path / "a").predictions == first.predictions


def test_a_table_of_folds_is_used_unless_it_leaks_or_has_gaps(cohort, tmp_path):
    def train(rows):
        return cohort.train(tmp_path / "m", folds_from=cohorts.write_csv(tmp_path / "f.csv", rows))

    rows = [{"slide": row["slide"], "fold": at // 20} for at, row in enumerate(cohort.table)]
    assert [row["fold"] for row in train(rows).predictions] == [1] * 20 + [2] * 20 + [3] * 20
    with pytest.raises(FoldError, match="no fold for s000-0"):
        train(rows[1:])
    with pytest.raises(FoldError, match=r"one patient \(s000-0, s000-1\)"):
        train([rows[0] | {"fold": 2}, *rows[1:]])
    with pytest.raises(FoldError, match="no training slide"):
        train([row | {"fold": min(row["fold"], 1)} for row in rows])


def test_pretraining_on_test_slides_or_their_patients_is_reported(tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 5, slides=2, scales=["10x"])
    pretraining = Pretraining(
        scale="10x",
        stain="none",
        stain_target=None,
        settings={},
        fingerprints=[made.store["s003-1"].record.fingerprint],
        patients=[patient_digest("SP007")],
    )
    seen = {"10x": pretraining}
    header = made.store.header.model_copy(update={"pretraining": seen})
    (tmp_path / "s.zarr/zarr.json").write_bytes(documents.encode(header))
    made.store = made.store.reopened()
    page = made.train(tmp_path / "model").report.read_text(encoding="utf-8")
    assert "pretrained on 4 of the test slides or on their patients (s003-0, s003-1, s007-0" in page
