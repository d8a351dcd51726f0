"""Aperio ImageScope's XML: layers of regions in level-0 pixels."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from featstore.annotations.markup import points
from featstore.annotations.shapes import Shape, ellipse, rectangle

_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"  # the other types are arrows, rulers and counters
_UNNAMED_LAYER = re.compile(r"(layer \d+)?", re.IGNORECASE)
_PEN_GAP_PX = 30  # how far from the end of one stroke the next may start


def read_shapes(root: Element) -> Iterator[Shape]:
    """A region's class is its layer's name, or its own text in a layer that has no name."""
    for place, layer in enumerate(root.iter("annotation"), 1):
        title = layer.get("name", "")
        named = not _UNNAMED_LAYER.fullmatch(title)
        strokes = defaultdict(list)
        for region in layer.iter("region"):
            name = title if named else region.get("text") or title
            name = name or f"Layer {layer.get('id', place)}"
            negative = region.get("negativeroa", "0").lower() in ("1", "true")
            kind = region.get("type", _FREEHAND)
            ring = points((vertex.get("x"), vertex.get("y")) for vertex in region.iter("vertex"))
            if len(ring) < 2:
                continue
            if kind == _FREEHAND:
                strokes[name, negative].append(ring)
            elif kind in (_RECTANGLE, _ELLIPSE):
                ring = rectangle(ring) if kind == _RECTANGLE else _ellipse(ring)
                yield Shape(name, [ring], str(place), negative)
        for (name, negative), drawn in strokes.items():
            yield from (Shape(name, [ring], str(place), negative) for ring in _joined(drawn))


def _ellipse(vertices: np.ndarray) -> np.ndarray:
    """ImageScope gives corners of the box. Programs that imitate it may give the edge itself."""
    return ellipse(vertices) if len(vertices) <= 5 else vertices


def _joined(strokes: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Rings from pen strokes. A large outline is often drawn in several, end to end."""
    partners = _partners(strokes)
    seen = set()
    for first in range(len(strokes)):
        chain, end = [], 2 * first  # stroke i has the ends 2i and 2i + 1
        while end >= 0 and end // 2 not in seen:
            seen.add(end // 2)
            chain.append(strokes[end // 2][:: -1 if end % 2 else 1])
            end = partners[end ^ 1]
        if len(chain) > 1 and end == 2 * first:
            ring = np.concatenate(chain)
            if _area(ring) > max(map(_area, chain)):  # or else it is one shape, drawn twice
                chain = [ring]
        yield from chain


def _partners(strokes: list[np.ndarray]) -> np.ndarray:
    """For each end of each stroke, the end that continues it, or -1."""
    ends = np.concatenate([stroke[[0, -1]] for stroke in strokes])
    partners = np.full(len(ends), -1)
    gaps = np.repeat(np.linalg.norm(ends[::2] - ends[1::2], axis=1), 2)
    loose = np.flatnonzero((gaps > _PEN_GAP_PX) & np.isfinite(gaps))
    if len(loose) > 2:
        from scipy.spatial import KDTree  # slow to import, and seldom needed

        distances, nearest = KDTree(ends[loose]).query(ends[loose], k=2)
        own = np.arange(len(loose))
        other = np.where(nearest[:, 0] == own, nearest[:, 1], nearest[:, 0])
        paired = (distances[:, 1] <= _PEN_GAP_PX) & (other[other] == own)
        partners[loose[paired]] = loose[other[paired]]
    return partners


def _area(ring: np.ndarray) -> float:
    return shapely.Polygon(ring).area if len(ring) >= 3 else 0.0
