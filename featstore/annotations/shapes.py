"""Shapes as they were drawn, and the one valid outline per class that they add up to."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from featstore.errors import FeatstoreError
from featstore.store.records import Outline
from featstore.store.regions import RESERVED_NAMES
from featstore.text import normalise, some

MAX_VERTICES = 2_000_000
MAX_SHAPES = 200_000
MAX_CLASSES = 1_000
UNCLASSIFIED = "unclassified"

_MAX_COORDINATE = 1e9
_ELLIPSE_VERTICES = 256  # the edge is then off by less than 0.01% of the radius


class AnnotationError(FeatstoreError):
    """An annotation file cannot be read, matched to a slide or placed on it."""


class Shape(NamedTuple):
    """A polygon as (N, 2) rings in level-0 pixels, the outer one first.

    A `negative` shape is cut out of the others in its `layer`. If that layer has no others, it is
    cut out of all.
    """

    name: str
    rings: list[np.ndarray]
    layer: str | None = None
    negative: bool = False


def within(found: int, limit: int, unit: str) -> None:
    if found > limit:
        raise AnnotationError(
            f"it has more than {limit:,} {unit}, the limit for an annotation file. "
            "Export only the regions that you need, without cell detections."
        )


def ellipse(corners: np.ndarray) -> np.ndarray:
    """The ring of the upright ellipse in the box around (N, 2) points."""
    low, high = corners.min(axis=0), corners.max(axis=0)
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)
    return (low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)])


def rectangle(points: np.ndarray) -> np.ndarray:
    """The ring of a rectangle that is given by all its corners or by two opposite ones."""
    if len(points) != 2:
        return points
    return shapely.get_coordinates(shapely.envelope(shapely.multipoints(points)))


def to_outlines(shapes: Iterable[Shape], size: tuple[int, int] | None) -> list[Outline]:
    """One outline per class, sorted by name. The order of the shapes does not matter."""
    drawn = _checked(shapes)
    areas, broken = _repaired(drawn)
    filled = [(s, area) for s, area in zip(drawn, areas, strict=True) if not area.is_empty]
    if size:
        _require_on_slide([pair for pair in filled if not pair[0].negative], size)

    names: dict[str, str] = {}
    layers: dict[str | None, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for shape, area in filled:
        if not shape.negative:
            name = _class_name(shape.name)
            names[normalise(name)] = min(name, names.get(normalise(name), name))
            layers[shape.layer][normalise(name)].append(area)
    within(len(names), MAX_CLASSES, "classes")
    negatives = defaultdict(list)
    for shape, area in filled:
        if shape.negative:
            negatives[shape.layer if shape.layer in layers else None].append(area)
    holes = {layer: _union(members) for layer, members in negatives.items()}

    parts: dict[str, list] = defaultdict(list)
    for layer, classes in layers.items():
        for key, members in classes.items():
            parts[key] += [_union(members) - holes[layer]] if layer in holes else members
    merged = {names[key]: _union(parts[key]) for key in sorted(parts)}
    if None in holes:
        merged = {name: area - holes[None] for name, area in merged.items()}
    repairs = Counter[str]()
    for shape in (drawn[at] for at in np.flatnonzero(broken & ~shapely.is_empty(areas))):
        cut = layers.get(shape.layer, names)
        keys = cut if shape.negative else [normalise(_class_name(shape.name))]
        repairs.update(names[key] for key in keys)
    return [
        Outline(
            name=name,
            geometry=json.loads(shapely.to_geojson(shapely.normalize(area))),
            repaired=repairs[name],
        )
        for name, area in merged.items()
        if not area.is_empty
    ]


def repair_notes(outlines: Iterable[Outline]) -> list[str]:
    """For the user, if any shape was repaired."""
    counts = some(
        f"{outline.repaired} in {outline.name}" for outline in outlines if outline.repaired
    )
    return [f"Shapes that cross themselves were repaired: {counts}."] if counts else []


def _checked(shapes: Iterable[Shape]) -> list[Shape]:
    """The shapes that can have an area, refused as soon as they pass a limit."""
    kept, vertices = [], 0
    for number, shape in enumerate(shapes, 1):
        vertices += sum(map(len, shape.rings))
        within(vertices, MAX_VERTICES, "vertices")
        within(number, MAX_SHAPES, "shapes")
        if not all((np.abs(ring) < _MAX_COORDINATE).all() for ring in shape.rings):
            raise AnnotationError(
                f"a shape of class {_class_name(shape.name)!r} has a coordinate that is not a "
                "position on any slide. Export the annotations again."
            )
        if shape.rings and len(shape.rings[0]) >= 3:
            kept.append(shape._replace(rings=[ring for ring in shape.rings if len(ring) >= 3]))
    return kept


def _repaired(shapes: Sequence[Shape]) -> tuple[np.ndarray, np.ndarray]:
    """A valid area for each shape, and whether it had to be repaired."""
    areas = np.array([shapely.Polygon(shape.rings[0], shape.rings[1:]) for shape in shapes], object)
    broken = ~shapely.is_valid(areas)
    # "structure" keeps both lobes of a figure of eight, and does not turn the overlap into a hole
    # where a pen went round more than once.
    areas[broken] = shapely.make_valid(areas[broken], method="structure", keep_collapsed=False)
    return areas, broken


def _require_on_slide(filled: list[tuple[Shape, shapely.Geometry]], size: tuple[int, int]) -> None:
    areas = np.array([area for _, area in filled], object)
    off = np.flatnonzero(shapely.disjoint(shapely.box(0, 0, *size), areas))
    if len(off):
        classes = some(sorted({_class_name(filled[index][0].name) for index in off}))
        left, top, right, bottom = shapely.total_bounds(areas[off])
        raise AnnotationError(
            f"shapes lie off the slide ({len(off):,} of {len(areas):,}: {classes}), at x "
            f"{left:.0f} to {right:.0f} and y {top:.0f} to {bottom:.0f}. The slide is {size[0]} × "
            f"{size[1]} px. Check that the file was drawn on this scan, or delete those shapes."
        )


def _class_name(name: str) -> str:
    name = " ".join(name.split()) or UNCLASSIFIED
    return f"{name} outline" if normalise(name) in RESERVED_NAMES else name


def _union(areas: list[shapely.Geometry]) -> shapely.Geometry:
    # Sorted, since the order of a union can change the last digit of a crossing.
    return shapely.disjoint_subset_union_all(sorted(areas, key=lambda area: area.wkb))
