"""Joins paths, a manifest and a folder of annotations into the list of slides to work on."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from featstore.annotations import find_annotations
from featstore.annotations.origin import check_origin
from featstore.errors import FeatstoreError, SettingsError
from featstore.pixels.settings import PathLike
from featstore.slides.discovery import SlideSource, distinct, find_slides, sources_of
from featstore.slides.slide import PLAUSIBLE_MPP, is_plausible
from featstore.tables.manifest import read_manifest

SlidePaths = PathLike | Iterable[PathLike]

CLASH_ADVICE = "Rename them, or give each its own id in a --manifest."


@dataclass(frozen=True)
class Inputs:
    """`mpp` stands in where a slide's own is missing or implausible."""

    sources: list[SlideSource]
    mpp: float | None
    unmatched_annotations: list[Path]
    clashes: dict[str, str]
    """The paths of the files that share an id. Only a watch has any; otherwise they are refused."""
    passed_over: list[Path]
    """Pictures that lie beside slides."""


def gather(
    slides: SlidePaths,
    *,
    manifest: PathLike | None = None,
    annotations: PathLike | None = None,
    annotation_origin: str | None = None,
    mpp: float | None = None,
    watching: bool = False,
) -> Inputs:
    """Where a slide is both found and listed, the manifest's row holds."""
    if mpp is not None and not is_plausible(mpp):
        low, high = PLAUSIBLE_MPP
        raise SettingsError(f"--mpp is in microns per pixel, from {low} to {high:g}; got {mpp:g}.")
    check_origin(annotation_origin)
    paths = [slides] if isinstance(slides, str | os.PathLike) else list(slides)
    if not paths and manifest is None:
        raise SettingsError("Give slides, folders of slides, or a --manifest.")
    listed = _listed(manifest) if manifest is not None else []
    known = {source.path.resolve() for source in listed}
    pictures: list[Path] = []
    # A scanner may write a slide's thumbnail first, so a watch takes pictures only with --mpp.
    wanted = not watching or mpp is not None
    found = find_slides(paths, allow_empty=watching, pictures=wanted, passed_over=pictures)
    unlisted = [source for source in found if not known or source.path.resolve() not in known]
    sources, clashes = distinct([*listed, *unlisted])
    if clashes and not watching:
        lines = "".join(f"  {slide}: {files}\n" for slide, files in list(clashes.items())[:20])
        raise FeatstoreError(
            f"{len(clashes)} slide id(s) would stand for more than one file:\n"
            f"{lines}{CLASH_ADVICE} Nothing was done."
        )
    if annotation_origin:
        sources = [replace(source, annotation_origin=annotation_origin) for source in sources]
    if pictures:  # one that is also named counts as a slide
        named = {source.path.absolute() for source in sources}
        pictures = [path for path in pictures if path.absolute() not in named]
    if annotations is None:
        return Inputs(sources, mpp, [], clashes, pictures)
    matches = find_annotations(annotations, [source.id for source in sources])
    sources = [replace(s, annotation=s.annotation or matches.files.get(s.id)) for s in sources]
    used = {source.annotation.resolve() for source in sources if source.annotation}
    unused = [path for path in matches.unmatched if path.resolve() not in used]
    return Inputs(sources, mpp, unused, clashes, pictures)


def _listed(manifest: PathLike) -> list[SlideSource]:
    rows = read_manifest(manifest)
    return [
        replace(
            source,
            id=row.slide_id or source.id,
            mpp=row.mpp,
            annotation=row.annotation,
            patient=row.patient,
        )
        for row, source in zip(rows, sources_of(row.path for row in rows), strict=True)
    ]
