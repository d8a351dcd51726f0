"""Hamamatsu NDP.view's NDPA: shapes in nanometres from the centre of the glass slide."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from featstore.annotations.markup import number, points
from featstore.annotations.shapes import AnnotationError, Shape, ellipse
from featstore.store.records import Geometry


def read_shapes(root: Element, geometry: Geometry) -> Iterator[Shape]:
    """Closed freehand shapes (rectangles are among them) and circles. A title is a class."""
    for view in root.iter("ndpviewstate"):
        for annotation in view.iter("annotation"):
            if (ring := _ring(annotation)) is not None:
                yield Shape(view.findtext("title", ""), [_to_pixels(ring, geometry)])


def _ring(annotation: Element) -> np.ndarray | None:
    kind = annotation.get("type", "").lower()
    if kind == "circle":
        center = points([(annotation.findtext("x"), annotation.findtext("y"))])
        return ellipse(center + np.array([[-1], [1]]) * number(annotation.findtext("radius")))
    if kind == "freehand" and annotation.findtext("closed", "1").strip() != "0":
        return points((p.findtext("x"), p.findtext("y")) for p in annotation.iter("point"))
    return None


def _to_pixels(nanometres: np.ndarray, geometry: Geometry) -> np.ndarray:
    if geometry.center_offset_nm is None or geometry.size is None:
        raise AnnotationError(
            "NDPA measures from the centre of the glass, and this slide does not say where that "
            "is. Extract the original Hamamatsu file, or export the outlines in pixels, as GeoJSON."
        )
    microns = (nanometres - geometry.center_offset_nm) / 1000
    return microns / geometry.mpp + np.array(geometry.size) / 2
