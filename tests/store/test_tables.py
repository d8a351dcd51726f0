import csv
import datetime
import io
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featstore.tables import sheets
from featstore.tables.columns import PATIENT_COLUMNS, SLIDE_COLUMNS, TableError, read_table
from featstore.tables.manifest import read_manifest

ROLES = {"label": ["status"], "slide": SLIDE_COLUMNS}
CLEAN = "slide,note,status\n007,x,yes\nNA,y,no\n"
EXPECTED = [("007", "yes"), ("NA", "no")]


def pairs(path):
    return [(row.cells["slide"], row.cells["label"]) for row in read_table(path, ROLES).rows]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def workbook(tmp_path):
    def save(change=lambda book: None, **contents):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in contents.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        change(book)
        book.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return save


SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace("x", "1,5, or more"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Cohort A; slides, notes, labels, dates\nStatus\n\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "headings as typed": CLEAN.replace("slide", "Slide ID").replace("status", "STATUS"),
    "quoted": '"slide";"note";"status"\n"007";"a;\nb";"yes"\n"NA";"";"no"',
    "pasted together": CLEAN.replace("NA", "slide,note,status\nNA"),
    "latin-1 in an unused column": CLEAN.replace("x", "Zürich").encode("latin-1"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(saved, form):
    assert pairs(saved(SAVED_AS[form])) == EXPECTED


@given(
    rows=st.lists(st.tuples(*[st.text('a0é ,;|\t"\n').map("<{}>".format)] * 2), max_size=5),
    separator=st.sampled_from(",;\t|"),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("slide", "status"), *rows])
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    path.write_bytes(text.getvalue().encode())
    assert pairs(path) == rows


def test_names_are_tried_in_order_of_preference(saved):
    assert pairs(saved("FILENAME,Slide_ID,status\na,b,c")) == [("b", "c")]


def test_rows_are_numbered_as_in_a_spreadsheet(saved):
    assert [row.number for row in read_table(saved("Title\n\n" + CLEAN), ROLES).rows] == [4, 5]


def test_a_comma_in_a_table_of_one_column_is_part_of_the_value(saved):
    assert pairs(saved("slide\nSmith, left.svs\n")) == [("Smith, left.svs", "")]


def test_a_wrong_name_lists_the_near_ones(saved):
    table = read_table(saved("Title\nage,isEBV,sex,EBV_load\n1,2,3,4"), {"label": ["ebv"]})
    assert "Near names: isEBV, EBV_load." in str(table.no_column(["ebv"], ""))
    assert "age, isEBV, sex, EBV_load" in str(table.no_column(["grade"], ""))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n,,\n", "is empty"),
        (CLEAN.replace("x", "left, upper"), "row 2 has 4 cells"),
        (CLEAN.replace("x", '"5 cm'), "row 2.*quotation mark"),
        (CLEAN.replace("note", "status"), "2 columns named 'status'"),
        (CLEAN.replace("no\n", "négatif\n").encode("latin-1"), "row 3 is not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04 cut short", "not an XLSX workbook"),
    ],
)
def test_a_table_that_cannot_be_read_with_certainty_is_refused(saved, content, cause):
    with pytest.raises(TableError, match=rf"table\.csv.*{cause}"):
        pairs(saved(content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TableError, match=r"gone\.csv: No such file"):
        pairs(tmp_path / "gone.csv")


@pytest.mark.parametrize(
    ("limit", "value", "unit"),
    [("MAX_BYTES", 20, "bytes"), ("MAX_ROWS", 2, "rows"), ("MAX_COLUMNS", 2, "columns")],
)
def test_a_table_past_a_limit_is_refused(saved, monkeypatch, limit, value, unit):
    monkeypatch.setattr(sheets, limit, value)
    with pytest.raises(TableError, match=f"more than {value} {unit}"):
        pairs(saved(CLEAN))


def test_a_workbook_is_measured_unpacked(workbook, monkeypatch):
    path = workbook(labels=[["slide", "status"], ["a", "x" * 30_000]])
    monkeypatch.setattr(sheets, "MAX_BYTES", 20_000)
    with pytest.raises(TableError, match="when unpacked"):
        pairs(path)


def test_cells_of_a_workbook_read_as_they_are_shown(workbook):
    def pad(book):
        book["labels"]["B4"].number_format = "000"

    rows = [["Title"], [], [None, "slide", "status"], [None, 7, True], [None, 7, 1.0]]
    rows += [[None, "07", datetime.date(2020, 1, 2)], [None, 12.5, None, "a note"]]
    assert pairs(workbook(pad, about=[["Read me"]], labels=rows)) == [
        ("007", "TRUE"),
        ("7", "1"),
        ("07", "2020-01-02"),
        ("12.5", ""),
    ]


def test_two_sheets_with_the_columns_are_refused_unless_one_is_hidden(workbook):
    def hide(book):
        book["old"].sheet_state = "hidden"

    both = {title: [["slide", "status"], ["a", title]] for title in ("old", "new")}
    with pytest.raises(TableError, match=r"several sheets \(old, new\)"):
        pairs(workbook(**both))
    assert pairs(workbook(hide, **both)) == [("a", "new")]


def test_a_workbook_that_understates_its_size_is_read_whole(workbook, tmp_path):
    path = workbook(labels=[["slide", "status"], *EXPECTED])
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "small.xlsx", "w") as copy:
        assert b'ref="A1:B3"' in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b'ref="A1:B3"', b'ref="A1:B2"'))
    assert pairs(tmp_path / "small.xlsx") == EXPECTED


