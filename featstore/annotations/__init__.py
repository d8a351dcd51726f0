"""Outlines from QuPath, ASAP, Aperio and NDP.view files. docs/annotations.md gives the rules."""

from featstore.annotations.adding import AnnotateResult, annotate
from featstore.annotations.finding import Matches, find_annotations
from featstore.annotations.reading import read_outlines
from featstore.annotations.shapes import AnnotationError

__all__ = [
    "AnnotateResult",
    "AnnotationError",
    "Matches",
    "annotate",
    "find_annotations",
    "read_outlines",
]
