"""Clinical columns, such as age and stage, as numbers that a linear model can take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore.text import some
from featstore_heads.labels.classes import class_key, class_names
from featstore_heads.labels.numbers import number_key, parse_numbers
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import EVENT, LABEL, role_of

MAX_CATEGORIES = 50


@dataclass(frozen=True)
class Covariate:
    """(N, C) `values`: the number, or a 0 or 1 for each of the `categories`. NaN where missing."""

    name: str
    categories: list[str]
    values: np.ndarray

    @property
    def missing(self) -> int:
        return int(np.isnan(self.values[:, 0]).sum())

    def summary(self) -> str:
        kind = f"{len(self.categories)} categories" if self.categories else "a number"
        missing = f", missing for {self.missing:,} slide(s)" if self.missing else ""
        return f"{self.name} ({kind}{missing})"


def read_covariates(rows: LabelRows, names: Sequence[str], slides: list[str]) -> list[Covariate]:
    rows = replace(rows.ignoring(()), ids=slides)  # ignored labels are of the target
    columns = rows.tables.labels[0].columns
    for name in names:
        if columns[role_of(name)] in (columns.get(LABEL), columns.get(EVENT)):
            raise SettingsError(f"--covariate {name!r} is what is being predicted. Leave it out.")
    return [_read(rows, role_of(name)) for name in names]


def _read(rows: LabelRows, role: str) -> Covariate:
    cells, column = rows.cells(role, "value", number_key)[0], rows.column(role)
    numbers, names = parse_numbers(cells, column), class_names(cells.values())
    words = sorted({cells[slide] for slide, number in numbers.items() if np.isnan(number)})
    if not words:
        values = np.array([[numbers.get(slide, np.nan)] for slide in rows.ids])
        return Covariate(rows.heading(role), [], values)
    if len(names) > 10 and len(words) < len(names) / 5:
        raise TableError(
            f"In {column}, most values are numbers, but not {some(map(repr, words))}. "
            "Give those cells a number, or leave them empty."
        )
    if len(names) > MAX_CATEGORIES:
        raise TableError(
            f"In {column}, there are {len(names):,} different values ({some(names.values())}), "
            f"and the limit is {MAX_CATEGORIES}. Give --covariate numbers or categories."
        )
    values = np.full((len(rows.ids), len(names)), np.nan)
    for row, slide in zip(values, rows.ids, strict=True):
        if slide in cells:
            row[:] = [key == class_key(cells[slide]) for key in names]
    return Covariate(rows.heading(role), list(names.values()), values)
