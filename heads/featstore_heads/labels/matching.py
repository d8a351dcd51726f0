"""Gives slides their classes and patients."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from featstore.errors import SettingsError
from featstore.patient_ids import patient_key
from featstore.tables.columns import TableError
from featstore.tables.joining import Joined, join, one_spelling
from featstore.text import some
from featstore_heads.labels.classes import (
    against_the_rest,
    class_key,
    class_names,
    model_classes,
    order_classes,
    positive_keys,
)
from featstore_heads.labels.cohort import Cohort
from featstore_heads.labels.rows import LabelRows, label_rows
from featstore_heads.labels.source import LABEL, LabelSource, read_tables
from featstore_heads.labels.targets import refuse_event, refuse_measurement


def match_labels(
    slide_ids: Iterable[str],
    source: LabelSource,
    *,
    classes: Sequence[str] | None = None,
    patients: Mapping[str, str] | None = None,
    origins: Mapping[str, str] | None = None,
) -> Cohort:
    """Label the slides from the tables. The result does not depend on the order of their rows.

    See `label_rows` and `read_classes` for the keywords.
    """
    if not source.target:
        files = some(source.table)
        raise SettingsError(f"Name the column of {files} that has the labels with --target.")
    return read_classes(label_rows(slide_ids, source, patients, origins), LABEL, classes)


def read_classes(
    rows: LabelRows,
    role: str,
    classes: Sequence[str] | None = None,
    members: Mapping[str, int] | None = None,
    positive: Sequence[str] | None = None,
) -> Cohort:
    """`classes` and `members` are a trained model's, and slides with another label are left out.

    `positive` stands in for the source's.
    """
    heading, column = rows.heading(role), rows.column(role)
    positive = rows.source.positive if positive is None else positive
    labels, left_out = rows.cells(role)
    names = class_names(labels.values())
    if not classes:
        _refuse_other_words(labels, rows.joined, role)
        refuse_measurement([class_key(label) for label in labels.values()], heading, column)
        if len(names) == 2 and not positive:
            refuse_event(list(names.values()), heading, rows.header, column)
        if positive and len(names) > 2:
            classes, members = against_the_rest(
                names, positive_keys(names, positive, column), column
            )
        else:
            classes = list(order_classes(names, positive, column).values())
    places = model_classes(names, classes, members or {}, positive, column)

    found = {}
    for slide, label in labels.items():
        if (key := class_key(label)) in places:
            found[slide] = places[key]
        else:
            left_out[slide] = f"label {names[key]!r} is not one of the model's classes"
    pooled = {name: places[key] for key, name in names.items() if key in places}
    return rows.cohort(
        classes, found, left_out, members=pooled if len(pooled) > len(classes) else {}
    )


def match_patients(
    slide_ids: Iterable[str],
    source: LabelSource,
    *,
    patients: Mapping[str, str] | None = None,
    origins: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """The patient of each slide for which one is known, with or without a label."""
    joined = join(sorted(set(slide_ids)), read_tables(source), patients or {}, origins or {})
    return one_spelling(joined.patients, patient_key)


def _refuse_other_words(labels: Mapping[str, str], joined: Joined, role: str) -> None:
    """With 0/1 in one table and no/yes in another, a head would learn to tell the tables apart."""
    classes = defaultdict(set)
    for row in (row for slide in labels for row in joined.label_rows[slide]):
        if key := class_key(row.cells[role]):
            classes[row.path].add(key)
    for (one, ours), (other, theirs) in combinations(classes.items(), 2):
        if min(len(ours), len(theirs)) > 1 and ours.isdisjoint(theirs):
            raise TableError(
                f"{one} has the classes {some(sorted(ours))}, and {other} has "
                f"{some(sorted(theirs))}. Use the same words in both. If all of these are "
                "different classes, put them in one table."
            )
