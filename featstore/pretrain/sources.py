"""The slides that a run may train on, less those that `--exclude` keeps out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from featstore.patient_ids import patient_key, tcga_barcode
from featstore.pixels.inputs import Inputs
from featstore.pixels.settings import PathLike
from featstore.pixels.survey import reason_for
from featstore.slides.discovery import SlideSource
from featstore.slides.slide import Slide, open_slide
from featstore.tables.columns import PATIENT_COLUMNS, SLIDE_COLUMNS, TableError, read_table
from featstore.tables.slide_ids import SlideNames
from featstore.text import some
from featstore.units import PATCH_PX, scale_mpp


@dataclass(frozen=True)
class Source:
    """A slide that opens. `mpp` is level 0's, and `size_um` its extent, both as x, y."""

    slide: SlideSource
    fingerprint: str
    mpp: tuple[float, float]
    size_um: tuple[float, float]
    fallback_mpp: float | None

    @property
    def id(self) -> str:
        return self.slide.id

    @property
    def identity(self) -> tuple[str, tuple[float, float]]:
        """All that its pixels depend on."""
        return self.fingerprint, self.mpp

    @property
    def patient(self) -> str | None:
        barcode = tcga_barcode(self.id)
        return self.slide.patient or (barcode.patient if barcode else None)

    def open(self) -> Slide:
        return open_slide(self.slide.path, mpp=self.slide.mpp, fallback_mpp=self.fallback_mpp)

    def most_patches(self, scale: str) -> int:
        """How many would lie side by side, were it all tissue."""
        return math.prod(math.ceil(side / PATCH_PX / scale_mpp(scale)) for side in self.size_um)


def failure(slide: SlideSource, error: Exception) -> str:
    return f"{slide.path}: {reason_for(error)}"


def open_sources(inputs: Inputs) -> tuple[list[Source], dict[str, str]]:
    """The slides that open, ordered by content and not by name; and the others' errors."""
    sources, errors = [], {}
    for slide in inputs.sources:
        try:
            with open_slide(slide.path, mpp=slide.mpp, fallback_mpp=inputs.mpp) as opened:
                mpp, size = opened.geometry.mpp, opened.size_um
            sources.append(Source(slide, slide.fingerprint(), mpp, size, inputs.mpp))
        except Exception as error:
            errors[slide.id] = failure(slide, error)
    return sorted(sources, key=lambda source: (source.identity, source.id)), errors


def excluded_by(tables: Iterable[PathLike], sources: Sequence[Source]) -> set[str]:
    """The ids of the slides that the tables name, of their patients' slides, and of any copies."""
    names = SlideNames(source.id for source in sources)
    slides: set[str] = set()
    patients: set[str] = set()
    for path in tables:
        table = read_table(path, {"slide": SLIDE_COLUMNS, "patient": PATIENT_COLUMNS})
        if not table.columns:
            advice = "Give that name to the column of slides or patients to exclude."
            raise table.no_column(["slide", "patient"], advice)
        for row in table.rows:
            slide, patient = row.cells["slide"], row.cells["patient"]
            slides.update(names.find(slide))
            if patient:
                patients.add(patient_key(patient))
            if tcga_barcode(slide):
                patients.add(patient_key(slide))
        unknown = [s.id for s in sources if not s.patient and patient_key(s.id) not in patients]
        if unknown and "slide" not in table.columns:
            raise TableError(
                f"{table.path} lists patients, but no patient is known for {some(unknown)}. Give "
                "the table a slide column, or give the slides a patient column in a --manifest."
            )
    slides |= {s.id for s in sources if patient_key(s.patient or s.id) in patients}
    patients |= {patient_key(s.patient) for s in sources if s.id in slides and s.patient}
    slides |= {s.id for s in sources if s.patient and patient_key(s.patient) in patients}
    contents = {source.fingerprint for source in sources if source.id in slides}
    return {source.id for source in sources if source.fingerprint in contents}
