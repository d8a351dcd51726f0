"""The files of a comparison."""

from pathlib import Path

from featstore.storage.outputs import Batch, check_folder, table_kind, text_kind
from featstore_heads.comparison.pages import figure_rows, html, markdown
from featstore_heads.comparison.table import Comparison
from featstore_heads.tables import table_bytes

_COLUMNS = ("cohort", "method", "scale", "level", "low", "high")
_KINDS = {
    "comparison.csv": table_kind("a comparison", *_COLUMNS),
    "differences.csv": table_kind("a comparison", *_COLUMNS, "versus"),
    "comparison.md": text_kind("a comparison", r"\A# Comparison of methods\n.*\n\| Method \|"),
    "comparison.html": text_kind("a comparison", "default-src 'none'.*<title>Comparison of"),
}


def check_comparison_folder(out: Path) -> None:
    check_folder(out, "--out")
    for name, kind in _KINDS.items():
        kind.check(out / name, "--out")


def write_comparison(comparison: Comparison) -> Comparison:
    check_comparison_folder(comparison.out)
    written = {
        "comparison.csv": table_bytes(figure_rows(comparison, differences=False)),
        "differences.csv": table_bytes(figure_rows(comparison, differences=True)),
        "comparison.md": markdown(comparison).encode(),
        comparison.page.name: html(comparison).encode(),
    }
    batch = Batch(comparison.out)
    with batch.open():
        for name, data in written.items():
            batch.write(name, data)
    return comparison
