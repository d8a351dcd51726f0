"""One slide's way into a store: claim, compare with what is there, survey, commit."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from featstore.annotations.adding import stored_tissue
from featstore.errors import (
    DamagedStoreError,
    SlideError,
    StoreError,
    UnknownNameError,
    WithdrawnError,
)
from featstore.extract.committing import slide_arrays, slide_record, write_slide
from featstore.extract.encoding import DeviceError, Rows, Stopped
from featstore.extract.outlines import SlideOutlines
from featstore.extract.previous import Previous
from featstore.extract.progress import SlideOutcome, Status
from featstore.extract.rules import ELSEWHERE, REPAIRED, Rules, another_file, too_coarse_for
from featstore.pixels.nesting import parents
from featstore.pixels.settings import StainChoice
from featstore.pixels.stopwatch import Stopwatch
from featstore.pixels.survey import Survey, reason_for, survey
from featstore.slides.discovery import SlideSource
from featstore.slides.notes import notes_on
from featstore.slides.reader import Box, Pixels, Reader
from featstore.slides.slide import open_slide
from featstore.store import Geometry, SlideRecord, Store, withdrawals
from featstore.store.layout import slide_key
from featstore.store.records import Sampling


class _AlreadyStored(SlideError):
    """The store has the file under another id."""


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
        self._outlines = SlideOutlines(source)
        self._coarse: list[str] = []
        self._coarse_error: str | None = None
        self._notes: list[str] = []
        self._fingerprint = self._stamp = ""
        self._id = source.id  # in the store, where `rename` may have given it another
        self._sampling: Sampling | None = None
        self._claimed = False
        self._previous = Previous()

    @property
    def sets(self) -> list[str]:
        """Those to encode: all that the scan is fine enough for, less those of a sound slide."""
        return [n for n in self._previous.sets_to_write(self._rules) if n not in self._coarse]

    def _note_resolution(self, geometry: Geometry) -> None:
        wanted = self._previous.sets_to_write(self._rules)
        self._coarse = [name for name in self._rules.too_coarse(geometry) if name in wanted]
        self._coarse_error = too_coarse_for(self._coarse, geometry) if self._coarse else None

    def _error(self) -> str | None:
        """What went wrong with a slide that is in the store all the same."""
        coarse = self._coarse_error and f"{self.source.path}: {self._coarse_error}"
        return " ".join(filter(None, [coarse, self._outlines.error])) or None

    def close(self) -> None:
        self._held.close()

    def begin(self, stain: StainChoice) -> Survey | SlideOutcome | None:
        """What to encode; or how the slide ended without that; or `None` to ask again later."""
        try:
            if (record := self._finished()) is None:
                claimed = self._id
                if not self._claim():
                    return None
                record = self._finished()  # another job may have ended just now
                if self._id != claimed:
                    return None
            if record:
                return self._skip(record)
            found = self._survey(stain)
            if not self._rules.assume_he:
                found.require_he(stain)
            return found
        except (Stopped, UnknownNameError):  # the second after a `remove` or `rename` just now
            return None
        except Exception as error:
            return self.fail(error)

    def commit(self, found: Survey, grids: list[Rows]) -> SlideOutcome:
        try:
            features = {name: values for rows in grids for name, values in rows.result().items()}
            if any(len(rows.centers) and not rows.kept.any() for rows in grids):
                raise SlideError("All its tissue touches corrupt image data. Copy the file again.")
            if (
                self._stamp != self.source.stamp()
                and self._fingerprint != self.source.fingerprint()
            ):
                raise SlideError(
                    "It changed while it was read. Try again once it is fully written."
                )
            self._outlines.check_origin(found)
            rule = self._previous.tissue_rule(self._sampling)
            record = self._record(found, grids, rule)
            values = slide_arrays(record, found, grids, features, rule)
            with self._clock("writing"):
                self._notes += write_slide(self._store, self._rules, self._previous, record, values)
                self._outlines.save(self._store, self._id)
        except (SlideError, OSError, WithdrawnError) as error:
            return self.fail(error)
        if record.dropped or found.overview.damage:
            self._notes.append(
                f"Part of the image is corrupt: {record.dropped} location(s) dropped."
            )
        if found.stain and found.stain.fallback:
            self._notes.append(f"Stain fit: {found.stain.fallback}.")
        self._notes += notes_on(record.level0) + self._outlines.notes()
        kept = int(grids[0].kept.sum())
        status: Status = "extracted" if kept else "empty"
        notes = tuple(self._notes)
        problem = self._error() if kept else self._outlines.error
        written = sum(map(len, features.values()))
        return SlideOutcome(
            self.source.id, status, kept, problem, notes, record.arithmetic, written
        )

    def fail(self, error: Exception) -> SlideOutcome:
        if isinstance(error, WithdrawnError):
            self._store.files.delete(f"failures/{slide_key(self._id)}")  # it is the patient's too
            return SlideOutcome(self.source.id, "removed")
        if isinstance(error, StoreError | DeviceError):
            raise error  # a full disk, say: every other slide would fail too
        reason = reason_for(error)
        if not isinstance(error, _AlreadyStored):  # its note would outlast the slide that it names
            self._store.note_failure(self._id, reason)
        # A library's own words may hold a path, so they are shown and not stored.
        detail = None if isinstance(error, SlideError | OSError) else f"({error})"
        message = " ".join(
            filter(None, [f"{self.source.path}:", reason, detail, self._outlines.error])
        )
        return SlideOutcome(self.source.id, "failed", error=message)

    def _finished(self) -> SlideRecord | None:
        """The slide's record, unless the slide is absent, lacks a set or has to be redone."""
        store, old, redo = self._store, None, None
        try:
            renaming = store.renaming(self.source.id)
            moved = renaming and renaming.fingerprint == self.source.fingerprint()
            self._id = renaming.id if renaming and moved else self.source.id
            store.forget(self._id)
            if old := store.record(self._id):
                redo = self._rules.reason_to_redo(self.source, store[self._id])
        except DamagedStoreError:
            redo = REPAIRED
        self._previous = Previous(old, redo)
        if old and not redo:
            self._note_resolution(old.level0)
        return None if redo or self.sets else old

    def _skip(self, record: SlideRecord) -> SlideOutcome | None:
        if self.source.annotation:
            self._outlines.read(record.level0, stored_tissue(self._store[record.id]))
        limit = record.sampling and record.sampling.regions
        if limit and self._outlines.differ_from(limit):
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
        if self._outlines.save(self._store, self._id):
            self._notes += self._outlines.notes()
        status: Status = "failed" if self._coarse else "skipped"
        return SlideOutcome(self.source.id, status, record.rows, self._error(), tuple(self._notes))

    def _claim(self) -> bool:
        if not self._claimed:
            self._claimed = self._held.enter_context(self._store.claim(self._id, wait=False))
        return self._claimed

    def _survey(self, stain: StainChoice) -> Survey:
        rules, previous, old = self._rules, self._previous, self._previous.record
        # A repair keeps the µm/px that the slide was given the first time.
        fallback = rules.mpp or (old.level0.mpp[0] if old and old.level0.mpp_overridden else None)
        with self._clock("reading"):
            self._stamp, self._fingerprint = self.source.stamp(), self.source.fingerprint()
            if old is None and not previous.redo:
                self._require_new()
            slide = open_slide(self.source.path, mpp=self.source.mpp, fallback_mpp=fallback)
        slide = replace(
            self._held.enter_context(slide), reader=_Stoppable(slide.reader, self._stop)
        )
        if old and old.rows and old.id not in rules.redo and not previous.fits(slide.geometry):
            raise another_file(old)
        self._note_resolution(slide.geometry)
        if not self.sets:
            raise SlideError(self._coarse_error)
        own = slide.geometry.mpp[0]
        if rules.mpp and not slide.geometry.mpp_overridden and abs(own / rules.mpp - 1) > 0.01:
            self._notes.append(f"It keeps its own {own:.4g} µm/px; a --manifest can replace that.")
        self._outlines.read(slide.geometry)
        extended = previous.to_extend(rules, self._fingerprint)
        grid = rules.grid_in(extended) if extended else None
        self._sampling = grid[1].with_split(1) if grid else None
        stride = (self._sampling or rules).stride_um
        rule = previous.tissue_rule(self._sampling)
        look = partial(survey, slide, stride, stain, self._clock, tissue_rule=rule)
        if old and grid:
            try:
                stored = self._store[old.id].array(grid[0])
            except DamagedStoreError as error:
                if not previous.redo:  # in a repair the same survey gives them again
                    raise SlideError(
                        "Its stored locations are damaged. Run `featstore extract --repair` first."
                    ) from error
            else:
                if not previous.redo:  # a repair writes the mask and the quality anew
                    with suppress(DamagedStoreError):
                        look = partial(look, mask=self._store[old.id].mask)
                centers = np.rint(stored * old.level0.mpp).astype(np.int64)
                return look(centers=parents(centers, stride) if grid[1].split > 1 else centers)
        if not (self._sampling.regions if self._sampling else rules.regions_only):
            return look()
        self._outlines.require()  # before the survey, which is slow
        return self._outlines.restrict(look())

    def _require_new(self) -> None:
        source, rules = self.source, self._rules
        barring = withdrawals.barring(source.id, self._fingerprint, source.patient, None)
        withdrawals.admit(self._store.files, source.id, barring, restore=rules.restore)
        if other := rules.others.get(self._fingerprint):
            raise _AlreadyStored(
                f"The store already has this file as {other}. To give it the id {source.id}, "
                "use `featstore rename`."
            )

    def _record(self, found: Survey, grids: list[Rows], tissue_rule: int) -> SlideRecord:
        regions = self._outlines.digest() if self._rules.regions_only else None
        sampling = self._sampling or Sampling(
            stride_um=self._rules.stride_um, tissue_rule=tissue_rule, regions=regions
        )
        return slide_record(
            found,
            grids,
            sampling,
            self._previous.record,
            slide_id=self._id,
            fingerprint=self._fingerprint,
            stamp=self._stamp,
            patient=self.source.patient,
        )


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
