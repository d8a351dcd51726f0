"""Keeps the lists and the label table of an unzipped pack true when its slides change."""

from collections.abc import Mapping

from featstore.store import Store
from featstore.store.creation import editing_header
from featstore.store.documents import checksum
from featstore.store.layout import LABELS
from featstore.tables.csv_files import csv_bytes, csv_rows


def relist(store: Store, ids: Mapping[str, str | None]) -> None:
    """Replace each old id by its new one, or drop it for `None`."""

    def mapped(slides: list[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, (ids.get(slide, slide) for slide in slides))))

    with editing_header(store) as change:
        if (pack := store.header.pack) is None:
            change()
            return
        if ids and LABELS in pack.files:
            before = store.read(LABELS)
            header, *rows = csv_rows(before.decode())
            kept = ([new, *cells] for old, *cells in rows if (new := ids.get(old, old)))
            after = csv_bytes([header, *kept])
            pack = pack.model_copy(update={"files": pack.files | {LABELS: checksum(after)}})
            change(pack=pack.model_copy(update={"replaced": {LABELS: checksum(before)}}))
            store.files.replace(LABELS, after)
        # The lists change last, since they tell the next run what a killed one had left to do.
        lists = {"slides": mapped(pack.slides), "outlined": mapped(pack.outlined)}
        change(pack=pack.model_copy(update={**lists, "replaced": {} if ids else pack.replaced}))
