"""A table that lists the slides to extract. docs/tables.md describes its columns."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from featstore.tables.columns import PATIENT_COLUMNS, Row, TableError, read_table
from featstore.text import normalise

_PATH_COLUMNS = ("path", "slide_path", "file_path", "file", "filename", "wsi")
_ID_COLUMNS = ("slide_id",)
_ROLES = {
    "path": _PATH_COLUMNS,
    "slide": ("slide",),  # the file where no other column has it, and otherwise the id
    "id": _ID_COLUMNS,
    "number": ("id",),  # often a running number, so it comes last
    "mpp": ("mpp", "µm/px", "um/px", "microns_per_pixel"),
    "annotation": ("annotation", "annotations", "annotation_file", "annotation_path"),
    "patient": PATIENT_COLUMNS,
}
_NOT_GIVEN = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "--"}
_FOOTERS = {"total", "totals", "grand total", "sum", "```"}


@dataclass(frozen=True)
class ManifestRow:
    """One slide file, and what the manifest says of it. `mpp` is level 0's µm/px."""

    path: Path
    slide_id: str | None = None
    mpp: float | None = None
    annotation: Path | None = None
    patient: str | None = None


def read_manifest(path: str | os.PathLike[str]) -> list[ManifestRow]:
    """The slides in a CSV, TSV or XLSX file. Relative paths start at the table's folder."""
    table = read_table(path, _ROLES)
    file_role = "path" if "path" in table.columns else "slide"
    if file_role not in table.columns:
        raise table.no_column(["path", "slide"], "Give that name to the column of slide files.")
    slides: dict[tuple[Path, str | None], tuple[Row, ManifestRow]] = {}
    for row in table.rows:
        if normalise(row.cells[file_role]) in _FOOTERS and not _file(row, file_role).is_file():
            continue
        slide = _slide(row, file_role)
        first, listed = slides.setdefault((slide.path, slide.slide_id), (row, slide))
        if listed != slide:
            raise TableError(
                f"{table.path} lists {slide.path.name} in rows {first.number} and {row.number} "
                "with different values. Delete the wrong row."
            )
    if not slides:
        raise TableError(f"{table.path} lists no slides. Add one row per slide below the header.")
    return [slide for _, slide in slides.values()]


def _slide(row: Row, file_role: str) -> ManifestRow:
    cells = row.cells
    if not cells[file_role]:
        raise TableError(f"{row} names no slide file. Fill in its path, or delete the row.")
    annotated = normalise(cells["annotation"]) not in _NOT_GIVEN
    return ManifestRow(
        path=_file(row, file_role),
        slide_id=cells["id"]
        or (cells["slide"] if file_role == "path" else "")
        or cells["number"]
        or None,
        mpp=_mpp(row),
        annotation=_file(row, "annotation") if annotated else None,
        patient=None if normalise(cells["patient"]) in _NOT_GIVEN - {"na"} else cells["patient"],
    )


def _file(row: Row, role: str) -> Path:
    # Windows takes forward slashes too, so a table typed there works everywhere.
    return row.path.parent / os.path.expanduser(row.cells[role].replace("\\", "/"))  # noqa: PTH111


def _mpp(row: Row) -> float | None:
    text = row.cells["mpp"]
    if normalise(text) in _NOT_GIVEN:
        return None
    try:
        mpp = float(normalise(text).replace(",", "."))  # no slide has thousands of µm/px
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise TableError(
            f"{row}: {text!r} is not a resolution in µm/px. Give a number such as 0.25, "
            "or leave the cell empty to use the slide's own value."
        )
    return mpp
