"""Two labs that both have a patient P0, P1 and so on."""

import csv

import pytest

import featstore
import featstore_heads
from featstore.exchange import merge, pack
from featstore.tables.columns import TableError
from tests.stores import make_store

NUMBERS = range(8)


def label(lab, number):
    return int(number % 2 == (lab == "a"))  # the two labs' P0 differ


def write(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
    return path


def train(stores, labels, out, **options):
    options = {"target": "y", "head": "linear", "folds": 3} | options
    return featstore_heads.train(stores, labels=labels, out=out, **options).predictions


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labs")
    for offset, lab in ((0, "a"), (100, "b")):
        seeds = {f"{lab}{n}": offset + n for n in NUMBERS}
        make_store(folder / lab, seeds, patients={f"{lab}{n}": f"P{n}" for n in NUMBERS})
    merge([folder / "a", folder / "b"], folder / "pool")
    pack(folder / "a", folder / "a.zip")
    rows = [(f"{lab}{n}", f"P{n}", label(lab, n)) for lab in "ab" for n in NUMBERS]
    write(folder / "slides.csv", ("slide", "patient", "y"), rows)
    return folder


@pytest.mark.parametrize("stores", [["pool"], ["a.zip", "b"]])
def test_they_are_different_patients_at_different_sites_yet_share_a_fold(labs, tmp_path, stores):
    rows = train([labs / name for name in stores], labs / "slides.csv", tmp_path / "m")
    by_slide = {row["slide"]: row for row in rows}
    assert len({row["patient"] for row in rows}) == 16
    assert by_slide["a3"]["patient"] == "a/P3"
    assert all(row["site"] == row["slide"][0] for row in rows)
    assert all(by_slide[f"a{n}"]["fold"] == by_slide[f"b{n}"]["fold"] for n in NUMBERS)


def test_a_split_by_site_holds_out_one_origin(labs, tmp_path):
    given = labs / "pool", labs / "slides.csv", tmp_path / "m"
    with pytest.raises(featstore.FeatstoreError, match=r"share a patient id .* --independent"):
        train(*given, split_by="site")
    rows = train(*given, split_by="site", independent=True)
    assert featstore_heads.score(tmp_path / "m", labs / "pool", out=tmp_path / "s.csv").slides == 16
    assert len({(row["site"], row["fold"]) for row in rows}) == len({r["fold"] for r in rows}) == 2


def test_folders_of_ones_own_share_their_patients(labs, tmp_path):
    rows = train([labs / "a", labs / "b"], labs / "slides.csv", tmp_path / "m")
    assert len({row["patient"] for row in rows}) == 8


def test_labels_per_patient_must_say_whose_patient_is_meant(labs, tmp_path):
    plain = write(tmp_path / "p.csv", ("patient", "y"), [(f"P{n}", n % 2) for n in NUMBERS])
    with pytest.raises(TableError, match="as in a/P0"):
        train(labs / "pool", plain, tmp_path / "m")
    rows = [(f"{lab}/P{n}", label(lab, n)) for lab in "ab" for n in NUMBERS]
    found = train(labs / "pool", write(tmp_path / "q.csv", ("patient", "y"), rows), tmp_path / "m")
    assert [(row["patient"], int(row["label"])) for row in found] == rows


def test_an_id_under_another_origin_counts_as_seen_unless_they_are_independent(labs, tmp_path):
    def seen(store, **options):
        featstore_heads.score(tmp_path / "m", store, out=tmp_path / "s.csv", **options)
        with (tmp_path / "s.csv").open() as file:
            return {row["slide"]: row["in_training"] for row in csv.DictReader(file)}

    train(labs / "b", labs / "slides.csv", tmp_path / "m")
    assert set(seen(labs / "a.zip").values()) == {"patient"}
    assert set(seen(labs / "a.zip", independent=True).values()) == {"no"}
    later = make_store(tmp_path / "later", {"b9": 109}, patients={"b9": "P0"})
    assert seen(later) == {"b9": "patient"}
    merge([labs / "pool", later], tmp_path / "all", origins="b")
    found = seen(tmp_path / "all", independent=True)
    assert (found["a0"], found["b0"], found["b9"]) == ("no", "slide", "patient")


def test_a_pseudonymized_copy_is_never_taken_for_a_new_slide(labs, tmp_path):
    copy = pack(labs / "b", tmp_path / "copy.zip", pseudonymize=True).file
    train(labs / "b", labs / "slides.csv", tmp_path / "m")
    scored = featstore_heads.score(tmp_path / "m", copy, out=tmp_path / "s.csv")
    assert {row["in_training"] for row in scored.rows} == {"slide"}

    with copy.with_suffix(".key.csv").open() as file:
        names = {row["slide"]: row["slide_pseudonym"] for row in csv.DictReader(file)}
    rows = [(name, int(slide[1:]) % 2) for slide in names for name in (slide, names[slide])]
    table = write(tmp_path / "both.csv", ("slide", "y"), rows)
    folds = {row["slide"]: row["fold"] for row in train([labs / "b", copy], table, tmp_path / "n")}
    assert all(folds[slide] == folds[name] for slide, name in names.items())
