"""What a job asks of each slide, and whether a finished slide already meets that."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from featstore.errors import DamagedStoreError, SlideError
from featstore.pixels.tissue import TISSUE_RULE
from featstore.slides.discovery import SlideSource
from featstore.slides.slide import SLACK
from featstore.store import Geometry, SlideRecord, StoredSlide
from featstore.store.records import CENTERS, Sampling
from featstore.store.set_names import scale_of
from featstore.units import CELL_UM, Microns, scale_mpp

ELSEWHERE = "Give this slide another id, or write to a new store."
REPAIRED = "It was damaged in the store, and is repaired."
OUTDATED = f"It had an older tissue rule, and was redone with rule {TISSUE_RULE}."


@dataclass(frozen=True)
class Rules:
    """`sets` are those to write, and `mpp` stands in for a missing or implausible one.

    With `keep_grid`, a finished slide gains sets on its own locations, whatever their stride.
    With `repair` every finished slide is read against its checksums; without, only one whose files
    are missing or were written after its record. Slides in `redo` are replaced whatever they hold.
    `redo_tissue` has all the sets of a job that replaces the slides of an older tissue rule.
    `others` has, by fingerprint, the ids of the store's slides that this job does not name.
    """

    sets: tuple[str, ...]
    stride_um: Microns
    regions_only: bool = False
    mpp: float | None = None
    keep_grid: bool = False
    add: bool = False
    repair: bool = False
    restore: bool = False
    assume_he: bool = False
    redo_tissue: frozenset[str] = frozenset()
    redo: frozenset[str] = frozenset()
    others: Mapping[str, str] = field(default_factory=dict)

    def missing(self, record: SlideRecord) -> list[str]:
        return [name for name in self.sets if record.rows and name not in record.arrays]

    def too_coarse(self, geometry: Geometry) -> list[str]:
        """The sets that a scan would have to be upsampled for."""
        return [n for n in self.sets if max(geometry.mpp) > SLACK * scale_mpp(scale_of(n))]

    def grid_in(self, record: SlideRecord) -> tuple[str, Sampling] | None:
        """The grid of a finished slide in whose nest this job's sets belong, if it has one."""
        own = [record.grid_of(name) for name in self.sets if name in record.arrays]
        grids = {CENTERS: record.sampling} | {name: g.sampling for name, g in record.grids.items()}
        for name in (*own, *grids):
            if (had := grids[name]) is None:
                continue
            fits = self.keep_grid or had.with_split(1).stride_um == self.stride_um
            if name in own or (fits and (had.regions or not self.regions_only)):
                return name, had
        return None

    def sampling_difference(self, record: SlideRecord) -> str | None:
        """How a finished slide was sampled, if these rules would sample it otherwise."""
        own = (record.sampling_of(name) for name in self.sets if name in record.arrays)
        had = next(own, None) if record.rows or self.add else record.sampling
        had = had and had.with_split(1)
        if had is None or (self.add and (self.keep_grid or had.stride_um == self.stride_um)):
            return None
        if had.stride_um != self.stride_um:
            return (
                f"a stride of {had.stride_um} µm (--overlap {1 - had.stride_um / CELL_UM:.2g}), "
                f"and this run has {self.stride_um} µm"
            )
        if (had.regions is not None) != self.regions_only:
            kinds = ["all its tissue", "its outlined regions only (--regions-only)"]
            return f"{kinds[not self.regions_only]}, and this run has {kinds[self.regions_only]}"
        return None

    def reason_to_redo(self, source: SlideSource, slide: StoredSlide) -> str | None:
        """Why a finished slide is to be written again, if it is. A conflict is refused."""
        record = slide.record
        if source.id in self.redo:
            return "Its file went on growing, so it was redone."
        if difference := self.sampling_difference(record):
            raise SlideError(f"It is in the store with {difference}. {ELSEWHERE}")
        touched, rescaled = record.stamp != source.stamp(), self._rescaled(source, record)
        if record.dropped and not rescaled and (touched or self.repair):
            return "Its file was partly corrupt before, so it was redone."
        replaced = touched and record.fingerprint != source.fingerprint()
        if (replaced or rescaled) and not record.rows:
            return "It was recorded as empty, from another file or at another µm/px."
        if replaced:
            raise another_file(record)
        if rescaled:
            had = record.level0.mpp[0]
            raise SlideError(f"It is stored at {had:g} µm/px, not at {rescaled:g}. {ELSEWHERE}")
        if self._outdated(record):
            if lost := sorted({*record.sets} - self.redo_tissue):
                raise SlideError(
                    f"Redoing its tissue would lose {', '.join(lost)}. Give --like and the store's "
                    "own path to redo all its feature sets, or `featstore remove` those first."
                )
            return OUTDATED
        if self.repair or not slide.looks_untouched():
            try:
                slide.check_arrays()
            except DamagedStoreError:
                return REPAIRED
        return None

    def leave_alone(self, source: SlideSource, slide: StoredSlide) -> bool:
        """Whether a glance shows that there is nothing to do. If not, the slide's task decides."""
        record = slide.record
        if source.annotation or self.repair or source.id in self.redo or self.missing(record):
            return False
        with suppress(OSError):
            return (
                record.stamp == source.stamp()
                and source.patient in (None, record.patient)
                and not self._rescaled(source, record)
                and not self._outdated(record)
                and slide.looks_untouched()
            )
        return False

    def _outdated(self, record: SlideRecord) -> bool:
        had = record.sampling
        return bool(self.redo_tissue and had and had.tissue_rule < TISSUE_RULE)

    def _rescaled(self, source: SlideSource, record: SlideRecord) -> float | None:
        """The µm/px that this run would use, if the slide is stored at another."""
        had = record.level0
        asked = source.mpp or ((had.file_mpp or self.mpp) if had.mpp_overridden else None)
        same = not asked or all(math.isclose(asked, mpp, rel_tol=1e-6) for mpp in had.mpp)
        return None if same else asked


def too_coarse_for(sets: list[str], geometry: Geometry) -> str:
    needed = max(scale_mpp(scale_of(name)) for name in sets)
    return (
        f"At {max(geometry.mpp):.3g} µm/px it is too coarse for {', '.join(sets)}, which "
        f"needs {needed:g} µm/px. It is not upsampled. Use a finer scan, or coarser --scales."
    )


def another_file(record: SlideRecord) -> SlideError:
    return SlideError(f"The store has a different file under the id {record.id}. {ELSEWHERE}")
