"""Which slides go out, and what the user's tables say about them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from featstore.errors import SettingsError
from featstore.patient_ids import own_id
from featstore.store import SlideRecord, Store
from featstore.tables.columns import SLIDE_COLUMNS, Table, TableError, read_table
from featstore.tables.joining import agreed, join, known_patients
from featstore.tables.label_tables import TableFiles, read_label_tables, table_paths
from featstore.tables.slide_ids import SlideNames
from featstore.text import Names, listed, normalise, some

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Facts:
    """Per slide: its patient, and its cell in each of the chosen `columns`."""

    patients: dict[str, str]
    columns: list[str]
    cells: dict[str, list[str]]


def choose_slides(store: Store, slides: Names | PathLike | None) -> list[SlideRecord]:
    """All slides, or those in a list, in text with commas, or in a table's slide column."""
    if slides is None:
        return store.records()
    damage: dict[str, str] = {}
    known = SlideNames([*(record.id for record in store.records(damage)), *damage])
    if isinstance(slides, os.PathLike) or (isinstance(slides, str) and _is_table(slides)):
        table = read_table(slides, {"slide": SLIDE_COLUMNS})
        if "slide" not in table.columns:
            raise table.no_column(SLIDE_COLUMNS, "Put `slide` above the ids.")
        names = [row.cells["slide"] for row in table.rows]
    else:
        names = listed(slides)
    found = {name: known.find(name) for name in names}
    if not found or (unclear := [name for name, ids in found.items() if len(ids) != 1]):
        raise SettingsError(
            f"--slides must name slides of {store.name}, and no single slide fits "
            f"{some(unclear) if found else 'an empty list'}. See `featstore info --json`."
        )
    return [store[slide].record for slide in sorted({ids[0] for ids in found.values()})]


def read_facts(
    records: Sequence[SlideRecord],
    labels: TableFiles | None,
    columns: Names,
    sheet: str | None,
    slide_table: TableFiles | None,
    slide_column: str | None,
    patient_column: str | None,
) -> Facts:
    """Tables are matched to slides just as in `train`."""
    ids, chosen = [record.id for record in records], listed(columns)
    recorded = {record.id: record.patient for record in records if record.patient}
    labels, slide_table = table_paths(labels), table_paths(slide_table)
    if chosen and not labels:
        raise SettingsError("--columns are those of a label table. Give the table with --labels.")
    wanted = {f"column {name!r}": name for name in chosen}
    named = {"slide": slide_column, "patient": patient_column}
    tables = read_label_tables(labels, slide_table, wanted, "Check --columns.", named, sheet)
    if not tables.all:
        return Facts(known_patients(ids, recorded), [], {})
    for table in tables.labels:
        _check_columns(table, wanted)
    origins = {record.id: record.origin for record in records if record.origin}
    joined = join(ids, tables, recorded, origins)
    if not any((joined.label_rows if labels else joined.all_rows).values()):
        raise TableError(
            f"No row of {some(labels or slide_table)} matches a slide, such as {some(ids, 3)}. "
            "Check --slide-column, or link slides to patients with --slide-table."
        )
    cells = {
        slide: [agreed(slide, rows, role, normalise) or "" for role in wanted]
        for slide, rows in joined.label_rows.items()
    }
    patients = {s: own_id(name, origins.get(s)) for s, name in joined.patients.items()}
    return Facts(patients, [tables.labels[0].columns[role] for role in wanted], cells)


def _is_table(text: str) -> bool:
    return Path(text).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")


def _check_columns(table: Table, wanted: Mapping[str, str]) -> None:
    ids = {table.columns[role] for role in ("slide", "patient") if role in table.columns}
    if not wanted:
        others = some((heading for heading in table.header if heading not in ids), 20)
        raise SettingsError(
            f"Choose the columns of {table.path} to share, with --columns: {others}."
        )
    for role, name in wanted.items():
        if table.columns[role] in ids or normalise(name) in ("slide", "patient"):
            raise SettingsError(f"The pack has its own ids. Leave {name} out of --columns.")
