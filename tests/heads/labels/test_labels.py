import csv
import uuid
from collections import Counter

import pytest

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore_heads.labels import (
    LabelledSlide,
    LabelSource,
    match_labels,
    match_patients,
    patient_key,
)


def tcga_file(barcode, number=0):
    return f"{barcode}.{str(uuid.UUID(int=number)).upper()}"


DX1, DX2 = (tcga_file(f"TCGA-AB-0001-01Z-00-DX{number}") for number in (1, 2))
OTHER = tcga_file("TCGA-CD-0002-01Z-00-DX1")


@pytest.fixture
def source(tmp_path):
    """Tables are written with a space between rows."""

    def make(table, slide_table=None, target="y", **settings):
        for name, text in {"table": table, "slide_table": slide_table}.items():
            if text:
                settings[name] = tmp_path / f"{name}.csv"
                settings[name].write_text(text.replace(" ", "\n").replace("~", " "), "utf-8")
        return LabelSource(target=target, **settings)

    return make


def named(cohort):
    return {slide: cohort.classes[found.label] for slide, found in cohort.slides.items()}


def test_ids_are_text_with_or_without_an_extension(source):
    ids = ["007", "07", "7", "1e5", "100000", "NA"]
    cohort = match_labels(ids, source("slide,y 007,a 07.svs,b 7,c 1e5,d NA.TIFF,e"))
    assert named(cohort) == {"007": "a", "07": "b", "7": "c", "1e5": "d", "NA": "e"}
    assert cohort.left_out == {"100000": "not in the label table"}
    assert cohort.positive is None


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", "0", "1"], ("0", "1")),
        (["1.0", "0.000e+00", "1"], ("0", "1")),
        (["TRUE", "false", "true"], ("false", "TRUE")),
        (["Yes", "no", "yes."], ("no", "Yes")),
        (["Positive", "negative", "positive~"], ("negative", "Positive")),
    ],
)
def test_usual_pairs_need_no_positive_and_spelling_makes_no_class(source, cells, classes):
    cohort = match_labels("abc", source("slide,y a,{} b,{} c,{}".format(*cells)))
    assert (cohort.classes, cohort.positive) == (classes, classes[1])
    assert [slide.label for slide in cohort.slides.values()] == [1, 0, 1]


@pytest.mark.parametrize("cell", ["", "NA", "n/a", "NaN", "--", "#N/A", "[Not~Available]"])
def test_missing_labels_are_left_out_and_counted(source, cell):
    cohort = match_labels("abc", source(f"slide,y a,0 b,1 c,{cell}"))
    assert list(cohort.slides) == ["a", "b"]
    assert cohort.left_out["c"].startswith("label is missing")
    assert "Left out: 1 slide" in cohort.summary()


def test_none_and_minus_are_classes_and_numbers_sort_as_numbers(source):
    cohort = match_labels("abcd", source("slide,y a,None b,- c,G10 d,G9"))
    assert cohort.classes == ("-", "G9", "G10", "None")


def test_other_pairs_need_the_positive_class_named(source):
    table = "slide,y a,EBV b,nonEBV"
    with pytest.raises(SettingsError, match=r"'EBV', 'nonEBV'.*--positive"):
        match_labels("ab", source(table))
    with pytest.raises(SettingsError, match="'EVB' is not a label"):
        match_labels("ab", source(table, positive="EVB"))
    assert match_labels("ab", source(table, positive="ebv")).classes == ("nonEBV", "EBV")
    assert match_labels("ab", source("slide,y a,0 b,1", positive="0")).classes == ("1", "0")


def test_a_third_label_is_never_merged_into_the_negatives(source):
    table = "slide,y a,EBV b,nonEBV c,Equivocal"
    with pytest.raises(SettingsError, match="--ignore-label"):
        match_labels("abc", source(table, positive="EBV"))
    cohort = match_labels("abc", source(table, positive="EBV", ignore_labels=["equivocal"]))
    assert cohort.left_out == {"c": "label 'equivocal' is ignored"}


def test_a_clinical_table_joins_a_slide_table_on_the_patient(source):
    clinical = "PATIENT,y,centre p1,1,Leeds P2,0,LEEDS P9,0,York"
    slides = "FILENAME,case_id,PATIENT a.svs,x,P1 b.svs,x,p1 c.svs,x,P2 d.svs,x,P3"
    cohort = match_labels("abcde", source(clinical, slides, site_column="centre"))
    assert cohort.slides == {
        "a": LabelledSlide(1, "P1", "LEEDS"),
        "b": LabelledSlide(1, "P1", "LEEDS"),
        "c": LabelledSlide(0, "P2", "LEEDS"),
    }
    assert cohort.without({"b": "no region", "d": "no region"}).summary().splitlines() == [
        "Labelled: 2 slides of 2 patients",
        "  0: 1 slide of 1 patient",
        "  1 (positive class): 1 slide of 1 patient",
        "Left out: 3 slides",
        "  no region: 1 (b)",
        "  not in the slide table: 1 (e)",
        "  patient is not in the label table: 1 (d)",
        "Table rows without a slide: 1 (P9)",
    ]


