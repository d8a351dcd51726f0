"""What the store and any label tables say of each slide: its patient, site, origin and labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from featstore.errors import SettingsError
from featstore.identity.origins import slide_origins
from featstore.patient_ids import tcga_barcode, told_apart
from featstore.store import Store
from featstore.store.layout import LABELS
from featstore.tables.columns import TableError, heading_key
from featstore.tables.joining import Joined, agreed, join, known_patients, one_spelling
from featstore.tables.label_tables import TableFiles, Tables, read_label_tables, table_paths
from featstore.tables.missing import is_missing
from featstore.text import normalise, some

SITE_COLUMNS = ("site", "centre", "center", "hospital", "institution")
_MOST_VALUES, _MOST_LABELS, _MOST_COLUMNS = 12, 6, 200


@dataclass(frozen=True)
class TableOptions:
    """The options of `train` that say where labels are. Here none of them is needed."""

    labels: TableFiles | None = None
    target: str | None = None
    slide_table: TableFiles | None = None
    sheet: str | None = None
    slide_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None


@dataclass(frozen=True)
class Metadata:
    """Each by slide id, where it is known. `labels` has such a mapping for each column."""

    patients: dict[str, str]
    sites: dict[str, str]
    origins: dict[str, str]
    labels: dict[str, dict[str, str]]


def read_metadata(store: Store, options: TableOptions, others: Iterable[str] = ()) -> Metadata:
    """Without a `target`, the labels are the first six columns that have 2 to 12 values.

    Without tables, those of a pack are read. `others` are slides that may lie elsewhere,
    whose patients are wanted too.
    """
    has_table = LABELS in store.attachments and Path(store.location).exists()
    if has_table and not table_paths(options.labels):
        options = replace(options, labels=store.location)  # a pack stands for its table
    records = store.records(damage={})
    ids, (origins, labs) = [record.id for record in records], slide_origins([store])
    recorded = {record.id: record.patient for record in records if record.patient}
    patients, sites, labels = told_apart(known_patients(ids, recorded), origins), {}, {}
    if table_paths(options.labels):
        tables, headings = _read(options)
        joined = join(ids, tables, recorded, origins)
        if not joined.label_rows:
            raise TableError(
                f"No row of {some(table.path for table in tables.labels)} matches a slide. The "
                f"slides are {some(ids, 3)}. Name the column of ids with --slide-column, or link "
                "slides to patients with --slide-table."
            )
        patients, sites = joined.patients, _values(joined.all_rows, "site")
        patients = join(sorted({*others} - {*ids}), tables, {}, {}).patients | patients
        labels = _labels(joined, headings, chosen=bool(options.target))
    elif options.target or options.site_column or table_paths(options.slide_table):
        raise SettingsError("--target, --site-column and --slide-table need --labels.")
    barcodes = {s: tcga_barcode(s) or tcga_barcode(patients.get(s, "")) for s in ids}
    sites = sites or labs | {slide: code.site for slide, code in barcodes.items() if code}
    return Metadata(patients, sites, labs, labels)


def _read(options: TableOptions) -> tuple[Tables, dict[str, str]]:
    """The tables, and the heading of each role that may be a label."""
    chosen = {"slide": options.slide_column, "patient": options.patient_column}

    def read(headings: Mapping[str, str], site: str | None) -> Tables:
        files = table_paths(options.labels), table_paths(options.slide_table)
        advice = "Give --target the column that holds the labels."
        return read_label_tables(*files, headings, advice, chosen | {"site": site}, options.sheet)

    headings = {"label": options.target} if options.target else {}
    tables = read(headings, options.site_column)
    usual = (name for name in SITE_COLUMNS if any(table.has(name) for table in tables.all))
    site = options.site_column or next(usual, None)
    if not headings:
        first = tables.labels[0]
        taken = set(map(heading_key, ["", site or "", *first.columns.values()]))
        times = Counter(map(heading_key, first.header))
        free = (
            h for h in first.header if heading_key(h) not in taken and times[heading_key(h)] == 1
        )
        shared = [name for name in free if all(table.has(name) for table in tables.labels)]
        headings = {f"label {n}": name for n, name in enumerate(shared[:_MOST_COLUMNS])}
    return read(headings, site), headings


def _labels(
    joined: Joined, headings: Mapping[str, str], *, chosen: bool
) -> dict[str, dict[str, str]]:
    if chosen:
        return {heading: _values(joined.label_rows, role) for role, heading in headings.items()}
    labels = {}
    for role, heading in headings.items():
        with suppress(TableError):  # a column in which a slide has several values is no label
            values = _values(joined.label_rows, role)
            if 2 <= len(set(values.values())) <= min(_MOST_VALUES, len(values) - 1):
                labels[heading] = values
    return dict(list(labels.items())[:_MOST_LABELS])


def _values(rows: Mapping[str, Sequence], role: str) -> dict[str, str]:
    found = {slide: agreed(slide, own, role, _key) for slide, own in rows.items()}
    return one_spelling({slide: value for slide, value in found.items() if value}, _key)


def _key(cell: str) -> str:
    return "" if is_missing(cell) else normalise(cell)
