"""Writes CSV files in which any text survives, and no text runs as a formula.

A cell that needs it is escaped with a leading apostrophe. docs/tables.md gives the rule.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")

_FORMULA = re.compile(r"[=+\-@]")
_NO_FORMULA = re.compile(r"[+-]+|[+-][0-9.]+([eE][+-]?[0-9]+)?")  # such as -1 or ++
# What a reader would drop or refuse: spaces at either end, control characters but for tabs and
# line breaks, bytes that are not UTF-8, and a start that looks like a stray quotation mark's work.
_FRAGILE = re.compile(r"^\s|\s\Z|[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffd]|^,(?=.*\n)")
_CODE = re.compile(r"\\u([0-9a-f]{4})")
_TO_CODE = re.compile(rf"{_FRAGILE.pattern}|(?={_CODE.pattern})\\")
_ESCAPED = re.compile(rf"'+[=+\-@\t\r]|'.*{_CODE.pattern}", re.DOTALL)
_TO_QUOTE = re.compile(r'[",;\t\r\n]')  # spreadsheets also split at semicolons and tabs


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    return csv_text(rows).encode()


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Lines for a file opened with `newline=""`. `None` is an empty cell."""
    # Before Python 3.13, csv.writer leaves a carriage return unquoted in lines that end in "\n".
    return "".join(",".join(map(_cell, row)) + "\n" for row in rows)


def read_csv(path: Path) -> Iterator[dict[str, str]]:
    """The rows of a file that featstore wrote, by heading. `read_table` is for people's tables."""
    rows = csv_rows(path.read_bytes().decode())
    header = next(rows, [])
    return (dict(zip(header, row, strict=True)) for row in rows)


def csv_rows(text: str) -> Iterator[list[str]]:
    """Undoes `csv_text`."""
    return (list(map(unescape, row)) for row in csv.reader(io.StringIO(text, newline="")) if row)


def escape(text: str) -> str:
    formula = _FORMULA.match(text) and not _NO_FORMULA.fullmatch(text)
    if formula or _FRAGILE.search(text) or _ESCAPED.match(text):
        return "'" + _TO_CODE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text


def unescape(cell: str) -> str:
    if not _ESCAPED.match(cell):
        return cell
    return _CODE.sub(lambda code: chr(int(code[1], 16)), cell[1:])


def by_cell(named: Mapping[str, _T]) -> dict[str, _T]:
    """For looking up cells: a name such as `'-1`, if written unescaped, is read as `-1`."""
    return {unescape(name): value for name, value in named.items()} | dict(named)


def _cell(value: object) -> str:
    if isinstance(value, str):
        return _text_cell(value)
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


@lru_cache(maxsize=256)  # a table of locations repeats each slide's id
def _text_cell(text: str) -> str:
    cell = escape(text)
    return '"' + cell.replace('"', '""') + '"' if _TO_QUOTE.search(cell) else cell
