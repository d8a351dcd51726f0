import csv

import pytest

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore_heads.labels import LabelSource, match_labels


@pytest.fixture
def match(tmp_path):
    def match(target, values, beside="note", classes=None, **settings):
        ids = [f"s{number}" for number in range(len(values))]
        rows = [f"{slide};{value};365" for slide, value in zip(ids, values, strict=True)]
        (tmp_path / "t.csv").write_text("\n".join([f"slide;{target};{beside}", *rows]))
        source = LabelSource(table=tmp_path / "t.csv", target=target, **settings)
        return match_labels(ids, source, classes=classes)

    return match


MEASUREMENTS = {
    "ages": [*range(40, 90)] * 20,
    "ages of a small cohort": [44, 51, 51, 58, 63, 67, 70, 70, 82],
    "with words among them": [*range(60, 90), ">89", "not done"],
    "decimal commas": [f"0,{number}" for number in range(11, 40)],
    "percentages": [f"{number}%" for number in range(0, 101, 10)] * 5,
    "counts": [number for number in range(15) for _ in range(15 - number)],
    "hundreds": range(1000, 1300),
}
CLASSES = {
    "grades": [1, 2, 3, 4] * 2,
    "Gleason scores": [6, 7, 8, 9, 10],
    "signs": [-1, 0, 1],
    "half steps": [0.5, 1.0, 1.5] * 4,
    "thirty numbered classes": [*range(30)] * 3,
    "numbers as words": [f"type {number}" for number in range(40, 90)],
}


@pytest.mark.parametrize("kind", MEASUREMENTS)
def test_a_measurement_is_named_as_regression(match, kind):
    with pytest.raises(TableError, match=r"takes regression: give --task regression.*add a column"):
        match("y", MEASUREMENTS[kind])


@pytest.mark.parametrize("kind", CLASSES)
def test_numbers_that_are_classes_stay_classes(match, kind):
    assert len(match("y", CLASSES[kind], "os_days").classes) == len(set(CLASSES[kind]))


@pytest.mark.parametrize(
    ("event", "time", "values"),
    [
        ("os_event", "os_days", ["0", "1"]),
        ("OS", "OS.time", ["0", "1"]),
        ("PFS_STATUS", "PFS_MONTHS", ["0:CENSORED", "1:PROGRESSION"]),
        ("vital_status", "days_to_last_follow_up", ["Alive", "Dead"]),
        ("status", "time", ["1", "2"]),
        ("Recurrence", "TimeToRecurrence", ["no", "yes"]),
    ],
)
def test_an_event_beside_its_time_is_named_as_survival(match, event, time, values):
    with pytest.raises(
        SettingsError, match=rf"'{time}'.*survival.*--time '{time}' --event '{event}'.*--positive"
    ):
        match(event, values, time)
    assert match(event, values, time, positive=values[1]).classes == tuple(values)
    assert len(match(event, values, time, classes=values).slides) == 2  # a trained model's


@pytest.mark.parametrize(
    ("target", "beside"),
    [
        ("label", "time"),
        ("msi_status", "os_days"),
        ("status", "survival_time"),
        ("smoking_status", "smoking_years"),
        ("event within 2 years", "os_days"),
        ("recurrence", "age_years"),
        ("os_event", "note"),
    ],
)
def test_other_labels_of_two_classes_need_no_word(match, target, beside):
    assert match(target, [0, 1], beside).positive == "1"


@pytest.mark.parametrize("cancer", ["kidney", "lung", "stomach"])
def test_the_columns_of_real_clinical_tables(samples, cancer):
    table = samples / f"tcga/{cancer}.csv"
    with table.open() as file:
        ids = [row["patient"] for row in csv.DictReader(file)]

    def match(target, **settings):
        return match_labels(ids, LabelSource(table=table, target=target, **settings))

    for target, task in {"age": "regression", "os_days": "survival", "os_event": "surv"}.items():
        with pytest.raises((TableError, SettingsError), match=f"takes (a )?{task}"):
            match(target)
    assert match("os_event", positive="1").classes == ("0", "1")
    assert "Stage IV" in match("stage").classes
