"""Each slide's rows in the label tables, whatever the target."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from featstore.patient_ids import patient_key, tcga_barcode
from featstore.tables.columns import Table, TableError
from featstore.tables.joining import Joined, agreed, join, one_spelling
from featstore.tables.label_tables import Tables
from featstore.text import normalise, some
from featstore_heads.labels.classes import class_key
from featstore_heads.labels.cohort import Cohort, LabelledSlide
from featstore_heads.labels.source import LabelSource, read_tables


@dataclass(frozen=True)
class LabelRows:
    """The tables, read once and joined to the slides. Columns are asked for by their role."""

    ids: list[str]
    source: LabelSource
    tables: Tables
    joined: Joined

    def heading(self, role: str) -> str:
        return self.tables.labels[0].columns[role]

    @property
    def header(self) -> list[str]:
        return [name for table in self.tables.all for name in table.header]

    def column(self, role: str) -> str:
        """For messages."""
        return f"column {self.heading(role)!r} of {some(self.source.table)}"

    def ignoring(self, labels: Iterable[str]) -> "LabelRows":
        """With these in place of the source's ignored labels."""
        return replace(self, source=self.source.model_copy(update={"ignore_labels": (*labels,)}))

    def cells(
        self, role: str, noun: str = "label", key: Callable[[str], str] = class_key
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The cell of each slide that has a usable one, and the reason for each of the others."""
        ignored = {class_key(label): label for label in self.source.ignore_labels}
        cells, left_out = {}, {}
        for slide in self.ids:
            if not (rows := self.joined.label_rows.get(slide)):
                left_out[slide] = _why_unmatched(slide, self.joined, self.source)
            elif (cell := agreed(slide, rows, role, key)) is None:
                written = max(row.cells[role] for row in rows)
                left_out[slide] = f"{noun} is missing" + (f" ({written})" if written else "")
            elif class_key(cell) in ignored:
                left_out[slide] = f"{noun} {ignored[class_key(cell)]!r} is ignored"
            else:
                cells[slide] = cell
        if not cells:
            raise TableError(
                f"In {self.column(role)}, every matched slide's {noun} is missing or ignored. "
                "Check the column's name and --ignore-label."
            )
        return cells, left_out

    def cohort(
        self,
        classes: Iterable[str],
        labels: Mapping[str, int],
        left_out: dict[str, str],
        values: Mapping[str, tuple[float, ...]] | None = None,
        members: Mapping[str, int] | None = None,
    ) -> Cohort:
        sites = _sites(labels, self.joined, from_column=bool(self.source.site_column))
        slides = {
            slide: LabelledSlide(
                label, self.patients.get(slide), sites.get(slide), values[slide] if values else ()
            )
            for slide, label in labels.items()
        }
        return Cohort(tuple(classes), slides, left_out, self._unused, dict(members or {}))

    @cached_property
    def patients(self) -> dict[str, str]:
        """The patient of each slide for which one is known, with or without a label."""
        return one_spelling(self.joined.patients, patient_key)

    @cached_property
    def _unused(self) -> tuple[str, ...]:
        return _unused_rows(self.tables.labels, self.joined)


def label_rows(
    slide_ids: Iterable[str],
    source: LabelSource,
    patients: Mapping[str, str] | None = None,
    origins: Mapping[str, str] | None = None,
) -> LabelRows:
    """`patients` stands in where the tables give none, as with those that a store has recorded.

    One id under several `origins` is several patients.
    """
    ids, tables = sorted(set(slide_ids)), read_tables(source)
    joined = join(ids, tables, patients or {}, origins or {})
    if not joined.label_rows:
        raise _nothing_matched(ids, tables, joined)
    return LabelRows(ids, source, tables, joined)


def _why_unmatched(slide: str, joined: Joined, source: LabelSource) -> str:
    if not joined.by_patient:
        return "not in the label table"
    if slide in joined.patients:
        return "patient is not in the label table"
    if source.slide_table and not joined.all_rows[slide]:
        return "not in the slide table"
    return "patient is not known"


def _sites(slides: Iterable[str], joined: Joined, *, from_column: bool) -> dict[str, str]:
    sites = {}
    for slide in slides:
        if from_column:
            site = agreed(slide, joined.all_rows[slide], "site", _site_key)
        else:
            barcode = tcga_barcode(slide) or tcga_barcode(joined.patients.get(slide, ""))
            site = barcode.site if barcode else None
        if site:
            sites[slide] = site
    return one_spelling(sites, _site_key)


def _site_key(site: str) -> str:
    return normalise(site).removesuffix(".")


def _unused_rows(tables: list[Table], joined: Joined) -> tuple[str, ...]:
    used = {(row.path, row.number) for rows in joined.label_rows.values() for row in rows}
    unused = []
    for table in tables:
        role = "patient" if table in joined.by_patient else "slide"
        rows = (row for row in table.rows if (row.path, row.number) not in used)
        unused += [row.cells[role] or f"row {row.number}" for row in rows]
    return tuple(sorted(unused))


def _nothing_matched(ids: list[str], tables: Tables, joined: Joined) -> TableError:
    """Shows both sides of the join that failed."""
    table, role, ours = tables.labels[0], "slide", f"The slides are {some(ids, 3) or 'none'}"
    advice = "Name the column of slide ids with --slide-column."
    if table in joined.by_patient and tables.slides and not any(joined.all_rows.values()):
        table = tables.slides[0]
    elif table in joined.by_patient:
        role, advice = "patient", "Link slides to patients with --slide-table or --slide-column."
        if joined.patients:
            ours = f"The slides' patients are {some(sorted(set(joined.patients.values())), 3)}"
            advice = "Name the column of these ids with --patient-column."
    theirs = some((row.cells[role] for row in table.rows if row.cells[role]), 3)
    return TableError(
        f"No row of {table.path} matches a slide. {ours}, and column {table.columns[role]!r} has "
        f"{theirs or 'no values'}. {advice}"
    )
