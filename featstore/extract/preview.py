"""`preview`: what extraction would do with each slide, on one page, without an encoder."""

import html
import io
import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import jinja2
import numpy as np
from PIL import Image

from featstore.annotations import read_outlines
from featstore.annotations.origin import Tissue
from featstore.annotations.shapes import repair_notes
from featstore.encoders.threads import one_thread_per_call, thread_pool
from featstore.errors import FeatstoreError, SlideError
from featstore.extract.pictures import colour, map_pictures, sharpness_picture, stain_pictures
from featstore.pixels import settings
from featstore.pixels.grid import shares, stride_um
from featstore.pixels.inputs import SlidePaths, gather
from featstore.pixels.settings import PathLike, StainChoice
from featstore.pixels.survey import reason_for, survey
from featstore.pixels.tissue import MASK_MPP
from featstore.slides.discovery import SlideSource
from featstore.slides.notes import notes_on
from featstore.slides.slide import open_slide
from featstore.storage.outputs import Batch, OutputKind, check_file, check_folder, text_kind
from featstore.store import Geometry, Outline
from featstore.store.layout import slide_key
from featstore.store.regions import inside
from featstore.text import printable

_MARK = "featstore preview"
_PAGE = text_kind("a preview", f'<meta name="generator" content="{_MARK}">')


@dataclass
class SlidePreview:
    """What was found on one slide. `regions` maps each class to the locations inside it."""

    id: str
    error: str | None = None
    geometry: Geometry | None = None
    locations: int = 0
    tissue_mm2: float = 0.0
    ink_mm2: float = 0.0
    quality: dict[str, float] = field(default_factory=dict)
    """The locations' mean `tissue` and `ink` shares, and the median `sharpness` of a sample."""
    regions: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    pictures: dict[str, str] = field(default_factory=dict)
    """Paths from the page, by kind."""


@dataclass(frozen=True)
class Preview:
    page: Path
    slides: list[SlidePreview]
    unmatched_annotations: list[Path]
    passed_over: list[Path]


def preview(
    slides: SlidePaths,
    out: PathLike,
    *,
    stain: str = "vahadane",
    stain_target: PathLike | None = None,
    assume_he: bool = False,
    overlap: float = 0.0,
    annotations: PathLike | None = None,
    annotation_origin: str | None = None,
    mpp: float | None = None,
    manifest: PathLike | None = None,
) -> Preview:
    """Write `out/index.html`. The keywords mean what they do in `extract`."""
    settings.require_one_of("stain of a preview", stain, ("vahadane", "none"))
    choice = settings.choose_stain(stain, stain_target)
    stride = stride_um(settings.check_overlap(overlap))
    inputs = gather(
        slides,
        manifest=manifest,
        annotations=annotations,
        annotation_origin=annotation_origin,
        mpp=mpp,
    )
    page = Path(out).expanduser() / "index.html"
    check_folder(page.parent / "pictures", "--out")
    check_file(page, "--out", _PAGE)
    keys = {slide_key(source.id) for source in inputs.sources}
    earlier, kind = sorted(page.parent.glob("pictures/*.jpg")), _picture_kind(page)
    for path in earlier:
        if path.stem.rpartition("-")[0] in keys:
            kind.check(path, "--out")
    batch = Batch(page.parent)
    look = partial(_look, batch=batch, stride=stride, stain=choice, mpp=mpp, assume_he=assume_he)
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    with batch.open():
        with one_thread_per_call(), thread_pool(min(8, os.cpu_count() or 1), "preview") as pool:
            seen = list(pool.map(look, inputs.sources))
        result = Preview(page, seen, inputs.unmatched_annotations, inputs.passed_over)
        text = pages.get_template("preview.html").render(
            preview=result, stride=stride, colour=colour
        )
        batch.write(page.name, printable(text).encode())
        batch.remove((f"pictures/{path.name}" for path in earlier), kind)
    return result


def _picture_kind(page: Path) -> OutputKind:
    """The pictures that carry the mark, or that the earlier `page` shows."""
    text = page.read_text("utf-8", "replace") if page.exists() else ""
    shown = {unquote(html.unescape(name)) for name in re.findall('src="pictures/([^"]*)"', text)}

    def matches(path: Path) -> bool:
        with Image.open(path) as picture:
            return path.name in shown or picture.info.get("comment") == _MARK.encode()

    return OutputKind("a preview's picture", matches)


def _look(
    source: SlideSource,
    batch: Batch,
    stride: int,
    stain: StainChoice,
    mpp: float | None,
    assume_he: bool,
) -> SlidePreview:
    seen = SlidePreview(source.id)
    outlines: list[Outline] = []
    try:
        with open_slide(source.path, mpp=source.mpp, fallback_mpp=mpp) as slide:
            found = survey(slide, stride, stain)
            pictures, sharpness = sharpness_picture(found)
            try:
                if not assume_he:
                    found.require_he(stain)
                pictures |= stain_pictures(found, stain)
            except SlideError as error:  # its other pictures show why
                seen.error = f"{source.path.name}: {error}"
    except Exception as error:
        seen.error = f"{source.path.name}: {reason_for(error)}"
        return seen
    if source.annotation:
        try:
            tissue = Tissue(found.overview.mask, MASK_MPP)
            outlines = read_outlines(
                source.annotation, slide.geometry, source.annotation_origin, tissue
            )
        except FeatstoreError as error:
            seen.error = str(error)
    seen.geometry, seen.locations = slide.geometry, len(found.centers)
    masks = {"tissue": found.overview.mask, "ink": found.overview.ink}
    seen.tissue_mm2, seen.ink_mm2 = (
        float(m.sum()) * (MASK_MPP / 1000) ** 2 for m in masks.values()
    )
    if seen.locations:
        seen.quality = {name: float(shares(m, found.centers).mean()) for name, m in masks.items()}
        seen.quality["sharpness"] = float(np.median(sharpness))
    seen.regions = {o.name: int(inside([o], found.level0_centers).sum()) for o in outlines}
    if found.overview.damage:
        seen.notes.append("Part of the image is corrupt. Locations that touch it will be dropped.")
    if "after" in pictures and found.stain and found.stain.fallback:
        seen.notes.append(f"Stain fit: {found.stain.fallback}.")
    seen.notes += notes_on(slide.geometry) + repair_notes(outlines)
    for kind, picture in (map_pictures(found, outlines, stride) | pictures).items():
        seen.pictures[kind] = f"pictures/{slide_key(source.id)}-{kind}.jpg"
        jpeg = io.BytesIO()
        picture.save(jpeg, "jpeg", quality=88, subsampling=0, comment=_MARK)
        batch.write(seen.pictures[kind], jpeg.getbuffer())
    return seen
