"""Which slides go out, and what the user's tables say about them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from featstore.errors import SettingsError
from featstore.patient_ids import own_id
from featstore.store import SlideRecord, Store
from featstore.tables.columns import PATIENT_COLUMNS, SLIDE_COLUMNS, Table, TableError, read_table
from featstore.tables.joining import agreed, join, known_patients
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
    labels: PathLike | None,
    columns: Names,
    slide_table: PathLike | None,
    slide_column: str | None,
    patient_column: str | None,
) -> Facts:
    """Tables are matched to slides just as in `train`."""
    ids, chosen = [record.id for record in records], listed(columns)
    recorded = {record.id: record.patient for record in records if record.patient}
    if chosen and labels is None:
        raise SettingsError("--columns are those of a label table. Give the table with --labels.")
    roles = {
        "slide": (*filter(None, [slide_column]), *SLIDE_COLUMNS),
        "patient": (*filter(None, [patient_column]), *PATIENT_COLUMNS),
    }
    wanted = {f"column {name!r}": (name,) for name in chosen}
    tables = [_label_table(labels, wanted, roles)] if labels is not None else []
    if slide_table is not None:
        tables.append(table := read_table(slide_table, roles))
        for role in roles.keys() - table.columns.keys():
            raise table.no_column(roles[role], f"Name its column with --{role}-column.")
    if not tables:
        return Facts(known_patients(ids, recorded), [], {})
    for role, name in (("slide", slide_column), ("patient", patient_column)):
        if name and not any(table.has(name) for table in tables):
            raise tables[-1].no_column([name], f"Check --{role}-column.")
    origins = {record.id: record.origin for record in records if record.origin}
    joined = join(ids, tables, recorded, origins)
    if not joined.label_rows:
        raise TableError(
            f"No row of {tables[0].path} matches a slide, such as {some(ids, 3)}. "
            "Check --slide-column, or link slides to patients with --slide-table."
        )
    cells = {
        slide: [agreed(slide, rows, role, normalise) or "" for role in wanted]
        for slide, rows in joined.label_rows.items()
    }
    patients = {s: own_id(name, origins.get(s)) for s, name in joined.patients.items()}
    return Facts(patients, [tables[0].columns[role] for role in wanted], cells if chosen else {})


def _is_table(text: str) -> bool:
    return Path(text).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")


def _label_table(
    path: PathLike, wanted: Mapping[str, Sequence[str]], roles: Mapping[str, Sequence[str]]
) -> Table:
    table = read_table(path, {**wanted, **roles})
    ids = {table.columns[role] for role in roles if role in table.columns}
    if not ids:
        usual = [*SLIDE_COLUMNS, *PATIENT_COLUMNS]
        raise table.no_column(usual, "Name the ids with --slide-column or --patient-column.")
    if not wanted:
        others = some((heading for heading in table.header if heading not in ids), 20)
        raise SettingsError(f"Choose the columns of {path} to share, with --columns: {others}.")
    for role, names in wanted.items():
        if role not in table.columns:
            raise table.no_column(names, "Check --columns.")
        if table.columns[role] in ids or normalise(names[0]) in ("slide", "patient"):
            raise SettingsError(f"The pack has its own ids. Leave {names[0]} out of --columns.")
    return table
