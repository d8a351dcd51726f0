"""One slide's way into a store: claim, compare with what is there, survey, commit."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from featstore.annotations import read_outlines
from featstore.errors import DamagedStoreError, FeatstoreError, SlideError, StoreError
from featstore.extract.encoding import Rows
from featstore.extract.progress import Outcome
from featstore.extract.settings import StainChoice
from featstore.extract.survey import Survey, reason_for, survey
from featstore.slides.discovery import SlideSource
from featstore.slides.grid import PATCH_PX, touching
from featstore.slides.slide import open_slide
from featstore.slides.tissue import MASK_MPP, TISSUE_RULE
from featstore.store import Geometry, Outline, SlideRecord, Store
from featstore.store.documents import outlines_digest
from featstore.store.records import Sampling
from featstore.store.regions import inside


@dataclass(frozen=True)
class Rules:
    """What a job asks of each of its slides. `mpp` stands in for a missing or implausible one."""

    stain: StainChoice
    stride_um: int
    regions_only: bool
    mpp: float | None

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
            sides = ["all its tissue", "its outlined regions only (--regions-only)"]
            return (
                f"{sides[not self.regions_only]}, and this run asks for {sides[self.regions_only]}"
            )
        return None


class SlideTask:
    """Holds the slide's claim and its open file from `begin` until `close`."""

    def __init__(self, source: SlideSource, store: Store, rules: Rules) -> None:
        self.source = source
        self._store = store
        self._rules = rules
        self._held = ExitStack()
        self._outlines: list[Outline] | None = None
        self._outline_error: str | None = None
        self._notes: list[str] = []
        self._fingerprint = ""

    def close(self) -> None:
        self._held.close()

    def begin(self) -> Survey | Outcome | None:
        """What to encode; or how the slide ended without that; or `None` if another job has it."""
        record = self._finished()
        if record is None:
            if not self._held.enter_context(self._store.claim(self.source.id, wait=False)):
                return None
            record = self._finished(repair=True)  # another job may have ended just now
        try:
            self._fingerprint = self.source.fingerprint()
            return self._skip(record) if record else self._survey()
        except Exception as error:
            return self.fail(error)

    def commit(self, found: Survey, rows: Rows) -> Outcome:
        try:
            features = rows.result()
            if len(found.centers) and not rows.kept.any():
                raise SlideError("All its tissue touches corrupt image data. Copy the file again.")
        except SlideError as error:
            return self.fail(error)
        kept, dropped = int(rows.kept.sum()), self._dropped(found, rows)
        if dropped or found.overview.damage:
            self._notes.append(f"Part of the image is corrupt: {dropped} location(s) dropped.")
        if found.stain and found.stain.fallback:
            self._notes.append(f"Stain fit: {found.stain.fallback}.")
        limited = self._rules.regions_only
        record = SlideRecord(
            id=self.source.id,
            status="done" if kept else "empty",
            fingerprint=self._fingerprint,
            geometry=found.canvas.slide.geometry,
            sampling=Sampling(
                stride_um=self._rules.stride_um,
                tissue_rule=TISSUE_RULE,
                regions=outlines_digest(self._outlines or []) if limited else None,
            ),
            stain=found.stain,
            arithmetic=rows.arithmetic if kept else {},
            dropped=dropped,
            mask_mpp=MASK_MPP,
            thumbnail_mpp=found.overview.thumbnail_mpp,
            patient=self.source.patient,
        )
        values = {"mask": found.overview.mask.view(np.uint8), "thumbnail": found.overview.thumbnail}
        if kept:
            values |= {"centers": found.level0_centers[rows.kept], **features}
        self._store.commit(record, values)
        self._keep_outlines()
        status = "extracted" if kept else "empty"
        return Outcome(self.source.id, status, kept, self._outline_error, tuple(self._notes))

    def fail(self, error: Exception) -> Outcome:
        if isinstance(error, StoreError):
            raise error  # a full disk, say: every other slide would fail too
        reason = reason_for(error)
        if self._finished() is None:
            self._store.note_failure(self.source.id, reason)
        message = f"{self.source.path}: {reason}"
        if self._outline_error:
            message += f" {self._outline_error}"
        return Outcome(self.source.id, "failed", error=message)

    def _finished(self, *, repair: bool = False) -> SlideRecord | None:
        try:
            return self._store.record(self.source.id)
        except DamagedStoreError:
            if repair:
                self._store.discard(self.source.id)
                self._notes.append("Its record in the store was damaged, so it was written anew.")
            return None

    def _skip(self, record: SlideRecord) -> Outcome:
        advice = "Give this slide another id, or write to a new store."
        if record.fingerprint != self._fingerprint:
            raise SlideError(f"The store has a different file under the id {record.id}. {advice}")
        had = record.geometry
        asked = self.source.mpp or (self._rules.mpp if had.mpp_overridden else None)
        if asked and not all(math.isclose(asked, mpp, rel_tol=1e-6) for mpp in had.mpp):
            raise SlideError(
                f"It is in the store at {had.mpp[0]:g} µm/px, not at {asked:g}. {advice}"
            )
        if difference := self._rules.sampling_difference(record):
            raise SlideError(f"It is in the store with {difference}. {advice}")
        self._read_outlines(had)
        limit = record.sampling and record.sampling.regions
        if limit and self._outlines is not None and outlines_digest(self._outlines) != limit:
            raise SlideError(f"It is in the store with the rows of other outlines. {advice}")
        self._keep_outlines()
        return Outcome(record.id, "skipped", record.rows, self._outline_error)

    def _survey(self) -> Survey:
        rules = self._rules
        slide = open_slide(self.source.path, mpp=self.source.mpp, fallback_mpp=rules.mpp)
        self._held.enter_context(slide)
        own = slide.geometry.mpp[0]
        if rules.mpp and not slide.geometry.mpp_overridden and abs(own / rules.mpp - 1) > 0.01:
            self._notes.append(f"It keeps its own {own:.4g} µm/px; a --manifest can replace that.")
        self._read_outlines(slide.geometry)
        if rules.regions_only and not self._outlines:
            raise SlideError("It has no usable outlines, which --regions-only needs.")
        found = survey(slide, rules.stride_um, rules.stain)
        if not (rules.regions_only and self._outlines):
            return found
        outlined = inside(self._outlines, found.level0_centers)
        if not outlined.any():
            raise SlideError("No tissue location lies in its outlines. See `featstore preview`.")
        return replace(found, centers=found.centers[outlined])

    def _dropped(self, found: Survey, rows: Rows) -> int:
        """Damage that hid tissue from the mask counts for the locations that it may have held."""
        stride = self._rules.stride_um
        hidden = set()
        for box in found.overview.damage:
            first = [
                -(-(side - PATCH_PX // 2) // stride) * stride + PATCH_PX // 2 for side in box[:2]
            ]
            xs, ys = range(first[0], box.right, stride), range(first[1], box.bottom, stride)
            hidden |= {(x, y) for x in xs for y in ys}
        near = found.centers[touching(found.centers, PATCH_PX, found.overview.damage)]
        return int((~rows.kept).sum()) + len(hidden - set(map(tuple, near.tolist())))

    def _read_outlines(self, geometry: Geometry) -> None:
        """Outlines are notes on a slide, so a bad file does not cost the slide its embeddings."""
        if self.source.annotation is not None:
            try:
                self._outlines = read_outlines(self.source.annotation, geometry)
            except FeatstoreError as error:
                self._outline_error = str(error)

    def _keep_outlines(self) -> None:
        if self._outlines is not None:
            self._store.set_outlines(self.source.id, self._outlines)
