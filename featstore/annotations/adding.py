"""Adds outlines to a store that exists, without its slides and without encoding."""

import os
from pathlib import Path

from featstore.annotations.finding import EXTENSIONS, find_annotations
from featstore.annotations.origin import Tissue, check_origin
from featstore.annotations.reading import read_outlines
from featstore.annotations.shapes import AnnotationError, repair_notes
from featstore.errors import DamagedStoreError, FeatstoreError
from featstore.store import Outline, Store, StoredSlide, StoreLike, open_store
from featstore.store.regions import inside
from featstore.text import some
from featstore.validated import Frozen


class AnnotateResult(Frozen):
    """What `annotate` did.

    `annotated` gives, per slide, the number of rows inside each class. `empty` lists the slides
    whose file has no area, `failed` maps slides to reasons, `without_file` lists the slides that
    no file names, and `unmatched` the files that name no slide. `notes` tells of repaired shapes.
    """

    annotated: dict[str, dict[str, int]]
    empty: list[str]
    failed: dict[str, str]
    without_file: list[str]
    unmatched: list[Path]
    notes: dict[str, list[str]]


def annotate(
    store: StoreLike, folder: str | os.PathLike[str], *, annotation_origin: str | None = None
) -> AnnotateResult:
    """Replace the outlines of each slide that has a file in `folder`, and leave the others be.

    A slide whose file cannot be used keeps its outlines, and is listed as failed.

    Parameters
    ----------
    store
        A folder, an s3:// URL or an open store.
    folder
        Holds the annotation files, each named after its slide.
    annotation_origin
        Where GeoJSON measures from: `bounds`, the scanned area's corner, or `image`.
    """
    check_origin(annotation_origin)
    store = open_store(store)
    failed: dict[str, str] = {}
    slides = [record.id for record in store.records(failed)]
    matches = find_annotations(folder, [*slides, *failed])
    if not matches.files:
        found = some(path.name for path in matches.unmatched)
        raise AnnotationError(
            f"No annotation file in {folder} is named after a slide of {store.name}. The slides "
            f"are {some(slides) or 'none'}, and the files are {found or 'none'}. "
            f"Name each file with its slide's id and one of {', '.join(EXTENSIONS)}."
        )
    rows, notes = {}, {}
    for slide, path in matches.files.items():
        try:
            rows[slide], notes[slide] = _annotate_slide(store, slide, path, annotation_origin)
        except FeatstoreError as error:
            failed[slide] = str(error)
    return AnnotateResult(
        annotated={slide: classes for slide, classes in rows.items() if classes},
        empty=[slide for slide, classes in rows.items() if not classes],
        failed=failed,
        without_file=[slide for slide in slides if slide not in matches.files],
        unmatched=matches.unmatched,
        notes={slide: own for slide, own in notes.items() if own},
    )


def replace_outlines(store: Store, slide_id: str, outlines: list[Outline], path: Path) -> bool:
    """Keep the outlines that were read from `path`, unless that would only erase others.

    Returns whether they are new.
    """
    try:
        before = store[slide_id].outlines
    except DamagedStoreError:
        before = None  # writing them again is the repair
    if before and not outlines:
        raise AnnotationError(
            f"{path} has no area annotations, so the slide keeps the outlines that it had. Export "
            f"the areas again, or remove them with `store.set_outlines({slide_id!r}, [])`."
        )
    if outlines != before:
        store.set_outlines(slide_id, outlines)
    return outlines != before


def stored_tissue(slide: StoredSlide) -> Tissue | None:
    """The slide's mask, if it can settle where outlines measure from."""
    record = slide.record
    mask = slide.mask if any(record.level0.bounds_origin) else None
    return Tissue(mask, record.mask_mpp) if mask is not None and record.mask_mpp else None


def _annotate_slide(
    store: Store, slide_id: str, path: Path, origin: str | None
) -> tuple[dict[str, int], list[str]]:
    slide = store[slide_id]
    if slide.record.geometry is None or (len(slide) and not slide.has_positions):
        raise AnnotationError(
            f"Slide {slide_id} was imported without coordinates or µm/px, so {path} cannot be "
            "placed on it. Import files that have `coords`, with --mpp, into a new store."
        )
    outlines = read_outlines(path, slide.record.geometry, origin, stored_tissue(slide))
    centers = slide.centers
    replace_outlines(store, slide_id, outlines, path)
    rows = {outline.name: int(inside([outline], centers).sum()) for outline in outlines}
    return rows, repair_notes(outlines)
