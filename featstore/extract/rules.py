"""What a job asks of each slide, and whether a finished slide already meets that."""

import math
from contextlib import suppress
from dataclasses import dataclass

from featstore.errors import DamagedStoreError, SlideError
from featstore.slides.discovery import SlideSource
from featstore.slides.grid import PATCH_PX
from featstore.slides.tissue import TISSUE_RULE
from featstore.store import SlideRecord, StoredSlide

ELSEWHERE = "Give this slide another id, or write to a new store."


@dataclass(frozen=True)
class Rules:
    """`mpp` stands in for a missing or implausible one.

    With `repair` every finished slide is read against its checksums; without, only one whose files
    are missing or were written after its record. Slides in `redo` are replaced whatever they hold.
    """

    stride_um: int = PATCH_PX
    regions_only: bool = False
    mpp: float | None = None
    repair: bool = False
    redo: frozenset[str] = frozenset()

    def sampling_difference(self, record: SlideRecord) -> str | None:
        """How a finished slide was sampled, if these rules would sample it otherwise."""
        had = record.sampling
        if had is None:
            return None
        if had.stride_um != self.stride_um:
            return (
                f"a stride of {had.stride_um} µm (--overlap {1 - had.stride_um / PATCH_PX:.2g}), "
                f"and this run has {self.stride_um} µm"
            )
        if had.tissue_rule != TISSUE_RULE:
            return f"tissue rule {had.tissue_rule}, and this release has rule {TISSUE_RULE}"
        if (had.regions is not None) != self.regions_only:
            kinds = ["all its tissue", "its outlined regions only (--regions-only)"]
            return f"{kinds[not self.regions_only]}, and this run has {kinds[self.regions_only]}"
        return None

    def require_same(self, source: SlideSource, record: SlideRecord) -> None:
        """Refuse a slide that is in the store from another file, or under other rules."""
        if record.stamp != source.stamp() and record.fingerprint != source.fingerprint():
            raise SlideError(
                f"The store has a different file under the id {record.id}. {ELSEWHERE}"
            )
        had = record.geometry
        asked = source.mpp or (self.mpp if had.mpp_overridden else None)
        if asked and not all(math.isclose(asked, mpp, rel_tol=1e-6) for mpp in had.mpp):
            raise SlideError(f"It is stored at {had.mpp[0]:g} µm/px, not at {asked:g}. {ELSEWHERE}")
        if difference := self.sampling_difference(record):
            raise SlideError(f"It is in the store with {difference}. {ELSEWHERE}")

    def is_sound(self, slide: StoredSlide) -> bool:
        if self.repair or not slide.looks_untouched():
            try:
                slide.check_arrays()
            except DamagedStoreError:
                return False
        return True

    def leave_alone(self, source: SlideSource, slide: StoredSlide) -> bool:
        """Whether a glance shows that there is nothing to do. If not, the slide's task decides."""
        if source.annotation or self.repair or source.id in self.redo:
            return False
        with suppress(SlideError, OSError):
            if slide.record.stamp == source.stamp() and slide.looks_untouched():
                self.require_same(source, slide.record)
                return True
        return False
