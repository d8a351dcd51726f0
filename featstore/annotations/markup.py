"""What the three XML formats share: safe parsing, and numbers."""

from collections.abc import Iterable
from functools import cache
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from featstore.annotations.shapes import MAX_VERTICES, AnnotationError, within

_VERTEX_TAGS = (b"<Coordinate ", b"<Vertex ", b"<point>")


def parse(data: bytes) -> Element:
    """The document, with the names of its tags and attributes in lower case."""
    within(sum(map(data.count, _VERTEX_TAGS)), MAX_VERTICES, "vertices")  # before the slow part
    try:
        root = ElementTree.fromstring(data.lstrip())
    except DefusedXmlException as error:
        raise AnnotationError(
            "it declares XML entities, which are not expanded. Remove its DOCTYPE, or export it "
            "again from the program that it was drawn in."
        ) from error
    except (ParseError, ValueError, LookupError) as error:
        raise AnnotationError(f"it is not valid XML ({error}). Export it again.") from error
    plain = cache(lambda name: name.rpartition("}")[2].lower())  # one string for a million tags
    for element in root.iter():
        element.tag = plain(element.tag)
        element.attrib = {plain(name): value.strip() for name, value in element.items()}
    return root


def number(text: str | None) -> float:
    """A number with a decimal point or, as ASAP writes it in some countries, a decimal comma."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        raise AnnotationError(
            f"it has {text or ''!r} where a coordinate should be. Export it again."
        ) from None


def points(pairs: Iterable[tuple[str | None, str | None]]) -> np.ndarray:
    """(N, 2) from the texts of x and y."""
    return np.array([(number(x), number(y)) for x, y in pairs]).reshape(-1, 2)
