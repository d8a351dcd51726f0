"""Reads the tables of `--labels` and `--slide-table`, and checks that they have their columns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from featstore.errors import SettingsError
from featstore.tables.columns import PATIENT_COLUMNS, SLIDE_COLUMNS, Table, read_table
from featstore.tables.sheets import sheet_names
from featstore.text import normalise, some

TableFiles = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_USUAL = {"slide": SLIDE_COLUMNS, "patient": PATIENT_COLUMNS}


class Tables(NamedTuple):
    """Label tables, and slide tables that give each slide's patient."""

    labels: list[Table]
    slides: list[Table]

    @property
    def all(self) -> list[Table]:
        return [*self.labels, *self.slides]


def table_paths(files: TableFiles | None) -> tuple[Path, ...]:
    """None, one or several files, each once."""
    listed = [files] if isinstance(files, str | os.PathLike) else files or ()
    return tuple(dict.fromkeys(Path(file).expanduser() for file in listed))


def read_label_tables(
    labels: Sequence[Path],
    slide_tables: Sequence[Path],
    wanted: Mapping[str, str],
    advice: str,
    chosen: Mapping[str, str | None],
    sheet: str | None = None,
) -> Tables:
    """Each table is read by its own headings, so their order and spelling may differ.

    `wanted` has the heading of each role that every label table needs, and `advice` says what to
    do if one is absent. `chosen` has the user's heading, if any, for roles such as `slide` and
    `patient` that any table may have. `sheet` is read in the label workbooks that have it.
    """
    # A chosen name may be in only one of the tables; the others then have a usual one.
    roles = {role: (*filter(None, [name]), *_USUAL.get(role, ())) for role, name in chosen.items()}
    needed = {role: (name,) for role, name in wanted.items()}
    tables = Tables([], [])
    for path, title in zip(labels, _sheets(labels, sheet), strict=True):
        tables.labels.append(table := read_table(path, needed | roles, title, option="--sheet"))
        if absent := [name for role, name in wanted.items() if role not in table.columns]:
            raise table.no_column(absent[:1], advice)
    tables.slides.extend(read_table(path, roles) for path in slide_tables)

    for role, name in chosen.items():
        if name and tables.all and not any(table.has(name) for table in tables.all):
            raise tables.all[-(role == "slide")].no_column([name], f"Check --{role}-column.")
    for table in tables.slides:
        if absent := [role for role in _USUAL if role not in table.columns]:
            raise table.no_column(roles[absent[0]], f"Name its column with --{absent[0]}-column.")
    for table in tables.labels:
        if table.columns.keys().isdisjoint(_USUAL):
            raise table.no_column(
                [*SLIDE_COLUMNS, *PATIENT_COLUMNS],
                "Name the column of ids with --slide-column or --patient-column.",
            )
    return tables


def _sheets(paths: Sequence[Path], sheet: str | None) -> list[str | None]:
    """For each file, the title of the sheet that the user named, if it has one."""
    if sheet is None:
        return [None] * len(paths)
    books = [{normalise(title): title for title in sheet_names(path)} for path in paths]
    if not any(books):
        raise SettingsError("--sheet is for an XLSX workbook given to --labels. Leave it out.")
    if not any(normalise(sheet) in book for book in books):
        titles = dict.fromkeys(title for book in books for title in book.values())
        raise SettingsError(
            f"There is no sheet {sheet!r} in {some(paths)}. "
            f"Give --sheet one of these: {some(titles, 20)}."
        )
    return [book.get(normalise(sheet)) for book in books]
