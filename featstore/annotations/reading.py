"""From an annotation file of any of the formats to outlines in level-0 pixels."""

import os
from collections.abc import Iterator
from pathlib import Path

from featstore.annotations import aperio, asap, markup, ndpa, qupath
from featstore.annotations.shapes import AnnotationError, Shape, to_outlines, within
from featstore.store.records import Geometry, Outline

MAX_BYTES = 200_000_000

_BLANKS_AND_MARKS = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
_FORMATS = "QuPath GeoJSON, ASAP XML, Aperio XML or NDPA"


def read_outlines(path: str | os.PathLike[str], geometry: Geometry) -> list[Outline]:
    """One outline per class of the areas in a file, placed on the slide with this geometry.

    The format is told from the content. A file with only points, lines or cells gives none.
    """
    path = Path(path)
    try:
        within(path.stat().st_size, MAX_BYTES, "bytes")
        return to_outlines(_shapes(path.read_bytes(), geometry), geometry.size)
    except OSError as error:
        raise AnnotationError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except AnnotationError as error:
        raise AnnotationError(f"Cannot use {path}: {error}") from error


def _shapes(data: bytes, geometry: Geometry) -> Iterator[Shape]:
    first = data.lstrip(_BLANKS_AND_MARKS)[:1]
    if not first:
        raise AnnotationError("it is empty. Export it again.")
    if first in b"{[":
        return qupath.read_shapes(data, geometry)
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
