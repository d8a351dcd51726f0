"""ASAP's XML: shapes in level-0 pixels, each in a group that gives its class."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from featstore.annotations.markup import number, points
from featstore.annotations.shapes import Shape, rectangle

_NO_AREA = {"dot", "pointset", "measurement"}
_EXCLUSION = re.compile(r"exclu(de|ded|sions?)([^a-z].*)?|holes?", re.IGNORECASE)
# CAMELYON16 has tumour in groups `_0` and `_1`, and the normal tissue within it in `_2`.
_CAMELYON_TUMOUR = {"_0", "_1"}
_CAMELYON_GROUPS = {"", "_2", "Tumor", "Exclusion"}


def read_shapes(root: Element) -> Iterator[Shape]:
    """An exclusion group is cut out of its parent group, or of all groups if it has none."""
    parents = {group.get("name"): _group_of(group) for group in root.iter("group")}
    annotations = list(root.iter("annotation"))
    groups = set(map(_group_of, annotations))
    camelyon = bool(groups & _CAMELYON_TUMOUR) or groups <= _CAMELYON_GROUPS
    for annotation in annotations:
        kind, group = annotation.get("type", "").lower(), _group_of(annotation)
        if kind in _NO_AREA:
            continue
        vertices = sorted(annotation.iter("coordinate"), key=lambda v: number(v.get("order", "0")))
        # A spline counts as the polygon of its control points, as in ASAP's own masks.
        ring = points((vertex.get("x"), vertex.get("y")) for vertex in vertices)
        negative = bool(_EXCLUSION.fullmatch(group)) or (camelyon and group == "_2")
        layer = (parents.get(group) or None) if negative else group
        yield Shape(
            "Tumor" if group in _CAMELYON_TUMOUR else group,
            [rectangle(ring) if kind == "rectangle" else ring],
            layer,
            negative,
        )


def _group_of(element: Element) -> str:
    group = element.get("partofgroup", "")
    return "" if group == "None" else group
