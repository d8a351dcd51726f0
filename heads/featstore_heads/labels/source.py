"""Where the labels come from, and the columns that hold them."""

from pathlib import Path

from pydantic import ConfigDict

from featstore.tables.columns import PATIENT_COLUMNS, SLIDE_COLUMNS, Table, read_table
from featstore.validated import Frozen


class LabelSource(Frozen):
    """A label table, and a slide table that gives each slide's patient if the first does not."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    table: Path
    target: str | None = None
    slide_table: Path | None = None
    slide_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    positive: str | None = None
    ignore_labels: tuple[str, ...] = ()


def read_tables(source: LabelSource) -> list[Table]:
    """The label table, then the slide table if there is one, with the columns that they need."""
    chosen = {
        "slide": source.slide_column,
        "patient": source.patient_column,
        "site": source.site_column,
    }
    usual = {"slide": SLIDE_COLUMNS, "patient": PATIENT_COLUMNS, "site": ()}
    # A chosen name may be in only one of two tables; the other then has a usual one.
    roles = {role: (name, *usual[role]) if name else usual[role] for role, name in chosen.items()}
    target = (source.target,) if source.target else ()
    labels = read_table(source.table, {"label": target, **roles})
    if target and "label" not in labels.columns:
        raise labels.no_column(target, "Give --target the column that holds the labels.")
    tables = [labels, read_table(source.slide_table, roles)] if source.slide_table else [labels]

    for role, name in chosen.items():
        if name and not any(table.has(name) for table in tables):
            table = tables[-1] if role == "slide" else labels
            raise table.no_column([name], f"Check --{role}-column.")
    if source.slide_table:
        for role in ("slide", "patient"):
            if role not in tables[-1].columns:
                raise tables[-1].no_column(roles[role], f"Name its column with --{role}-column.")
    if not labels.columns.keys() & {"slide", "patient"}:
        raise labels.no_column(
            [*SLIDE_COLUMNS, *PATIENT_COLUMNS],
            "Name the column of ids with --slide-column or --patient-column.",
        )
    return tables
