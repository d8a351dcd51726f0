"""Columns of numbers, as spreadsheets in any locale write them."""

import math
import re
from collections.abc import Mapping

from featstore.tables.columns import TableError
from featstore.text import some
from featstore_heads.labels.classes import class_key
from featstore_heads.labels.cohort import Cohort
from featstore_heads.labels.rows import LabelRows

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_LARGEST = 1e30  # a model's weights are float32


def number_key(cell: str) -> str:
    """The form in which two rows' numbers are compared, so that 1.5 agrees with 1.50."""
    return repr(float(cell)) if _NUMBER.fullmatch(cell) else class_key(cell)


def parse_numbers(cells: Mapping[str, str], column: str) -> dict[str, float]:
    """NaN for a cell that is no number. What a comma means is decided for the whole column."""
    texts = {key: cell.replace("−", "-").removesuffix("%").strip() for key, cell in cells.items()}
    commas = [t for t in texts.values() if "," in t and _NUMBER.fullmatch(t.replace(",", ""))]
    thousands = all(_THOUSANDS.fullmatch(text) for text in commas)
    if commas and thousands and not any("." in t or t.count(",") > 1 for t in texts.values()):
        raise TableError(
            f"In {column}, the comma in {commas[0]!r} may mark thousands or decimals. "
            "Save the column without thousands separators, or with decimal points."
        )
    numbers = {}
    for key, text in texts.items():
        text = text.replace(",", "" if thousands else ".")
        sound = _NUMBER.fullmatch(text) and abs(float(text)) < _LARGEST
        numbers[key] = float(text) if sound else math.nan
    return numbers


def read_numbers(rows: LabelRows, role: str, noun: str) -> tuple[dict[str, float], dict[str, str]]:
    """The number of each slide that has one, and the reason for each of the others."""
    cells, left_out = rows.cells(role, noun, number_key)
    numbers = parse_numbers(cells, rows.column(role))
    if wrong := {cells[slide]: slide for slide, value in numbers.items() if math.isnan(value)}:
        listed = some(f"{cell!r} (slide {slide})" for cell, slide in wrong.items())
        raise TableError(
            f"In {rows.column(role)}, a {noun} must be a number, but there is {listed}. "
            "Correct the cells, or leave their slides out with --ignore-label."
        )
    return numbers, left_out


def read_measurements(rows: LabelRows, role: str) -> Cohort:
    numbers, left_out = read_numbers(rows, role, "value")
    values = {slide: (number,) for slide, number in numbers.items()}
    return rows.cohort(["measured"], dict.fromkeys(values, 0), left_out, values)
