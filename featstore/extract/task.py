"""One slide's way into a store: claim, compare with what is there, survey, commit."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from featstore.annotations import AnnotationError, read_outlines
from featstore.annotations.adding import replace_outlines
from featstore.errors import DamagedStoreError, FeatstoreError, SlideError, StoreError
from featstore.extract.encoding import DeviceError, Rows, Stopped
from featstore.extract.progress import SlideOutcome, Status
from featstore.extract.rules import ELSEWHERE, REPAIRED, Rules, another_file
from featstore.pixels.grid import centers_within
from featstore.pixels.settings import StainChoice
from featstore.pixels.stopwatch import Stopwatch
from featstore.pixels.survey import Survey, reason_for, survey
from featstore.pixels.tissue import MASK_MPP, TISSUE_RULE
from featstore.slides.discovery import SlideSource
from featstore.slides.reader import Box, Pixels, Reader
from featstore.slides.slide import open_slide
from featstore.store import Geometry, Outline, SlideRecord, Store
from featstore.store.documents import outlines_digest
from featstore.store.records import Sampling
from featstore.store.regions import inside


class SlideTask:
    """Holds the slide's claim and its open file from `begin` until `close`."""

    def __init__(
        self,
        source: SlideSource,
        store: Store,
        rules: Rules,
        clock: Stopwatch,
        stop: threading.Event,
    ) -> None:
        self._stop = stop
        self.source = source
        self._store, self._rules, self._clock = store, rules, clock
        self._held = ExitStack()
        self._outlines: list[Outline] | None = None
        self._outline_error: str | None = None
        self._notes: list[str] = []
        self._fingerprint = self._stamp = ""
        self._claimed = False
        self._redo: str | None = None
        self._old: SlideRecord | None = None

    def close(self) -> None:
        self._held.close()

    def begin(self, stain: StainChoice) -> Survey | SlideOutcome | None:
        """What to encode; or how the slide ended without that; or `None` if another job has it."""
        try:
            if (record := self._finished()) is None:
                if not self._claim():
                    return None
                record = self._finished()  # another job may have ended just now
            return self._skip(record) if record else self._survey(stain)
        except Stopped:
            return None
        except Exception as error:
            return self.fail(error)

    def commit(self, found: Survey, rows: Rows) -> SlideOutcome:
        try:
            features = rows.result()
            if len(found.centers) and not rows.kept.any():
                raise SlideError("All its tissue touches corrupt image data. Copy the file again.")
            if (
                self._stamp != self.source.stamp()
                and self._fingerprint != self.source.fingerprint()
            ):
                raise SlideError(
                    "It changed while it was read. Try again once it is fully written."
                )
        except (SlideError, OSError) as error:
            return self.fail(error)
        record = self._record(found, rows)
        values = {"mask": found.overview.mask.view(np.uint8), "thumbnail": found.overview.thumbnail}
        if kept := int(rows.kept.sum()):
            values |= {"centers": found.level0_centers[rows.kept], **features}
        with self._clock("writing"):
            drawn: list[Outline] = []
            if self._redo:  # only now, so that a failed repair loses nothing more
                self._notes.append(self._redo)
                if self._fits(record.geometry):
                    with suppress(DamagedStoreError):
                        drawn = self._store[record.id].outlines
                self._store.discard(record.id)
            self._store.commit(record, values, () if self._rules.regions_only else drawn)
            self._keep_outlines()
        if record.dropped or found.overview.damage:
            self._notes.append(
                f"Part of the image is corrupt: {record.dropped} location(s) dropped."
            )
        if found.stain and found.stain.fallback:
            self._notes.append(f"Stain fit: {found.stain.fallback}.")
        status: Status = "extracted" if kept else "empty"
        notes = tuple(self._notes)
        return SlideOutcome(record.id, status, kept, self._outline_error, notes, record.arithmetic)

    def fail(self, error: Exception) -> SlideOutcome:
        if isinstance(error, StoreError | DeviceError):
            raise error  # a full disk, say: every other slide would fail too
        reason = reason_for(error)
        self._store.note_failure(self.source.id, reason)
        # A library's own words may hold a path, so they are shown and not stored.
        detail = None if isinstance(error, SlideError | OSError) else f"({error})"
        message = " ".join(
            filter(None, [f"{self.source.path}:", reason, detail, self._outline_error])
        )
        return SlideOutcome(self.source.id, "failed", error=message)

    def _finished(self) -> SlideRecord | None:
        """The slide's record, unless the slide is absent or has to be written again."""
        self._store.forget(self.source.id)
        try:
            self._old = self._store.record(self.source.id)
            self._redo = None
            if self._old:
                self._redo = self._rules.reason_to_redo(self.source, self._store[self.source.id])
        except DamagedStoreError:
            self._redo = REPAIRED
        return None if self._redo else self._old

    def _skip(self, record: SlideRecord) -> SlideOutcome | None:
        self._read_outlines(record.geometry)
        limit = record.sampling and record.sampling.regions
        if limit and self._outlines is not None and outlines_digest(self._outlines) != limit:
            raise SlideError(f"It is in the store with the rows of other outlines. {ELSEWHERE}")
        stamp, patient = self.source.stamp(), self.source.patient or record.patient
        if patient != record.patient:
            if not self._claim():
                return None
            self._store.amend(record.id, stamp=stamp, patient=patient)
            self._notes.append(f"Its patient is now {patient}.")
        elif stamp != record.stamp:
            with suppress(StoreError):  # it only spares the next run some reading
                if self._claim():
                    self._store.amend(record.id, stamp=stamp, patient=patient)
        self._keep_outlines()
        return SlideOutcome(
            record.id, "skipped", record.rows, self._outline_error, tuple(self._notes)
        )

    def _fits(self, geometry: Geometry) -> bool:
        """Whether the slide that is being replaced had this size and scale."""
        old = self._old.geometry if self._old else None
        return old is not None and (old.size, old.mpp) == (geometry.size, geometry.mpp)

    def _claim(self) -> bool:
        if not self._claimed:
            self._claimed = self._held.enter_context(self._store.claim(self.source.id, wait=False))
        return self._claimed

    def _survey(self, stain: StainChoice) -> Survey:
        rules, old = self._rules, self._old
        # A repair keeps the µm/px that the slide was given the first time.
        fallback = rules.mpp or (
            old.geometry.mpp[0] if old and old.geometry.mpp_overridden else None
        )
        with self._clock("reading"):
            self._stamp, self._fingerprint = self.source.stamp(), self.source.fingerprint()
            slide = open_slide(self.source.path, mpp=self.source.mpp, fallback_mpp=fallback)
        slide = replace(
            self._held.enter_context(slide), reader=_Stoppable(slide.reader, self._stop)
        )
        if old and old.rows and old.id not in rules.redo and not self._fits(slide.geometry):
            raise another_file(old)
        own = slide.geometry.mpp[0]
        if rules.mpp and not slide.geometry.mpp_overridden and abs(own / rules.mpp - 1) > 0.01:
            self._notes.append(f"It keeps its own {own:.4g} µm/px; a --manifest can replace that.")
        self._read_outlines(slide.geometry)
        if rules.regions_only and not self._outlines:
            raise SlideError("It has no usable outlines, which --regions-only needs.")
        found = survey(slide, rules.stride_um, stain, self._clock)
        if not (rules.regions_only and self._outlines):
            return found
        outlined = inside(self._outlines, found.level0_centers)
        if not outlined.any():
            raise SlideError("No tissue location lies in its outlines. See `featstore preview`.")
        return replace(found, centers=found.centers[outlined])

    def _record(self, found: Survey, rows: Rows) -> SlideRecord:
        stride = self._rules.stride_um
        # Damage may also have hidden tissue from the mask, so each grid point in it counts.
        dropped = {point for box in found.overview.damage for point in centers_within(box, stride)}
        dropped |= set(map(tuple, found.centers[~rows.kept].tolist()))
        regions = outlines_digest(self._outlines or []) if self._rules.regions_only else None
        return SlideRecord(
            id=self.source.id,
            status="done" if rows.kept.any() else "empty",
            fingerprint=self._fingerprint,
            stamp=self._stamp,
            geometry=found.canvas.slide.geometry,
            sampling=Sampling(stride_um=stride, tissue_rule=TISSUE_RULE, regions=regions),
            stain=found.stain,
            arithmetic=rows.arithmetic if rows.kept.any() else {},
            dropped=len(dropped),
            mask_mpp=MASK_MPP,
            thumbnail_mpp=found.overview.thumbnail_mpp,
            origin=self._old.origin if self._old else None,
            pretrained=self._old.pretrained if self._old else False,
            patient=self.source.patient or (self._old.patient if self._old else None),
        )

    def _read_outlines(self, geometry: Geometry) -> None:
        """Outlines are notes on a slide, so a bad file does not cost the slide its embeddings."""
        if self.source.annotation is not None:
            try:
                self._outlines = read_outlines(self.source.annotation, geometry)
            except FeatstoreError as error:
                self._outline_error = str(error)

    def _keep_outlines(self) -> None:
        if self._outlines is not None and self.source.annotation:
            try:
                replace_outlines(
                    self._store, self.source.id, self._outlines, self.source.annotation
                )
            except AnnotationError as error:
                self._outline_error = str(error)


class _Stoppable:
    """A reader that lets a stop cut into the survey of a large slide."""

    def __init__(self, reader: Reader, stop: threading.Event) -> None:
        self._reader, self._stop = reader, stop
        self.sizes = reader.sizes

    def read(self, level: int, box: Box) -> Pixels:
        if self._stop.is_set():
            raise Stopped
        return self._reader.read(level, box)

    def close(self) -> None:
        self._reader.close()
