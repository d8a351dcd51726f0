"""The annotation file that comes with a slide: read, checked against the tissue, and stored."""

from dataclasses import replace

from featstore.annotations import AnnotationError, read_outlines
from featstore.annotations.adding import replace_outlines
from featstore.annotations.origin import Tissue
from featstore.annotations.shapes import repair_notes
from featstore.errors import FeatstoreError, SlideError
from featstore.pixels.survey import Survey
from featstore.pixels.tissue import MASK_MPP
from featstore.slides.discovery import SlideSource
from featstore.store import Geometry, Outline, Store
from featstore.store.documents import outlines_digest
from featstore.store.regions import inside


class SlideOutlines:
    """Outlines are notes on a slide, so a bad file does not cost the slide its embeddings.

    `error` says what was wrong with the file, if anything was.
    """

    def __init__(self, source: SlideSource) -> None:
        self._source = source
        self._outlines: list[Outline] | None = None
        self.error: str | None = None

    def read(self, geometry: Geometry, tissue: Tissue | None = None) -> None:
        if (path := self._source.annotation) is not None:
            try:
                self._outlines = read_outlines(
                    path, geometry, self._source.annotation_origin, tissue
                )
            except FeatstoreError as error:
                self._outlines, self.error = None, str(error)

    def check_origin(self, found: Survey) -> None:
        """Only the tissue shows whether they were measured from another origin."""
        geometry = found.canvas.slide.geometry
        if self._outlines and any(geometry.bounds_origin):
            self.read(geometry, Tissue(found.overview.mask, MASK_MPP))

    def require(self) -> list[Outline]:
        if not self._outlines:
            raise SlideError("It has no usable outlines, which --regions-only needs.")
        return self._outlines

    def restrict(self, found: Survey) -> Survey:
        """The survey with its outlined locations only."""
        self.check_origin(found)
        outlined = inside(self.require(), found.level0_centers)
        if not outlined.any():
            raise SlideError("No tissue location lies in its outlines. See `featstore preview`.")
        return replace(found, centers=found.centers[outlined])

    def digest(self) -> str:
        return outlines_digest(self._outlines or [])

    def differ_from(self, digest: str) -> bool:
        """Never, if no file was read."""
        return self._outlines is not None and self.digest() != digest

    def save(self, store: Store, slide_id: str) -> bool:
        """Whether that changed the store."""
        if self._outlines is not None and self._source.annotation:
            try:
                return replace_outlines(store, slide_id, self._outlines, self._source.annotation)
            except AnnotationError as error:
                self.error = str(error)
        return False

    def notes(self) -> list[str]:
        return repair_notes(self._outlines or ())
