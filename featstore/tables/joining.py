"""Joins slides to their rows in the tables, and refuses rows that contradict each other."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from featstore.patient_ids import patient_key, shared_patients, tcga_barcode, told_apart
from featstore.tables.columns import Row, Table, TableError
from featstore.tables.label_tables import Tables
from featstore.tables.slide_ids import SlideNames
from featstore.text import some


@dataclass(frozen=True)
class Joined:
    """Per slide: its rows in the label tables, its rows in all tables, and its patient.

    `by_patient` are the label tables whose rows are of patients and not of slides.
    """

    label_rows: dict[str, list[Row]]
    all_rows: dict[str, list[Row]]
    patients: dict[str, str]
    by_patient: list[Table]


def join(
    slide_ids: Sequence[str],
    tables: Tables,
    known: Mapping[str, str],
    origins: Mapping[str, str],
) -> Joined:
    """`known` has patients from elsewhere than the tables.

    A patient id that is used under several `origins` becomes `origin/id`.
    """
    names = SlideNames(slide_ids)
    named = [rows_by_slide(table, names) for table in tables.labels]
    of_slides = _pooled([*named, *(rows_by_slide(table, names) for table in tables.slides)])
    rows = {slide: of_slides.get(slide, []) for slide in slide_ids}
    patients = _patients(rows, known)
    # Beside a slide table, a column such as `filename` that names no slide means something else.
    by_patient = [
        table
        for table, found in zip(tables.labels, named, strict=True)
        if "patient" in table.columns
        and ("slide" not in table.columns or (tables.slides and not found))
    ]
    if not tables.slides:
        # A slide may be named after its patient. But slide 7 need not be from patient 7.
        for slide, own in _pooled(rows_by_slide(t, names, "patient") for t in by_patient).items():
            if not slide.isdigit():
                patients.setdefault(slide, min(row.cells["patient"] for row in own))
    inherited = _rows_of_patients(by_patient, patients, origins)
    label_rows, rows = _pooled([*named, inherited]), _pooled([rows, inherited])
    return Joined(label_rows, rows, told_apart(patients, origins), by_patient)


def _pooled(found: Iterable[Mapping[str, list[Row]]]) -> dict[str, list[Row]]:
    pooled: dict[str, list[Row]] = defaultdict(list)
    for by_slide in found:
        for slide, rows in by_slide.items():
            pooled[slide] += rows
    return dict(pooled)


def _rows_of_patients(
    tables: Iterable[Table], patients: Mapping[str, str], origins: Mapping[str, str]
) -> dict[str, list[Row]]:
    """For each slide, its patient's rows."""
    of_patient = defaultdict(list)
    for row in (row for table in tables for row in table.rows):
        of_patient[patient_key(row.cells["patient"])].append(row)
    keys = {slide: patient_key(patient) for slide, patient in patients.items()}
    shared = set(shared_patients(patients, origins))
    for slide in sorted(patients.keys() & origins.keys()):
        full = f"{origins[slide]}/{patients[slide]}"
        if patient_key(full) in of_patient:
            keys[slide] = patient_key(full)
        elif slide in shared and keys[slide] in of_patient:
            raise TableError(
                f"{of_patient[keys[slide]][0]}: several origins have a patient {patients[slide]}. "
                f"Write it with its origin, as in {full}, or give the table a slide column. "
                "If they are one person, merge the stores under one --origin."
            )
    return {slide: of_patient[key] for slide, key in keys.items() if key in of_patient}


def known_patients(slide_ids: Iterable[str], known: Mapping[str, str]) -> dict[str, str]:
    """The patients that `known` and TCGA barcodes give, where there is no table."""
    return _patients({slide: [] for slide in slide_ids}, known)


def agreed(slide: str, rows: Iterable[Row], role: str, key: Callable[[str], str]) -> str | None:
    """The one value that a slide's rows give for a role. Cells whose key is empty do not count."""
    first: dict[str, Row] = {}
    for row in rows:
        if value := key(row.cells[role]):
            first.setdefault(value, row)
    if len(first) > 1:
        claims = some(f"{row.cells[role]!r} ({row})" for row in first.values())
        raise TableError(
            f"Slide {slide} has more than one {role}: {claims}. Correct or delete the wrong row."
        )
    return next((row.cells[role] for row in first.values()), None)


def one_spelling(values: Mapping[str, str], key: Callable[[str], str]) -> dict[str, str]:
    """The same mapping, with values that have one key spelled one way, whatever their order."""
    spellings = {key(value): value for value in sorted(set(values.values()), reverse=True)}
    return {slide: spellings[key(value)] for slide, value in values.items()}


def rows_by_slide(table: Table, names: SlideNames, role: str = "slide") -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in table.rows:
        if not (name := row.cells[role]):
            continue
        slides = names.find(name)
        if len(slides) > 1:
            raise TableError(
                f"{row}: {name!r} fits more than one slide ({some(slides)}). "
                "Give each of them a row with its full id."
            )
        for slide in slides or names.under(name):
            found[slide].append(row)
    return dict(found)


def _patients(rows: Mapping[str, list[Row]], known: Mapping[str, str]) -> dict[str, str]:
    """From the tables first, then from `known`, then from the slide's TCGA barcode."""
    patients = {}
    for slide, own in rows.items():
        if patient := agreed(slide, own, "patient", patient_key) or known.get(slide):
            patients[slide] = patient
    barcodes = {slide: code.patient for slide in rows if (code := tcga_barcode(slide))}
    # Where a table calls a TCGA patient something else, so must the slides that it leaves out.
    aliases = {}
    for slide in sorted(barcodes.keys() & patients.keys()):
        stated = tcga_barcode(patients[slide])
        if stated and stated.patient != barcodes[slide]:
            where = some(row for row in rows[slide] if row.cells["patient"]) or "the store"
            raise TableError(
                f"Slide {slide} has more than one patient: {stated.patient} ({where}) and "
                f"{barcodes[slide]} (its own barcode). Correct the patient."
            )
        aliases[barcodes[slide]] = patients[slide]
    return {slide: aliases.get(code, code) for slide, code in barcodes.items()} | patients
