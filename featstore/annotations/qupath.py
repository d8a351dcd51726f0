"""QuPath's GeoJSON, from version 0.2 on. Plain GeoJSON in pixels reads the same way."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from featstore.annotations.shapes import AnnotationError, Shape

# Version 0.2 wrote the long names, in `id`. Like QuPath, we take any other kind for an annotation.
_NOT_ANNOTATIONS = {
    *("cell", "detection", "tile", "tmacore", "tma_core", "root"),
    *("pathcellobject", "pathdetectionobject", "pathtileobject", "tmacoreobject", "pathrootobject"),
}
_NO_AREA = {"point", "multipoint", "linestring", "multilinestring"}
_LONGEST_CLASS = 1000  # characters


def read_shapes(data: bytes, origin: tuple[int, int]) -> Iterator[Shape]:
    """The area annotations of a FeatureCollection, a list of features or one feature."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise AnnotationError(f"it is not valid JSON ({error}). Export it again.") from error
    features = document.get("features", [document]) if isinstance(document, dict) else document
    for number, feature in enumerate(features if isinstance(features, list) else [features], 1):
        try:
            yield from _shapes(feature, np.array(origin))
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise AnnotationError(
                f"object {number} is not a GeoJSON feature with x, y coordinates. In QuPath, use "
                "File > Export objects as GeoJSON."
            ) from error


def _shapes(feature: dict[str, Any], origin: np.ndarray) -> Iterator[Shape]:
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    if str(kind).lower() not in _NOT_ANNOTATIONS:
        name = _class_of(properties)
        for polygon in _polygons(feature.get("geometry", feature)):
            yield Shape(name, [_ring(ring) + origin for ring in polygon if ring])
    for child in properties.get("childObjects") or ():
        yield from _shapes(child, origin)


def _class_of(properties: dict[str, Any]) -> str:
    found = properties.get("classification")
    if isinstance(found, str) and found.startswith("{") and len(found) <= _LONGEST_CLASS:
        found = _from_text(found)
    if isinstance(found, dict):
        found = found.get("names") or found.get("name")
    if isinstance(found, list):  # a derived class, which QuPath shows as "Tumor: Positive"
        found = ": ".join(found)
    return next(
        (str(name) for name in (found, properties.get("name")) if name not in (None, "")), ""
    )


def _from_text(text: str) -> object:
    """GeoPandas saves a dictionary as text: as JSON, or as Python shows it, with NumPy's types."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(SyntaxError, ValueError, RecursionError):
        if isinstance(tree := ast.parse(text, mode="eval").body, ast.Dict):
            return {
                key.value: ast.literal_eval(value)
                for key, value in zip(tree.keys, tree.values, strict=True)
                if isinstance(key, ast.Constant) and key.value in ("name", "names")
            }
    return text


def _polygons(geometry: dict[str, Any] | None) -> Iterator[list[Any]]:
    if geometry is None or (kind := geometry["type"].lower()) in _NO_AREA:
        return
    if kind == "geometrycollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
    elif kind == "multipolygon":
        yield from geometry["coordinates"]
    elif kind == "polygon":
        yield geometry["coordinates"]
    else:
        raise ValueError(f"unknown geometry {kind}")


def _ring(points: list[Any]) -> np.ndarray:
    ring = np.array(points, dtype=np.float64)
    return ring[:, :2].reshape(len(ring), 2)  # a third number is the z plane
