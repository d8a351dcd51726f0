"""CSV, TSV and XLSX files as numbered rows of text. `columns` finds the columns in them."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from featstore.errors import FeatstoreError
from featstore.storage.files import METADATA
from featstore.storage.places import files_at
from featstore.store.catalog import Catalog
from featstore.store.layout import LABELS

MAX_BYTES = 200_000_000
MAX_ROWS = 500_000
MAX_COLUMNS = 100_000
_LAST_SHEET_ROW = 1_048_576  # Excel's; formatting often reaches that far

SEPARATORS = "\t,;|"  # tab first: in a table of one column, a comma is part of the value
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_SAVE_AS = 'Save it as "CSV UTF-8" or as XLSX.'

Rows = Iterator[tuple[int, list[str]]]


class TableError(FeatstoreError):
    """A table cannot be read, lacks a column or contradicts itself."""


class Sheet(NamedTuple):
    """One way to read a file: a sheet of a workbook, or text split at one separator.

    `glance` gives the rows without complaint, to look for the header; `rows` checks them.
    """

    title: str | None
    glance: Callable[[], Rows]
    rows: Callable[[], Rows]
    hidden: bool = False


@contextmanager
def open_sheets(path: Path) -> Iterator[list[Sheet]]:
    """The candidates for the table in a file, told by content and not by extension."""
    data = _content(path)
    _within(path, len(data), MAX_BYTES, "bytes")
    if data.startswith(b"PK\x03\x04"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it skips
            with closing(_workbook(path, data)) as book:
                yield [_sheet(path, sheet) for sheet in book.worksheets]
        return
    if b"\0" in data:
        raise TableError(f"{path} is not UTF-8 text or an unprotected XLSX workbook. {_SAVE_AS}")
    _within(path, max(data.count(b"\n"), data.count(b"\r")), MAX_ROWS, "rows")
    splitters = (partial(_text_rows, path, data, separator) for separator in SEPARATORS)
    yield [Sheet(None, partial(rows, False), partial(rows, True)) for rows in splitters]


def sheet_names(path: Path) -> list[str]:
    """Empty for a file that is no workbook."""
    with open_sheets(path) as sheets:
        return [sheet.title for sheet in sheets if sheet.title]


def _content(path: Path) -> bytes:
    """A pack stands for the label table in it."""
    if (path / METADATA).is_file() or (path.suffix.lower() == ".zip" and path.is_file()):
        pack = Catalog(files_at(path))
        if LABELS not in pack.attachments:
            raise TableError(f"{path} was packed without --labels. Give a table of its labels.")
        return pack.read(LABELS)
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TableError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _within(path: Path, found: int, limit: int, unit: str) -> None:
    if found > limit:
        raise TableError(
            f"{path} has more than {limit:,} {unit}, the limit for a table. "
            "Save a copy with only the rows and columns that you need."
        )


def _text_rows(path: Path, data: bytes, separator: str, strict: bool) -> Rows:
    # Bytes that are not UTF-8 do no harm in a column that is not used; `columns` checks the rest.
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace", newline="")
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            _within(path, len(cells), MAX_COLUMNS, "columns")
            if strict and any(_swallows_a_row(cell, separator, len(cells)) for cell in cells):
                raise csv.Error("a quoted cell holds what looks like the next row")
            yield number, cells
    except csv.Error as error:
        if strict:
            raise TableError(
                f"{path}, row {number + 1}: cannot tell where a cell ends ({error}). "
                "Look for a stray quotation mark there."
            ) from error


def _swallows_a_row(cell: str, separator: str, columns: int) -> bool:
    """Two ditto marks make valid CSV, with all that lies between them in one cell."""
    opens_bare = cell[:1] in ("\r", "\n", separator) and "\n" in cell
    return opens_bare and columns > 1 and cell.count(separator) >= columns - 1


@contextmanager
def _reading_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except (FeatstoreError, MemoryError):
        raise
    except Exception as error:  # zipfile, XML parsers and openpyxl raise many types for bad bytes
        raise TableError(f"{path} is damaged, or is not an XLSX workbook. {_SAVE_AS}") from error


def _workbook(path: Path, data: bytes) -> Any:
    import openpyxl  # slow to import, and most tables are text

    with _reading_workbook(path):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        _within(path, unpacked, MAX_BYTES, "bytes when unpacked")
        return openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)


def _sheet(path: Path, sheet: Any) -> Sheet:
    rows = partial(_sheet_rows, path, sheet)
    return Sheet(sheet.title, rows, rows, hidden=sheet.sheet_state != "visible")


def _sheet_rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs declare a wrong size, which would cut rows off
    with _reading_workbook(path):
        merges = _merges(sheet)
        merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
        # openpyxl makes up every row that the file skips, so the empty ones are counted too.
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if number > _LAST_SHEET_ROW:
                _within(path, number, MAX_ROWS, "rows")
            if not cells or not any(texts := [_cell_text(cell) for cell in cells]):
                continue
            _within(path, number, MAX_ROWS, "rows")
            merged = {at: merge for at, merge in merged.items() if merge[0] >= number}
            merged |= {at: (last, texts[at]) for at, last in merges[number] if at < len(texts)}
            texts += [""] * (max(merged, default=0) + 1 - len(texts))
            for at, (_, text) in merged.items():
                texts[at] = text
            yield number, texts


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By their first row: the first column of merged cells, counted from 0, and their last row."""
    from openpyxl.utils import range_boundaries

    # openpyxl gives them only for a sheet that it loads whole, with an object for every cell.
    with sheet._get_source() as source:
        ranges = _MERGED.findall(source.read())
    merges = defaultdict(list)
    for cells in ranges:
        column, first, _, last = range_boundaries(cells.decode())
        merges[first].append((column - 1, last))
    return merges


def _cell_text(cell: Any) -> str:
    """A cell as the spreadsheet shows it, where that matters to an id or a label."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        padded = set(cell.number_format) == {"0"}  # 7 shown as 007
        return str(int(value)).zfill(len(cell.number_format) if padded else 0)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