def test_a_slide_does_not_borrow_the_label_of_its_patients_other_slide(source):
    tables = source("slide,patient,y a,P1,1 b,P1,0", "slide,patient a,P1 b,P1 c,P1")
    assert named(match_labels("abc", tables)) == {"a": "1", "b": "0"}


def test_chosen_columns_win_over_the_usual_ones(source):
    table = "slide,image,patient,donor,y 1,a,x,D1,0 2,b,x,D2,1"
    cohort = match_labels("ab", source(table, slide_column="Image", patient_column="DONOR"))
    assert [slide.patient for slide in cohort.slides.values()] == ["D1", "D2"]


@pytest.mark.parametrize(
    "table",
    [
        "patient,y TCGA-AB-0001,1 tcga-cd-0002,0",
        "slide,y TCGA-AB-0001-01,1 TCGA-CD-0002,0",
        "slide,y TCGA-AB-0001-01Z-00-DX1,1 TCGA-AB-0001-01Z-00-DX2,1 TCGA-CD-0002-01Z-00-DX1,0",
    ],
)
def test_tcga_barcodes_match_files_and_give_patients_and_sites(source, table):
    assert match_labels([DX1, DX2, OTHER], source(table)).slides == {
        DX1: LabelledSlide(1, "TCGA-AB-0001", "AB"),
        DX2: LabelledSlide(1, "TCGA-AB-0001", "AB"),
        OTHER: LabelledSlide(0, "TCGA-CD-0002", "CD"),
    }


def test_a_barcode_that_fits_two_files_is_refused(source):
    ids = [tcga_file("TCGA-AB-0001-01Z-00-DX1", number) for number in (1, 2)]
    with pytest.raises(TableError, match=r"row 2: .* fits more than one slide"):
        match_labels(ids, source("slide,y TCGA-AB-0001-01Z-00-DX1,1"))


def test_the_slides_of_a_tcga_patient_stay_one_patient_when_a_cell_is_blank(source):
    table = source(f"slide,case_id {DX1},case-9 {DX2},", target=None)
    assert match_patients([DX1, DX2], table) == {DX1: "case-9", DX2: "case-9"}


def test_labels_per_patient_reach_slides_named_after_them_or_recorded_with_them(source):
    cohort = match_labels(["P1", "x"], source("patient,y P1,1 P2,0"), patients={"x": "P2"})
    assert cohort.slides == {"P1": LabelledSlide(1, "P1"), "x": LabelledSlide(0, "P2")}


def test_slide_numbers_are_not_taken_for_patient_numbers(source):
    table = "patient,y 1,1 2,0"
    with pytest.raises(TableError, match="--slide-table or --slide-column"):
        match_labels("12", source(table))
    assert named(match_labels("12", source(table, slide_column="patient"))) == {"1": "1", "2": "0"}


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (["slide,y a,1 b,0 a.svs,0"], r"a has more than one label: '1' .*row 2.*'0' .*row 4"),
        (["slide,patient,y a,P1,1 a,P2,1"], r"one patient: 'P1' .*row 2.*'P2' .*row 3"),
        (["patient,y P1,1 P1,0", "slide,patient a,P1"], r"one label: .*row 2.*row 3"),
        (["slide,patient,y a,P1,1", "slide,patient a,P2"], r"table.csv, row 2.*slide_table.csv"),
        ([f"slide,patient,y {DX1},TCGA-CD-0002,1"], r"row 2\) and TCGA-AB-0001 \(its own"),
    ],
)
def test_rows_that_contradict_each_other_are_named(source, tables, cause):
    with pytest.raises(TableError, match=cause):
        match_labels(["a", "b", DX1], source(*tables))


def test_repeats_row_order_and_conflicts_about_absent_slides_change_nothing(source):
    rows = ["a,p1,Yes", "a,p1,Yes", "a,,", "b,P1,yes", "c,P2,no", "gone,P3,yes", "gone,P4,no"]
    forward, backward = (
        match_labels("abc", source(" ".join(["slide,patient,y", *rows[::step]])))
        for step in (1, -1)
    )
    assert forward == backward
    assert named(forward) == {"a": "Yes", "b": "Yes", "c": "no"}


