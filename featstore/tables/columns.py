"""Named columns of a CSV, TSV or XLSX file, as text. docs/tables.md gives the rules."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from featstore.tables.csv_files import unescape
from featstore.tables.sheets import SEPARATORS, Sheet, TableError, open_sheets
from featstore.text import normalise, some

SLIDE_COLUMNS = ("slide", "slide_id", "filename")
# In GDC's tables, `case_id` is a UUID, and the submitter's id is the one in the slides' names.
PATIENT_COLUMNS = ("patient", "patient_id", "case_submitter_id", "cases.submitter_id", "case_id")

HEADER_WITHIN = 100
"""The header is looked for in this many rows, not counting empty ones."""
_HEADER_CELLS = 500_000  # and in no more cells than this, so that a very wide table is not slow

__all__ = ["PATIENT_COLUMNS", "SLIDE_COLUMNS", "Row", "Table", "TableError", "read_table"]


class Row(NamedTuple):
    """A row's number as a spreadsheet shows it, and its cells by role. Absent cells are empty."""

    path: Path
    number: int
    cells: dict[str, str]

    def __str__(self) -> str:
        return f"{self.path}, row {self.number}"


@dataclass(frozen=True)
class Table:
    """`columns` maps each role that was found to its heading; `header` has every heading."""

    path: Path
    header: list[str]
    columns: dict[str, str]
    rows: list[Row]

    def has(self, name: str) -> bool:
        return heading_key(name) in map(heading_key, self.header)

    def no_column(self, names: Sequence[str], advice: str) -> TableError:
        """The error for a column that is not there, with the headings that come near it."""
        headings = {heading_key(heading): heading for heading in self.header if heading}
        near = []
        for name in map(heading_key, names):
            near += difflib.get_close_matches(name, headings, n=5)
            near += [key for key in headings if name in key]
        if near:
            listed = f"Near names: {some((headings[key] for key in dict.fromkeys(near)), 8)}."
        else:
            listed = f"Its columns are: {some((h[:60] for h in headings.values()), 20)}."
        wanted = " or ".join(map(repr, names))
        return TableError(f"{self.path} has no column named {wanted}. {listed} {advice}")


class _Header(NamedTuple):
    merit: tuple[bool, int, int]
    sheet: Sheet
    number: int
    cells: list[str]


def read_table(
    path: str | os.PathLike[str],
    roles: Mapping[str, Sequence[str]],
    sheet: str | None = None,
    option: str | None = None,
) -> Table:
    """Read the columns that `roles` asks for, each by the first of its names that the file has.

    The names also tell the header from a title above it, and pick the separator or the sheet.
    There the first role counts most. A role without a column is not an error here.
    `sheet` is the title of the sheet to read, and `option` is how the user can name one.
    """
    path = Path(path).expanduser()
    with open_sheets(path) as sheets:
        meant = [found for found in sheets if found.title == sheet or not (sheet or found.hidden)]
        header = _find_header(path, meant, roles, option)
        places = {role: _place(path, header.cells, names) for role, names in roles.items()}
        found = {role: place for role, place in places.items() if place is not None}
        columns = {role: header.cells[place] for role, place in found.items()}
        rows = _rows(path, header, found, dict.fromkeys(roles, "")) if found else []
    return Table(path, header.cells, columns, rows)


def heading_key(heading: str) -> str:
    """`Slide ID`, `slide_id` and `#SlideID` are one name."""
    return re.sub(r"^#|[ _]|[-.](?=\w)", "", normalise(heading))


def _find_header(
    path: Path, sheets: list[Sheet], roles: Mapping[str, Sequence[str]], option: str | None
) -> _Header:
    wanted = [{heading_key(name) for name in names} for names in roles.values()]
    best = []
    for sheet in sheets:
        filled = (row for row in sheet.glance() if "".join(row[1]).strip(SEPARATORS + " "))
        candidates, seen = [], 0
        for number, cells in islice(filled, HEADER_WITHIN):
            if (seen := seen + len(cells)) > _HEADER_CELLS:
                break
            headings = [unescape(cell.strip()) for cell in cells]
            keys = {heading_key(heading) for heading in headings if heading}
            hits = [not keys.isdisjoint(names) for names in wanted]
            # Distinct words, since data rows can be as wide as the header but seldom as wordy.
            words = sum(not key[:1].isdigit() for key in keys)
            merit = (hits[0] and sum(hits) > 1, sum(hits), words)
            candidates.append(_Header(merit, sheet, number, headings))
        if candidates:
            best.append(max(candidates, key=lambda header: header.merit))
    if not best:
        raise TableError(f"{path} is empty. A table needs a header row, and rows below it.")
    header = max(best, key=lambda header: header.merit)
    rivals = [h.sheet.title for h in best if h.sheet.title and h.merit[:2] == header.merit[:2]]
    if len(rivals) > 1 and header.merit[1]:
        advice = f"Name one with {option}" if option else "Hide the sheets that are not meant"
        raise TableError(f"{path} has the columns on several sheets ({some(rivals)}). {advice}.")
    return header


def _place(path: Path, header: list[str], names: Sequence[str]) -> int | None:
    for name in names:
        key = heading_key(name)
        alike = [place for place, heading in enumerate(header) if heading_key(heading) == key]
        places = [place for place in alike if header[place] == name] or alike
        if len(places) > 1:
            raise TableError(
                f"{path} has {len(places)} columns named {name!r} (numbers "
                f"{some(place + 1 for place in places)}). Rename or delete all but one."
            )
        if places:
            return places[0]
    return None


def _rows(path: Path, header: _Header, places: dict[str, int], blank: dict[str, str]) -> list[Row]:
    rows = []
    width = len(header.cells)
    headings = blank | {role: header.cells[place] for role, place in places.items()}
    for number, cells in header.sheet.rows():
        if number <= header.number:
            continue
        picked = {role: cells[at].strip() for role, at in places.items() if at < len(cells)}
        row = Row(path, number, blank | {role: unescape(cell) for role, cell in picked.items()})
        # In text, one separator too many moves every later cell under the wrong heading.
        if header.sheet.title is None and "".join(cells[width:]).strip():
            raise TableError(
                f"{row} has {len(cells)} cells, but the header in row {header.number} has {width}. "
                "Put quotation marks around a value that holds the separator, or add a heading."
            )
        if "\ufffd" in (text := " ".join(picked.values())):
            raise TableError(f'{row} is not UTF-8 text: {text}. Save the table as "CSV UTF-8".')
        if text.strip() and row.cells != headings:  # tables pasted together repeat their header
            rows.append(row)
    return rows
