"""Gives slides their labels, patients and sites."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from featstore.errors import SettingsError
from featstore.patient_ids import patient_key, tcga_barcode
from featstore.tables.columns import Table, TableError
from featstore.tables.joining import Joined, agreed, join, one_spelling
from featstore.tables.label_tables import Tables
from featstore.text import normalise, some
from featstore_heads.labels.classes import class_key, class_names, model_classes, order_classes
from featstore_heads.labels.cohort import Cohort, LabelledSlide
from featstore_heads.labels.source import LabelSource, read_tables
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

    `classes` are those of a trained model, and slides with another label are left out.
    `patients` stands in where the tables give none, as with patients that a store has recorded.
    One id under several `origins` is several patients.
    """
    files = some(source.table)
    if not source.target:
        raise SettingsError(f"Name the column of {files} that has the labels with --target.")
    ids = sorted(set(slide_ids))
    tables = read_tables(source)
    joined = join(ids, tables, patients or {}, origins or {})
    if not joined.label_rows:
        raise _nothing_matched(ids, tables, joined)

    heading = tables.labels[0].columns["label"]
    column = f"column {heading!r} of {files}"
    labels, left_out = _labels(ids, joined, source)
    if not labels:
        raise TableError(
            f"In {column}, every matched slide's label is missing or ignored. "
            "Check --target and --ignore-label."
        )
    names = class_names(labels.values())
    if classes is None:
        _refuse_other_words(labels, joined)
        refuse_measurement([class_key(label) for label in labels.values()], heading, column)
        if len(names) == 2 and source.positive is None:
            header = [name for table in tables.all for name in table.header]
            refuse_event(list(names.values()), heading, header, column)
        names = order_classes(names, source.positive, column)
        classes = list(names.values())
    places = model_classes(names, classes, source.positive, column)

    people = one_spelling(joined.patients, patient_key)
    sites = _sites(labels, joined, from_column=bool(source.site_column))
    slides = {}
    for slide, label in labels.items():
        if (key := class_key(label)) in places:
            slides[slide] = LabelledSlide(places[key], people.get(slide), sites.get(slide))
        else:
            left_out[slide] = f"label {names[key]!r} is not one of the model's classes"
    return Cohort(tuple(classes), slides, left_out, _unused_rows(tables.labels, joined))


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


def _labels(
    ids: list[str], joined: Joined, source: LabelSource
) -> tuple[dict[str, str], dict[str, str]]:
    """The label of each slide that has a usable one, and the reason for each of the others."""
    ignored = {class_key(label): label for label in source.ignore_labels}
    labels, left_out = {}, {}
    for slide in ids:
        rows = joined.label_rows.get(slide)
        if not rows:
            left_out[slide] = _why_unmatched(slide, joined, source)
        elif (label := agreed(slide, rows, "label", class_key)) is None:
            written = max(row.cells["label"] for row in rows)
            left_out[slide] = f"label is missing ({written})" if written else "label is missing"
        elif class_key(label) in ignored:
            left_out[slide] = f"label {ignored[class_key(label)]!r} is ignored"
        else:
            labels[slide] = label
    return labels, left_out


def _refuse_other_words(labels: Mapping[str, str], joined: Joined) -> None:
    """With 0/1 in one table and no/yes in another, a head would learn to tell the tables apart."""
    classes = defaultdict(set)
    for row in (row for slide in labels for row in joined.label_rows[slide]):
        if key := class_key(row.cells["label"]):
            classes[row.path].add(key)
    for (one, ours), (other, theirs) in combinations(classes.items(), 2):
        if min(len(ours), len(theirs)) > 1 and ours.isdisjoint(theirs):
            raise TableError(
                f"{one} has the classes {some(sorted(ours))}, and {other} has "
                f"{some(sorted(theirs))}. Use the same words in both. If all of these are "
                "different classes, put them in one table."
            )


def _why_unmatched(slide: str, joined: Joined, source: LabelSource) -> str:
    if not joined.by_patient:
        return "not in the label table"
    if slide in joined.patients:
        return "patient is not in the label table"
    if source.slide_table and not joined.all_rows[slide]:
        return "not in the slide table"
    return "patient is not known"


def _sites(slides: Iterable[str], joined: Joined, *, from_column: bool) -> dict[str, str]:
    sites = {}
    for slide in slides:
        if from_column:
            site = agreed(slide, joined.all_rows[slide], "site", _site_key)
        else:
            barcode = tcga_barcode(slide) or tcga_barcode(joined.patients.get(slide, ""))
            site = barcode.site if barcode else None
        if site:
            sites[slide] = site
    return one_spelling(sites, _site_key)


def _site_key(site: str) -> str:
    return normalise(site).removesuffix(".")


def _unused_rows(tables: list[Table], joined: Joined) -> tuple[str, ...]:
    used = {(row.path, row.number) for rows in joined.label_rows.values() for row in rows}
    unused = []
    for table in tables:
        role = "patient" if table in joined.by_patient else "slide"
        rows = (row for row in table.rows if (row.path, row.number) not in used)
        unused += [row.cells[role] or f"row {row.number}" for row in rows]
    return tuple(sorted(unused))


def _nothing_matched(ids: list[str], tables: Tables, joined: Joined) -> TableError:
    """Shows both sides of the join that failed."""
    table, role, ours = tables.labels[0], "slide", f"The slides are {some(ids, 3) or 'none'}"
    advice = "Name the column of slide ids with --slide-column."
    if table in joined.by_patient and tables.slides and not any(joined.all_rows.values()):
        table = tables.slides[0]
    elif table in joined.by_patient:
        role, advice = "patient", "Link slides to patients with --slide-table or --slide-column."
        if joined.patients:
            ours = f"The slides' patients are {some(sorted(set(joined.patients.values())), 3)}"
            advice = "Name the column of these ids with --patient-column."
    theirs = some((row.cells[role] for row in table.rows if row.cells[role]), 3)
    return TableError(
        f"No row of {table.path} matches a slide. {ours}, and column {table.columns[role]!r} has "
        f"{theirs or 'no values'}. {advice}"
    )
