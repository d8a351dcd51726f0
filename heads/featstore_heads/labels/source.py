"""Where the labels come from, and the columns that hold them."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from featstore.tables.label_tables import Tables, read_label_tables, table_paths
from featstore.validated import Frozen

_Files = Annotated[tuple[Path, ...], BeforeValidator(table_paths)]


class LabelSource(Frozen):
    """Label tables, and slide tables that give each slide's patient if those do not.

    `table` and `slide_table` each take one file or several. The rest are the options of `train`.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    table: _Files = Field(min_length=1)
    target: str | None = None
    sheet: str | None = None
    slide_table: _Files = ()
    slide_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    positive: str | None = None
    ignore_labels: tuple[str, ...] = ()


def read_tables(source: LabelSource) -> Tables:
    chosen = {
        "slide": source.slide_column,
        "patient": source.patient_column,
        "site": source.site_column,
    }
    wanted = {"label": source.target} if source.target else {}
    advice = "Give --target the column that holds the labels."
    return read_label_tables(source.table, source.slide_table, wanted, advice, chosen, source.sheet)
