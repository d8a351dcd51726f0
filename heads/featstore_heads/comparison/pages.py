"""A comparison as HTML, Markdown and CSV."""

import re
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import jinja2

from featstore.store.set_names import set_title
from featstore.text import capitalised
from featstore_heads.comparison.table import Cell, CohortTable, Comparison
from featstore_heads.settings import ENSEMBLE
from featstore_heads.tables import Row

_READING = (
    "Each figure is the mean over the test folds, except a pooled AUC, which ranks all folds' "
    "slides together. Brackets give 95% intervals from resampling the "
    "patients, or the slides where no patient is known. All methods get the same resamples, so "
    "the differences are paired. Bold marks the highest in a column, and a difference whose "
    "interval leaves out zero. The intervals do not cover the luck of a training seed, and are not "
    "corrected for the number of comparisons."
)


class Figure(NamedTuple):
    value: str
    interval: str
    bold: bool


class PrintedTable(NamedTuple):
    """One printed table. A cell is `None` where a method lacks that scale."""

    caption: str
    header: list[str]
    rows: list[tuple[str, list[Figure | None]]]


def grids(table: CohortTable, *, differences: bool) -> Iterator[PrintedTable]:
    """By slide, and then by patient or patch if that is known."""
    names = ["Ensemble" if s == ENSEMBLE else set_title(s) for s in table.scales]
    measure = table.task.measure.title
    kind = f"Difference in {measure}" if differences else capitalised(measure)
    shown = [cell for cell in table.cells if bool(cell.versus) == differences]
    groups = {
        f"{kind} by slide": [cell for cell in shown if cell.level == "slide"],
        "Pooled AUC by slide": [] if differences else table.pooled,
        f"{kind} by patient": [cell for cell in shown if cell.level == "patient"],
        f"{kind} by patch": [cell for cell in shown if cell.level == "patch"],
    }
    for caption, cells in groups.items():
        rows: dict[str, dict[str, Figure]] = {}
        for cell in cells:
            title = " − ".join(table.titles[name] for name in (cell.method, cell.versus) if name)
            best = max(other.value for other in cells if other.scale == cell.scale)
            rows.setdefault(title, {})[cell.scale] = _figure(cell, best)
        if rows:
            yield PrintedTable(
                caption,
                ["Methods" if differences else "Method", *names],
                [(title, [own.get(s) for s in table.scales]) for title, own in rows.items()],
            )


def _figure(cell: Cell, best: float) -> Figure:
    form = "+.3f" if cell.versus else ".3f"
    value, low, high = (
        format(round(n, 3) + 0.0, form).replace("-", "−") for n in (cell.value, cell.low, cell.high)
    )
    if cell.versus:
        return Figure(value, f"({low} to {high})", round(cell.low, 3) * round(cell.high, 3) > 0)
    return Figure(value, f"({low} to {high})", round(cell.value, 3) == round(best, 3))


def _cohort_line(table: CohortTable) -> str:
    classes = ", ".join(f"{count:,} {name}" for name, count in table.slides.items())
    classes = f" ({classes})" if len(table.slides) > 1 else ""
    return f"{sum(table.slides.values()):,} slides{classes}, in {table.folds} test folds."


def _all_grids(table: CohortTable) -> list[PrintedTable]:
    return [*grids(table, differences=False), *grids(table, differences=True)]


def figure_rows(comparison: Comparison, *, differences: bool) -> list[Row]:
    """Each measure has its own column, which is empty for cohorts of another task."""
    rows, blank = [], dict.fromkeys(t.task.measure.name for t in comparison.tables.values())
    for table in comparison.tables.values():
        for cell in (cell for cell in table.cells if bool(cell.versus) == differences):
            row: Row = {"cohort": table.cohort, "method": cell.method}
            row |= {"versus": cell.versus} if differences else {}
            row |= {"scale": cell.scale, "level": cell.level}
            row |= (
                {"difference": cell.value}
                if differences
                else blank | {table.task.measure.name: cell.value}
            )
            rows.append(row | {"low": cell.low, "high": cell.high})
            rows[-1] |= {"p": cell.p} if differences else {}
    return rows


def _plain(text: str) -> str:
    """Text in which Markdown finds no markup."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))


def markdown(comparison: Comparison) -> str:
    def shown(figure: Figure | None) -> str:
        if figure is None:
            return "–"
        return f"{f'**{figure.value}**' if figure.bold else figure.value} {figure.interval}"

    lines = ["# Comparison of methods", "", _READING, ""]
    for table in comparison.tables.values():
        lines += [f"## {_plain(table.cohort)}", "", _plain(_cohort_line(table)), ""]
        for caution in table.cautions:
            lines += [f"> {_plain(caution)}", ""]
        for grid in _all_grids(table):
            rows = [[_plain(title), *map(shown, figures)] for title, figures in grid.rows]
            rule = ["---"] * len(grid.header)
            lines += [f"### {grid.caption}", ""]
            lines += [*(f"| {' | '.join(row)} |" for row in (grid.header, rule, *rows)), ""]
    lines += ["## Training", "", *(f"- {_plain(line)}" for line in comparison.budget), ""]
    return "\n".join(lines)


def html(comparison: Comparison) -> str:
    source = files(__package__).joinpath("comparison.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        comparison=comparison, reading=_READING, grids=_all_grids, cohort_line=_cohort_line
    )
