"""Labels from several tables, and from one sheet of several."""

import csv
import json

import openpyxl
import pytest
from click.testing import CliRunner

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore_cli.commands import main
from featstore_cli.workflows.compare.plan import read_plan
from featstore_heads.labels import LabelSource, match_labels


@pytest.fixture
def write(tmp_path):
    """Text has a space between rows. Keywords are the sheets of a workbook."""

    def make(name, text=None, **sheets):
        if text:
            (tmp_path / name).write_text(text.replace(" ", "\n"), "utf-8")
            return tmp_path / name
        book = openpyxl.Workbook(write_only=True)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows.split():
                sheet.append(row.split(","))
        book.save(tmp_path / name)
        return tmp_path / name

    return make


def labelled(slides, *tables, **settings):
    cohort = match_labels(slides, LabelSource(table=tables, target="y", **settings))
    return {s: (cohort.classes[found.label], found.patient) for s, found in cohort.slides.items()}


def test_each_table_is_read_by_its_own_headings(write):
    north = write("north.csv", "slide,patient,y a,P1,no b,P2,yes")
    south = write("south.csv", "Y;case_id;filename yes;Q1;c.svs yes;P2;b")
    clinic = write("clinic.xlsx", one="y,patient no,R1")
    slides = [write("s.csv", "slide,patient d,R1"), write("t.csv", "patient,slide R1,e")]
    assert labelled("abcde", north, south, clinic, slide_table=slides) == {
        "a": ("no", "P1"),
        "b": ("yes", "P2"),
        "c": ("yes", "Q1"),
        "d": ("no", "R1"),
        "e": ("no", "R1"),
    }


def test_unused_rows_are_told_apart_by_their_table(write):
    tables = write("n.csv", "slide,y a,0 x,1"), write("s.csv", "slide,y z,0 b,1")
    assert match_labels("ab", LabelSource(table=tables, target="y")).unused_rows == ("x", "z")


@pytest.mark.parametrize(
    ("south", "message"),
    [
        ("slide,y a,1", r"Slide a has more than one label: .*n.csv, row 2.*s.csv, row 2"),
        ("patient,y P1,1", "Slide a has more than one label"),
        ("slide,z c,1", r"s.csv has no column named 'y'"),
        ("slide,y c,no d,yes", r"n.csv has the classes 0, 1, and .*s.csv has no, yes"),
    ],
)
def test_tables_that_do_not_go_together_are_refused(write, south, message):
    with pytest.raises(TableError, match=message):
        labelled("abcd", write("n.csv", "slide,patient,y a,P1,0 b,P2,1"), write("s.csv", south))


def test_a_table_may_hold_one_class(write):
    tables = write("cases.csv", "slide,y a,1"), write("controls.csv", "slide,y b,0")
    assert labelled("ab", *tables) == {"a": ("1", None), "b": ("0", None)}


def test_a_sheet_is_named_where_several_have_the_columns(write):
    book = write("b.xlsx", Old="slide,y a,0 b,1", New="slide,y a,1 b,0")
    other = write("o.xlsx", Sheet1="slide,y c,1")
    with pytest.raises(TableError, match=r"several sheets \(Old, New\). Name one with --sheet"):
        labelled("abc", book)
    found = labelled("abc", other, book, sheet="new")
    assert found == {"a": ("1", None), "b": ("0", None), "c": ("1", None)}
    with pytest.raises(SettingsError, match=r"no sheet 'Newer'.*one of these: Old, New"):
        labelled("abc", book, sheet="Newer")
    with pytest.raises(SettingsError, match="--sheet is for an XLSX workbook"):
        labelled("abc", write("t.csv", "slide,y a,1"), sheet="New")


def test_an_experiment_takes_a_list_and_a_sheet(write, tmp_path):
    write("b.xlsx", Old="slide,y a,0", New="slide,y a,1")
    write("t.csv", "y,slide 0,b")
    (tmp_path / "plan.toml").write_text(
        'methods = ["imagenet", "finetune"]\n'
        '[cohorts.x]\nlabels = ["b.xlsx", "t.csv"]\ntarget = "y"\nsheet = "New"'
    )
    source = read_plan(tmp_path / "plan.toml").cohorts["x"].label_source
    assert [found.label for found in match_labels("ab", source).slides.values()] == [1, 0]


def test_train_score_and_pack_take_both_options(cohort, newcomers, write, tmp_path):
    def run(*args):
        done = CliRunner().invoke(main, [*map(str, args), "--json"])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    def halves(made):
        with made.labels.open() as file:
            header, *rows = csv.reader(file)
        first, second = [header, *rows[::2]], [row[::-1] for row in [header, *rows[1::2]]]
        sheet, text = (" ".join(map(",".join, half)) for half in (first, second))
        book = write("b.xlsx", Empty=",".join(header), Meant=sheet)
        return "--labels", book, "--labels", write("t.csv", text), "--sheet", "Meant"

    train = ["train", cohort.path, "--target", "label", "--head", "linear", "--out"]
    whole = run(*train, tmp_path / "m", "--labels", cohort.labels)
    assert run(*train, tmp_path / "n", *halves(cohort))["auc"] == whole["auc"]
    run("pack", cohort.path, tmp_path / "p.zip", "--columns", "label", *halves(cohort))
    assert run(*train, tmp_path / "o", "--labels", tmp_path / "p.zip")["auc"] == whole["auc"]
    score = ["score", tmp_path / "m", newcomers.path, "--out", tmp_path / "s.csv"]
    assert (
        run(*score, *halves(newcomers))["auc"] == run(*score, "--labels", newcomers.labels)["auc"]
    )