@pytest.mark.parametrize(
    ("table", "settings", "cause"),
    [
        ("slide,isEBV,age a,1,2", {"target": "EBV"}, "Near names: isEBV.*--target"),
        ("slide,y,donor a,1,2", {"patient_column": "doner"}, "Near names: donor"),
        ("slide,y,sites a,1,2", {"site_column": "site"}, "Near names: sites"),
        ("image,y a,1", {}, "--slide-column or --patient-column"),
        ("patient,y P1,1", {"slide_table": "slide,donor a,P1"}, "--patient-column"),
        ("patient,y P1,1", {"slide_table": "slide,patient z,P1"}, "slide_table.csv matches"),
        ("patient,y 1,1", {"slide_table": "slide,patient a,P1"}, "patients are P1, .* has 1"),
        ("slide,y x,1 z,0", {}, "slides are a, b, and column 'slide' has x, z"),
        ("slide,y a, b,NA", {}, "missing or ignored"),
        ("slide,y a,1 b,1 z,0", {}, "two classes or more"),
    ],
)
def test_tables_that_give_nothing_to_train_on_say_why(source, table, settings, cause):
    with pytest.raises(TableError, match=cause):
        match_labels("ab", source(table, **settings))


def test_a_column_of_ids_is_not_a_target(source):
    table = " ".join(["slide,y", *(f"s{number},case{number}" for number in range(101))])
    with pytest.raises(TableError, match="101 different labels"):
        match_labels([f"s{number}" for number in range(101)], source(table))


def test_a_models_classes_keep_their_order_and_may_be_absent(source):
    cohort = match_labels("ab", source("slide,y a,ebv b,other"), classes=("nonEBV", "EBV"))
    assert (cohort.positive, cohort.slides) == ("EBV", {"a": LabelledSlide(1)})
    assert cohort.left_out == {"b": "label 'other' is not one of the model's classes"}


def test_another_labs_words_map_onto_a_models_classes_only_when_that_is_certain(source):
    table, model = "slide,y a,yes b,no", ("nonEBV", "EBV")
    assert named(match_labels("ab", source(table), classes=("0", "1"))) == {"a": "1", "b": "0"}
    with pytest.raises(TableError, match="--positive"):
        match_labels("ab", source(table), classes=model)
    cohort = match_labels("ab", source(table, positive="yes"), classes=model)
    assert named(cohort) == {"a": "EBV", "b": "nonEBV"}
    with pytest.raises(SettingsError, match="positive class is 'EBV'"):
        match_labels("ab", source("slide,y a,EBV b,nonEBV", positive="nonEBV"), classes=model)


def test_patients_are_matched_without_a_target(source):
    tables = source("slide,patient a,007 b,7 c,", target=None)
    assert match_patients(["a", "b", "c", DX1], tables) == {
        "a": "007",
        "b": "7",
        DX1: "TCGA-AB-0001",
    }
    with pytest.raises(SettingsError, match="--target"):
        match_labels("ab", tables)


def test_patient_ids_are_compared_as_text_in_any_case():
    assert patient_key(" p1") == patient_key("P1")
    assert patient_key("007") != patient_key("7")
    assert patient_key("TCGA-AB-0001-01A") == patient_key("tcga-ab-0001")


@pytest.mark.parametrize("with_slide_table", [True, False])
def test_the_real_tcga_tables_work_unedited(samples, with_slide_table):
    folder = samples / "labels"
    with (folder / "TCGA_STAD_DX_SLIDE.csv").open() as file:
        ids = [tcga_file(row["FILENAME"]) for row in csv.DictReader(file)]
    slides = {"slide_table": file.name} if with_slide_table else {}

    table = folder / "TCGA_STAD_DX_CLINI.csv"
    cohort = match_labels(ids, LabelSource(table=table, target="isEBV", positive="EBV", **slides))
    assert "nonEBV: 351 slides of 330 patients" in cohort.summary()
    assert "EBV (positive class): 32 slides of 28 patients" in cohort.summary()
    assert Counter(cohort.left_out.values()) == {"label is missing": 59}

    table = folder / "TCGA-STAD-DX_CLINI.xlsx"
    subtypes = named(match_labels(ids, LabelSource(table=table, target="TCGASubtype", **slides)))
    assert {slide: name == "GI.EBV" for slide, name in subtypes.items()} == {
        slide: name == "EBV" for slide, name in named(cohort).items()
    }


def test_a_full_stop_makes_no_new_site(source):
    cohort = match_labels("ab", source("slide,y,lab a,0,North. b,1,north", site_column="lab"))
    assert len({slide.site for slide in cohort.slides.values()} - {None}) == 1


def test_labels_typed_with_an_apostrophe_are_one_class_with_or_without_it(source):
    table = "slide,y a,'- b,'+ c,+"
    assert named(match_labels("abc", source(table, positive="'+"))) == {
        "a": "-",
        "b": "+",
        "c": "+",
    }
    assert match_labels("abc", source(table), classes=["'-", "'+"]).slides["c"].label == 1