def with_last_row(path, row):
    changed = path.with_name("changed.xlsx")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(changed, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"</sheetData>", row + b"</sheetData>"))
    return changed


def test_an_empty_row_is_read_as_far_down_as_excel_goes_and_refused_beyond(workbook):
    path = workbook(labels=[["slide", "status"], *EXPECTED])
    assert pairs(with_last_row(path, b'<row r="1048576"/>')) == EXPECTED
    with pytest.raises(TableError, match="more than 500,000 rows"):
        pairs(with_last_row(path, b'<row r="2000000000"/>'))


def test_merged_cells_label_all_their_rows_and_no_others(workbook):
    def merge(book):
        for cells in ("A1:C1", "A2:A3", "B2:C2", "C4:C6", "C8:C9"):
            book["labels"].merge_cells(cells)

    rows = [["Title"], ["slide", "Findings"], [None, "note", "status"]]
    rows += [["a", None, "yes"], ["b"], ["c"], ["d"], ["e", None, 0], ["f"]]
    found = dict(pairs(workbook(merge, labels=rows)))
    assert found == {"a": "yes", "b": "yes", "c": "yes", "d": "", "e": "0", "f": "0"}


def test_merged_patients_and_labels_of_a_sample_workbook(samples):
    table = read_table(samples / "faults/merged.xlsx", {"dx": ["dx"], "patient": PATIENT_COLUMNS})
    expected = [{"dx": str(row // 2 % 2), "patient": f"P{row // 2}"} for row in range(40)]
    assert [row.cells for row in table.rows] == expected


@pytest.mark.parametrize(
    "header", ["case_id\tcase_submitter_id", "cases.case_id\tcases.submitter_id"]
)
def test_the_patient_in_a_gdc_table_is_the_barcode_and_not_the_uuid(saved, header):
    table = read_table(saved(f"{header}\n0f3c-77aa\tTCGA-AB-0001"), {"patient": PATIENT_COLUMNS})
    assert [row.cells["patient"] for row in table.rows] == ["TCGA-AB-0001"]


@pytest.mark.parametrize("footer", ["Total,0.75", "```"])
def test_a_manifests_footer_is_no_slide(tmp_path, footer):
    (tmp_path / "m.csv").write_text(f"path,mpp\na.svs,0.25\ntotal.svs,0.5\n{footer}\n")
    assert [row.path.name for row in read_manifest(tmp_path / "m.csv")] == ["a.svs", "total.svs"]
