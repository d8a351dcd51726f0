"""`export`: one feature set of a store in the files that another tool reads."""

import io
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featstore.errors import DamagedStoreError, FeatstoreError, SettingsError
from featstore.exchange.export_formats import EXPORTED, FORMATS, Tiles, file_stem
from featstore.exchange.selection import PathLike, choose_slides
from featstore.storage.outputs import Batch, check_folder
from featstore.store import Store, StoredSlide, StoreLike, open_store
from featstore.store.compatibility import choose_sets
from featstore.store.documents import digest
from featstore.store.regions import TISSUE, resolve_region, rows_in_region
from featstore.store.set_names import prefix_of
from featstore.text import Names

_SQUARE_TOLERANCE = 0.01  # scanners' µm/px along x and y differ by less than this


@dataclass
class Exported:
    """`left_out` and `failed` map slide ids to reasons, and `renamed` to their files' names."""

    folder: Path
    exported: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)


def export(
    store: StoreLike,
    out: PathLike,
    *,
    format: str,
    scale: str | float | None = None,
    feature_set: str | None = None,
    slides: Names | PathLike | None = None,
    region: str = TISSUE,
    overwrite: bool = False,
) -> Exported:
    """Write one feature set as another tool's files, one or two per slide.

    The files appear together at the end, and the same call resumes an export that was killed.

    Parameters
    ----------
    store
        A folder, a zip, an s3:// URL or an open store.
    out
        The folder for the files.
    format
        `clam`, `trident`, `stamp` or `anndata`.
    scale, feature_set
        A magnification, or a set's name. By default the finest scale.
    slides
        Only these: a list of ids, text with commas, or a table with a slide column.
    region
        The rows: an outlined class, `any` or `tissue`.
    overwrite
        Replace files that exist.
    """
    opened, out = open_store(store), Path(out).expanduser()
    if format not in FORMATS:
        raise SettingsError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    name = _choose_set(opened, feature_set, scale)
    space, layout = opened.space.sets[name], FORMATS[format]
    result, chosen, lacking = Exported(out), [], []
    for record in (
        opened.records(result.failed) if slides is None else choose_slides(opened, slides)
    ):
        try:
            if name in record.arrays:
                chosen.append(opened[record.id].on_grid_of(name))
            elif record.rows:
                result.left_out[record.id] = f"no {name} features"
                lacking.append(opened[record.id])
        except DamagedStoreError as error:
            result.failed[record.id] = str(error)
    region = resolve_region(chosen, region)
    for slide in chosen:
        if format != "anndata" and (format != "clam" or slide.has_positions):
            slide.require_positions(f"--format {format}", patch_size=True)
    if layout.needs_square_pixels:
        _require_square_pixels(chosen, format)
    paths = {slide.id: layout.paths(file_stem(slide.id), slide, space) for slide in chosen}
    stale = [p for slide in lacking for p in layout.paths(file_stem(slide.id), slide, space)]
    asked = [format, space.model_dump(mode="json"), region, overwrite]
    batch = Batch(out, digest([asked, [_contents(slide, region) for slide in chosen]]))
    _check_paths(out, [out / p for own in (*paths.values(), stale) for p in own], overwrite, batch)

    with batch.open():
        batch.remove(stale, EXPORTED)  # or another set's files would pass for this one's
        for slide in chosen:
            own = paths[slide.id]
            try:
                rows = slice(None) if region == TISSUE else rows_in_region(slide, region)
                if rows is None or not len(centers := slide.centers[rows]):
                    result.left_out[slide.id] = f"no location in the region {region!r}"
                    batch.remove(own, EXPORTED)
                    continue
                if not batch.reuse(own):
                    tiles = Tiles(slide, space, slide.features(name, np.float16)[rows], centers)
                    streams = {path: io.BytesIO() for path in own}
                    layout.write(tiles, *streams.values())
                    for path, stream in streams.items():
                        batch.write(path, stream.getbuffer())
            except DamagedStoreError as error:
                result.failed[slide.id] = str(error)
                continue
            result.exported.append(slide.id)
    result.renamed = {
        slide: stem for slide in result.exported if (stem := file_stem(slide)) != slide
    }
    return result


def _choose_set(store: Store, feature_set: str | None, scale: str | float | None) -> str:
    """By default the finest of the sets without a prefix, or of the only prefix."""
    found = choose_sets(store, feature_set, None if scale is None else [scale])
    if not prefix_of(found[0]):
        found = [name for name in found if not prefix_of(name)]
    if len(set(map(prefix_of, found))) > 1:
        raise SettingsError(f"{store.name} has {', '.join(found)}. Choose one with --set.")
    return found[-1]


def _require_square_pixels(slides: list[StoredSlide], format: str) -> None:
    for slide in slides:
        x, y = slide.mpp
        if slide.has_positions and not math.isclose(x, y, rel_tol=_SQUARE_TOLERANCE):
            raise FeatstoreError(
                f"Slide {slide.id} has pixels of {x:g} × {y:g} µm, and {format.upper()} would cut "
                "its patches as if they were square. Give --format stamp or anndata, or leave the "
                "slide out with --slides."
            )


def _contents(slide: StoredSlide, region: str) -> str:
    """A digest of all that a slide's files are made from."""
    try:
        outlines = [] if region == TISSUE else slide.outlines
    except DamagedStoreError:
        outlines = []  # reported when the slide's turn comes
    return digest([part.model_dump(mode="json") for part in (slide.record, *outlines)])


def _check_paths(out: Path, paths: list[Path], overwrite: bool, batch: Batch) -> None:
    for folder in {out, *(path.parent for path in paths)}:
        check_folder(folder, "--out")
    for path in filter(os.path.lexists, paths):
        if path.is_dir():
            raise FeatstoreError(f"{path} is a folder. Move it, or give --out a new folder.")
        # A run that was killed while it moved its files into place has left some of them.
        if not overwrite and not (batch.unfinished and EXPORTED.recognises(path)):
            raise FeatstoreError(f"{path} exists. Give --out a new folder, or give --overwrite.")
