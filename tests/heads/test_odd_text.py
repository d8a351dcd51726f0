"""Any text survives the tables that featstore writes, and none of it runs as a formula."""

import csv
import io
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import featstore_heads
from featstore.exchange import pack
from featstore.tables.columns import read_table
from featstore.tables.csv_files import csv_bytes, read_csv
from featstore.tables.slide_ids import SlideNames
from featstore_heads.comparison.models import compare_models
from featstore_heads.labels import LabelSource, match_labels
from tests.heads import cohorts

PIECES = [*"'\"=+-@,;|\t\r\n \0\\1aö\x1b\x85\u2028\ufeff\ufffd\udcf6", "\\u0041", "u000d"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text()
IDS = ["a\rb", "a\r", "a", " a", "a\0b", "'a", "=1+1", "'=1+1", "-1", "'-1", ",a,b,c,d\n", 'ö"Я']


@settings(max_examples=200)
@given(st.lists(st.tuples(TEXT, TEXT), max_size=4))
@example([(slide, slide) for slide in IDS])
def test_text_comes_back_exactly(tmp_path_factory, pairs):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    rows = [{"slide": a, "=label": b, "fold": "1"} for a, b in pairs]
    path.write_bytes(csv_bytes([["slide", "=label", "fold"], *(row.values() for row in rows)]))
    assert list(read_csv(path)) == rows
    table = read_table(path, {name: [name] for name in ("slide", "=label", "fold")})
    assert [row.cells for row in table.rows] == rows


@settings(max_examples=200)
@given(TEXT)
def test_another_reader_finds_one_cell_and_no_formula(text):
    ((cell, _),) = csv.reader(io.StringIO(csv_bytes([[text, 1]]).decode(), newline=""))
    if cell.lstrip().startswith(tuple("=+-@")) and cell.strip("+-"):
        assert isinstance(float(cell), float)


def test_ordinary_cells_are_written_as_they_are():
    row = ["-1", "-", "++", "'a", "ö", "C:\\users", "a\rb", "-A1", -0.5, True, None]
    assert csv_bytes([row]).decode() == "-1,-,++,'a,ö,C:\\users,\"a\rb\",'-A1,-0.5,true,\n"


def test_the_escapes_of_the_first_release_are_read(tmp_path):
    (tmp_path / "old.csv").write_text("slide,fold\n'-1,1\n-2,1\n'=a,1\n'\tb,1\n'c,1\n'=d,1\n")
    ids = ["-1", "-2", "=a", "\tb", "'c", "'=d"]
    rows = read_table(tmp_path / "old.csv", {"slide": ["slide"], "fold": ["fold"]}).rows
    assert [SlideNames(ids).find(row.cells["slide"]) for row in rows] == [[name] for name in ids]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A synthetic cohort with odd ids and the classes -1 and =yes, and a model of it."""
    folder = tmp_path_factory.mktemp("odd")
    cohort = cohorts.make(folder, [0, 1] * 6, ids=IDS, classes=["-1", "=yes"], scales=["10x"])
    for row in cohort.table:
        row["patient"] = f"@{row['patient']}\0"
    cohort.labels.write_bytes(csv_bytes([cohort.table[0], *(r.values() for r in cohort.table)]))
    cohort.train(folder / "model", positive="=yes", folds=3)
    return folder, cohort, {row["slide"]: row["label"] for row in cohort.table}


def test_predictions_and_folds_lead_back_to_their_slides(odd):
    folder, cohort, labels = odd
    assert {r["slide"]: r["label"] for r in read_csv(folder / "model/predictions.csv")} == labels
    cohort.train(folder / "again", positive="=yes", folds_from=folder / "model", seed=7)
    assert (folder / "again/folds.csv").read_bytes() == (folder / "model/folds.csv").read_bytes()
    compare_models([folder / "model", folder / "again"], folder / "compared", stores=cohort.store)
    assert {row["method"] for row in read_csv(folder / "compared/comparison.csv")} == {
        "model",
        "again",
    }


def test_a_model_whose_tables_leave_an_apostrophe_unescaped_is_compared(tmp_path):
    """As the first release wrote them."""
    cohort = cohorts.make(tmp_path, [0, 1] * 3, ids=["'-1", *"bcdef"], scales=["10x"])
    cohort.train(tmp_path / "new", folds=3)
    table = shutil.copytree(tmp_path / "new", tmp_path / "old") / "predictions.csv"
    assert "\n''-1," in table.read_text()
    table.write_text(table.read_text().replace("''-1", "'-1"))
    compare_models([tmp_path / "old", tmp_path / "new"], tmp_path / "out")
    assert {row["method"] for row in read_csv(tmp_path / "out/comparison.csv")} == {"old", "new"}


def test_scores_and_locations_name_their_slides(odd):
    folder, cohort, _ = odd
    out, locations = folder / "scores.csv", folder / "locations.csv"
    featstore_heads.score(folder / "model", cohort.store, out=out, locations=locations)
    assert sorted(row["slide"] for row in read_csv(out)) == sorted(IDS)
    assert {row["call"] for row in read_csv(out)} == {"-1", "=yes"}
    assert sorted(row["slide"] for row in read_csv(locations)) == sorted(IDS * 12)


def test_the_labels_of_a_pack_and_its_key_lead_back_to_their_slides(odd):
    folder, cohort, labels = odd

    def packed_labels(name, ids, **options):
        pack(cohort.store, folder / name, labels=cohort.labels, columns="label", **options)
        ids = ids or [row["slide_pseudonym"] for row in read_csv(folder / "key.csv")]
        found = match_labels(ids, LabelSource(table=folder / name, target="label", positive="=yes"))
        return {slide: found.classes[own.label] for slide, own in found.slides.items()}

    assert packed_labels("plain.zip", IDS) == labels
    hidden = {"pseudonymize": True, "key": folder / "key.csv"}
    first = packed_labels("first.zip", None, **hidden)
    assert packed_labels("second.zip", None, **hidden) == first
    key = list(read_csv(folder / "key.csv"))
    assert {row["slide"]: first[row["slide_pseudonym"]] for row in key} == labels
    assert len(key) == len(IDS)
