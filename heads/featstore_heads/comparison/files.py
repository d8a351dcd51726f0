"""The files of a comparison."""

from featstore.storage.folder import Folder
from featstore_heads.comparison.pages import csv_rows, html, markdown
from featstore_heads.comparison.table import Comparison
from featstore_heads.tables import table_bytes


def write_comparison(comparison: Comparison) -> Comparison:
    written = {
        "comparison.csv": table_bytes(csv_rows(comparison, differences=False)),
        "differences.csv": table_bytes(csv_rows(comparison, differences=True)),
        "comparison.md": markdown(comparison).encode(),
        comparison.page.name: html(comparison).encode(),
    }
    for name, data in written.items():
        Folder(comparison.out).replace(name, data)
    return comparison
