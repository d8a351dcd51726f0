"""From an annotation file of any of the formats to outlines in level-0 pixels."""

import os
from collections.abc import Iterator
from pathlib import Path

from featstore.annotations import aperio, asap, markup, ndpa, qupath
from featstore.annotations.origin import Tissue, better_fit
from featstore.annotations.shapes import AnnotationError, Shape, to_outlines, within
from featstore.store.records import Geometry, Outline

MAX_BYTES = 200_000_000

_BLANKS_AND_MARKS = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
_FORMATS = "QuPath GeoJSON, ASAP XML, Aperio XML or NDPA"


def read_outlines(
    path: str | os.PathLike[str],
    geometry: Geometry,
    origin: str | None = None,
    tissue: Tissue | None = None,
) -> list[Outline]:
    """One outline per class of the areas in a file. Only points, lines or cells give none.

    Parameters
    ----------
    path
        The file, whose format is told from its content.
    geometry
        That of the slide on which the outlines are placed.
    origin
        Where GeoJSON measures from: `bounds`, the scanned area's corner, or `image`.
    tissue
        Without an `origin`, it is `bounds`, but a file that fits this mask clearly better from
        the image's corner is refused.
    """
    path = Path(path)
    try:
        within(path.stat().st_size, MAX_BYTES, "bytes")
        data = path.read_bytes()
        if not (first := data.lstrip(_BLANKS_AND_MARKS)[:1]):
            raise AnnotationError("it is empty. Export it again.")
        if first in b"{[":
            return _geojson(data, geometry, origin, tissue)
        return to_outlines(_xml_shapes(data, first, geometry), geometry.size)
    except OSError as error:
        raise AnnotationError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except AnnotationError as error:
        raise AnnotationError(f"Cannot use {path}: {error}") from error


def _geojson(
    data: bytes, geometry: Geometry, origin: str | None, tissue: Tissue | None
) -> list[Outline]:
    def measured_from(corner: tuple[int, int]) -> list[Outline]:
        return to_outlines(qupath.read_shapes(data, corner), geometry.size)

    if origin or not any(geometry.bounds_origin):
        return measured_from(geometry.bounds_origin if origin == "bounds" else (0, 0))
    try:
        uncropped = measured_from((0, 0))
    except AnnotationError:
        return measured_from(geometry.bounds_origin)
    if tissue and (evidence := better_fit(uncropped, geometry, tissue)):
        raise AnnotationError(
            "it fits the tissue better if measured from the whole image's corner, and not from the "
            f"scanned area's as in QuPath: {evidence}. Give "
            "--annotation-origin image, or --annotation-origin bounds to keep QuPath's way."
        )
    try:
        return measured_from(geometry.bounds_origin)
    except AnnotationError as error:
        raise AnnotationError(
            f"{error} If it measures from the whole image's corner, give --annotation-origin image."
        ) from error


def _xml_shapes(data: bytes, first: bytes, geometry: Geometry) -> Iterator[Shape]:
    if first == b"<":
        root = markup.parse(data)
        if root.tag == "asap_annotations":
            return asap.read_shapes(root)
        if root.tag == "annotations" and root.find("ndpviewstate") is not None:
            return ndpa.read_shapes(root, geometry)
        # Other programs use the same root, and must not pass for an Aperio file without regions.
        aperio_like = root.find(".//vertex") is not None or not any(
            "x" in element.attrib or element.tag == "x" for element in root.iter()
        )
        if root.tag == "annotations" and aperio_like:
            return aperio.read_shapes(root)
    raise AnnotationError(f"it is not {_FORMATS}. Export it in one of these formats, uncompressed.")
