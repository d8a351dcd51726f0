"""The CSV files that training and scoring write."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from featstore.storage import outputs
from featstore.tables.csv_files import csv_bytes, csv_text

Row = dict[str, Any]


@contextmanager
def whole_file(path: Path) -> Iterator[io.TextIOBase]:
    """A text file that appears only once it is complete."""
    with outputs.whole_file(path) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        yield file


def append_rows(file: io.TextIOBase, rows: Sequence[Row], *, header: bool) -> None:
    if header:
        file.write(csv_text([rows[0].keys()]))
    file.write(csv_text(row.values() for row in rows))


def table_bytes(rows: Sequence[Row]) -> bytes:
    return csv_bytes([rows[0].keys(), *(row.values() for row in rows)])
