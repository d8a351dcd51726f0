"""Times, events, measurements and covariates as people write them."""

import numpy as np
import pytest

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore_heads.labels import LabelSource
from featstore_heads.labels.covariates import read_covariates
from featstore_heads.labels.rows import label_rows
from featstore_heads.tasks import Regression, Survival


@pytest.fixture
def rows(tmp_path):
    def rows(columns, **settings):
        cells = list(zip(*columns.values(), strict=True))
        ids = [f"s{at:02}" for at in range(len(cells))]
        lines = [
            ("slide", *columns),
            *((slide, *own) for slide, own in zip(ids, cells, strict=True)),
        ]
        (tmp_path / "t.csv").write_text(
            "\n".join(";".join(map(str, line)) for line in lines), "utf-8"
        )
        return label_rows(ids, LabelSource(table=tmp_path / "t.csv", target="y", **settings))

    return rows


def events(rows, heading, values, **settings):
    found = rows({"y": [5] * len(values), heading: values}, event=heading, **settings)
    return [slide.value[1] for slide in Survival("y").read(found).slides.values()]


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("OS_STATUS", ["0:LIVING", "1:DECEASED"]),
        ("DFS_STATUS", ["0:DiseaseFree", "1:Recurred/Progressed"]),
        ("DSS_STATUS", ["0:ALIVE OR DEAD TUMOR FREE", "1:DEAD WITH TUMOR"]),
        ("vital_status", ["Alive", "dead"]),
        ("censored", ["censored", "event"]),
        ("OS", ["0.0", "1.0"]),
        ("Overall Survival Status", [0, 1]),
        ("status", ["Lost to follow-up", "Dead"]),
        ("died", ["FALSE", "TRUE"]),
        ("disease_free_survival_event", ["no", "yes"]),
    ],
)
def test_plain_events(rows, heading, values):
    assert events(rows, heading, values) == [0, 1]


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("status", [1, 2]),
        ("censorship", [1, 0]),
        ("CNSR", [1, 0]),
        ("alive", ["yes", "no"]),
        ("vital_status", [1, 0]),
        ("recurrence_free", [1, 0]),
        ("status", [0, 1, 2]),
        ("outcome", ["NED", "DOD"]),
        ("Overall survival", ["yes", "no"]),
        ("survival_5y", ["TRUE", "FALSE"]),
    ],
)
def test_an_ambiguous_event_is_asked_about(rows, heading, values):
    with pytest.raises(SettingsError, match=rf"'{heading}'.*Which of them.*--positive"):
        events(rows, heading, values)
    assert events(rows, heading, values, positive=values[1]) == [0, 1, 0][: len(values)]


def test_an_ignored_event_code_is_no_ignored_time(rows):
    found = rows({"y": [2, 5, 999, 7], "e": [1, 2, 1, 0]}, event="e", ignore_labels=["2", "999"])
    assert list(Survival("y").read(found).slides) == ["s00", "s03"]


def test_an_unknown_outcome_is_not_censored(rows):
    with pytest.raises(SettingsError, match=r"'\[Discrepancy\]' as censored"):
        events(rows, "status", ["Alive", "Dead", "[Discrepancy]"], positive="Dead")


@pytest.mark.parametrize(("timeless", "timed"), [("Alive", "Dead"), ("Dead", "Alive")])
def test_times_of_one_outcome_alone_are_refused(rows, timeless, timed):
    found = rows({"y": ["'--"] * 6 + [9] * 5, "e": [timeless] * 7 + [timed] * 4}, event="e")
    with pytest.raises(TableError, match=r"6 of the 7 .* have no time"):
        Survival("y").read(found)


def test_a_code_that_meant_the_opposite_in_training_is_asked_about(rows):
    with pytest.raises(SettingsError, match="Which of them"):
        Survival("y", members={"1": 0, "2": 1}).read(rows({"y": [4, 5], "e": [0, 1]}, event="e"))


def test_a_negative_or_missing_time_is_named(rows):
    cohort = Survival("y").read(rows({"y": [0, -3, "", "NA", 7], "e": [1, 1, 0, 0, ""]}, event="e"))
    assert list(cohort.slides) == ["s00"]
    for text in (
        "time is negative (-3): 1 (s01)",
        "time is missing: 1 (s02)",
        "event is missing: 1 (s04)",
    ):
        assert text in cohort.summary()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "−2", "1e3", "40%"], [1.5, -2, 1000, 40]),
        (["0,125", "1,250", "3"], [0.125, 1.25, 3]),
        (["1,250.5", "2,000", "3"], [1250.5, 2000, 3]),
    ],
)
def test_numbers(rows, cells, expected):
    cohort = Regression("y").read(rows({"y": cells}))
    assert [slide.value[0] for slide in cohort.slides.values()] == expected


@pytest.mark.parametrize("cell", [">89", "inf", "1e999", "2021-03-04", "1,250"])
def test_what_is_not_surely_a_number_is_refused(rows, cell):
    with pytest.raises(TableError, match=f"column 'y'.*'{cell}'"):
        Regression("y").read(rows({"y": [3, cell]}))
    assert len(Regression("y").read(rows({"y": [3, cell]}, ignore_labels=[cell])).slides) == 1


def test_covariates_are_numbers_or_categories(rows):
    found = rows(
        {"y": [1, 2, 3], "age": [50, "NA", 70], "sex": ["m", "F", "f"]}, others=["age", "sex"]
    )
    age, sex = read_covariates(found, ["age", "sex"], found.ids)
    np.testing.assert_array_equal(age.values[:, 0], [50, np.nan, 70])
    assert sex.values.tolist() == [[0, 1], [1, 0], [1, 0]]
    found = rows({"y": range(20), "age": [*range(70, 89), "90+"]}, others=["age"])
    with pytest.raises(TableError, match=r"most values are numbers, but not '90\+'"):
        read_covariates(found, ["age"], found.ids)
