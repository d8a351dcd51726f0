"""Where the labels come from, and the columns that hold them."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from featstore.tables.label_tables import Tables, read_label_tables, table_paths
from featstore.validated import Frozen
from featstore_heads.settings import as_texts

_Files = Annotated[tuple[Path, ...], BeforeValidator(table_paths)]
_Values = Annotated[tuple[str, ...], BeforeValidator(as_texts)]

LABEL, EVENT = "label", "event"
"""The roles of the `target` column, which for survival has the times, and of the `event` column."""


def role_of(heading: str) -> str:
    """Of a covariate, or one of several targets. It reads well after "more than one"."""
    return f"value of {heading}"


class LabelSource(Frozen):
    """Label tables, and slide tables that give each slide's patient if those do not.

    `table` and `slide_table` each take one file or several. The rest are the options of `train`.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    table: _Files = Field(min_length=1)
    target: str | None = None
    event: str | None = None
    others: _Values = ()
    """More columns to read: covariates, or the targets of a screen."""
    sheet: str | None = None
    slide_table: _Files = ()
    slide_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    positive: _Values = ()
    ignore_labels: _Values = ()


def read_tables(source: LabelSource) -> Tables:
    chosen = {
        "slide": source.slide_column,
        "patient": source.patient_column,
        "site": source.site_column,
    }
    wanted = {role: name for role, name in ((LABEL, source.target), (EVENT, source.event)) if name}
    wanted |= {role_of(name): name for name in source.others}
    options = "--time and --event" if source.event else "--target"
    options += " or --covariate" if source.target and source.others else ""
    advice = (
        f"Check {options}."
        if len(wanted) > 1
        else "Give --target the column that holds the labels."
    )
    return read_label_tables(source.table, source.slide_table, wanted, advice, chosen, source.sheet)
