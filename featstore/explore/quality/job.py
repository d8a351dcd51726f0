"""`qc`: the check of a store, as a page and a table."""

import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from featstore.errors import StoreError
from featstore.explore.listing import chosen_set
from featstore.explore.metadata import Metadata, TableOptions, read_metadata
from featstore.explore.quality import page, structure
from featstore.explore.quality.check import Check, check_store
from featstore.identity.groups import connected
from featstore.patient_ids import patient_key
from featstore.storage.outputs import Batch, check_file, check_folder, table_kind, text_kind
from featstore.store import StoreLike, open_store
from featstore.tables.csv_files import csv_bytes
from featstore.tables.label_tables import TableFiles

_COLUMNS = ("slide", "flags", "reasons", "patient", "site", "origin", "locations")
_FIGURES = ("mpp", "isolation", "stain_density", "sharpness", "inked_share")
_OUTPUTS = {
    "index.html": text_kind("a cohort check", '<meta name="generator" content="featstore qc">'),
    "qc.csv": table_kind("a cohort check's table", "slide", "flags", "reasons", "isolation"),
}


@dataclass(frozen=True)
class QcResult:
    """`flags` has every slide, with the reason for each of its flags.

    `site_effects` says how well the features predict the `site` and the `origin`, where known.
    `unmeasured` are the checks that could not be made on all slides, with the reasons.
    """

    page: Path
    table: Path
    feature_set: str
    flags: dict[str, dict[str, str]]
    site_effects: dict[str, structure.SiteEffect]
    unmeasured: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "page": str(self.page),
            "table": str(self.table),
            "set": self.feature_set,
            "slides": len(self.flags),
            "flagged": {slide: found for slide, found in self.flags.items() if found},
            "site_effects": {name: asdict(effect) for name, effect in self.site_effects.items()},
            "unmeasured": self.unmeasured,
        }


def qc(
    store: StoreLike,
    out: str | os.PathLike[str],
    *,
    labels: TableFiles | None = None,
    target: str | None = None,
    slide_table: TableFiles | None = None,
    sheet: str | None = None,
    slide_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    feature_set: str | float | None = None,
    patch: page.PatchReader | None = None,
    log: Callable[[str], None] = lambda message: None,
) -> QcResult:
    """Check a cohort, and write `index.html` and `qc.csv`. No training or slide file is needed.

    Parameters
    ----------
    store, out
        The store, and the folder to write to.
    labels, slide_table, sheet, slide_column, patient_column
        Tables and their columns, as in `train`.
    target
        The column to colour the map by. By default the first six that have 2 to 12 values.
    site_column
        By default one named site, centre, center, hospital or institution. Without any, TCGA
        barcodes and origins give the sites.
    feature_set
        By default `10x`, or else the store's last set.
    patch
        Gives the example patches, such as `featstore.pixels.originals.Originals(folder).patch`.
        Without it they are cut from the thumbnails.
    log
        Is told of the progress.
    """
    opened, folder = open_store(store), Path(out).expanduser()
    name = chosen_set(opened, feature_set)
    check_folder(folder, "--out")
    for file, kind in _OUTPUTS.items():
        check_file(folder / file, "--out", kind)
    columns = slide_column, patient_column, site_column
    metadata = read_metadata(opened, TableOptions(labels, target, slide_table, sheet, *columns))
    log(f"Reading the {name} features of {opened.name}")
    check = check_store(opened, name)
    if not check.flags:
        raise StoreError(f"{opened.name} has no slides. Run `featstore extract`.")
    effects, unmeasured = _site_effects(check, metadata), list(page.unmeasured(check))
    text = page.render(opened, name, check, metadata, effects, unmeasured, patch)
    batch = Batch(folder)
    with batch.open():
        batch.write("index.html", text.encode(errors="backslashreplace"))
        batch.write("qc.csv", csv_bytes([(*_COLUMNS, *_FIGURES), *_rows(check, metadata, name)]))
    return QcResult(
        folder / "index.html", folder / "qc.csv", name, check.flags, effects, unmeasured
    )


def _site_effects(check: Check, metadata: Metadata) -> dict[str, structure.SiteEffect]:
    ids = [profile.slide.id for profile in check.profiles]
    copy_of = {slide: group[0] for group in check.copies for slide in group}
    patients = {slide: [patient_key(patient)] for slide, patient in metadata.patients.items()}
    people = connected([[("slide", copy_of.get(s, s)), *patients.get(s, ())] for s in ids])
    groups = dict(zip(ids, people, strict=True))
    ways = page.groupings(metadata)
    found = {way: structure.site_effect(check.profiles, own, groups) for way, own in ways.items()}
    return {way: effect for way, effect in found.items() if effect}


def _rows(check: Check, metadata: Metadata, name: str) -> Iterator[list[object]]:
    profiles = {profile.slide.id: profile for profile in check.profiles}
    for slide, flags in check.flags.items():
        row: list[object] = [slide, " ".join(flags), " ".join(flags.values())]
        row += [own.get(slide) for own in (metadata.patients, metadata.sites, metadata.origins)]
        if (profile := profiles.get(slide)) is None:
            yield row + [None] * (1 + len(_FIGURES))
            continue
        sharpness = None if profile.sharpness is None else np.median(profile.sharpness)
        figures = profile.slide.mpp.mean(), check.isolation.get(slide), profile.stain
        rounded = (
            None if value is None or np.isnan(value) else round(float(value), 4)
            for value in (*figures, sharpness, profile.ink)
        )
        yield [*row, len(profile.slide.on_grid_of(name)), *rounded]
