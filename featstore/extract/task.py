"""One slide's way into a store: claim, compare with what is there, survey, commit."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from featstore.annotations import AnnotationError, read_outlines
from featstore.annotations.adding import replace_outlines, stored_tissue
from featstore.annotations.origin import Tissue
from featstore.annotations.shapes import repair_notes
from featstore.errors import (
    DamagedStoreError,
    FeatstoreError,
    SlideError,
    StoreError,
    UnknownNameError,
    WithdrawnError,
)
from featstore.extract.encoding import DeviceError, Rows, Stopped
from featstore.extract.progress import SlideOutcome, Status
from featstore.extract.rules import (
    ELSEWHERE,
    OUTDATED,
    REPAIRED,
    Rules,
    another_file,
    too_coarse_for,
)
from featstore.pixels.grid import centers_within
from featstore.pixels.nesting import parents
from featstore.pixels.settings import StainChoice
from featstore.pixels.stopwatch import Stopwatch
from featstore.pixels.survey import Survey, reason_for, survey
from featstore.pixels.tissue import MASK_MPP, TISSUE_RULE
from featstore.slides.discovery import SlideSource
from featstore.slides.notes import notes_on
from featstore.slides.reader import Box, Pixels, Reader
from featstore.slides.slide import open_slide
from featstore.store import Geometry, Outline, SlideRecord, Store, arrays, withdrawals
from featstore.store.documents import outlines_digest
from featstore.store.layout import slide_key
from featstore.store.records import CENTERS, QUALITY, Grid, Sampling
from featstore.store.regions import inside

_NO_OUTLINES = "It has no usable outlines, which --regions-only needs."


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
        self._outlines: list[Outline] | None = None
        self._outline_error: str | None = None
        self._coarse: list[str] = []
        self._coarse_error: str | None = None
        self._notes: list[str] = []
        self._fingerprint = self._stamp = ""
        self._id = source.id  # in the store, where `rename` may have given it another
        self._sampling: Sampling | None = None
        self._claimed = False
        self._redo: str | None = None
        self._old: SlideRecord | None = None

    @property
    def sets(self) -> list[str]:
        """Those to encode: all that the scan is fine enough for, less those of a sound slide."""
        return [name for name in self._lacking() if name not in self._coarse]

    def _lacking(self) -> list[str]:
        sound = self._old if not self._redo else None
        return self._rules.missing(sound) if sound else [*self._rules.sets]

    def _note_resolution(self, geometry: Geometry) -> None:
        self._coarse = [n for n in self._rules.too_coarse(geometry) if n in self._lacking()]
        self._coarse_error = too_coarse_for(self._coarse, geometry) if self._coarse else None

    def _error(self) -> str | None:
        """What went wrong with a slide that is in the store all the same."""
        coarse = self._coarse_error and f"{self.source.path}: {self._coarse_error}"
        return " ".join(filter(None, [coarse, self._outline_error])) or None

    @property
    def _tissue_rule(self) -> int:
        """A slide that gains sets or is repaired keeps its rule, and so its locations."""
        old = self._old
        repaired = old.sampling if old and self._redo == REPAIRED else None
        had = self._sampling or repaired
        return min(had.tissue_rule, TISSUE_RULE) if had else TISSUE_RULE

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
            self._check_outlines(found)
            record = self._record(found, grids)
            values = {
                "mask": found.overview.mask.view(np.uint8),
                "thumbnail": found.overview.thumbnail,
            }
            if kept := int(grids[0].kept.sum()):
                values |= features
                for name, rows in zip((CENTERS, *record.grids), grids, strict=True):
                    values[name] = rows.centers[rows.kept] / found.canvas.slide.geometry.mpp
                if self._tissue_rule > 1:  # rule 1 does not measure ink
                    values[QUALITY] = found.quality(grids[0].centers[grids[0].kept])
            with self._clock("writing"):
                self._notes += filter(None, [self._redo])
                if self._old and self._extends():
                    self._extend(self._old, record, values)
                else:
                    self._replace(record, values)
                self._keep_outlines()
        except (SlideError, OSError, WithdrawnError) as error:
            return self.fail(error)
        if record.dropped or found.overview.damage:
            self._notes.append(
                f"Part of the image is corrupt: {record.dropped} location(s) dropped."
            )
        if found.stain and found.stain.fallback:
            self._notes.append(f"Stain fit: {found.stain.fallback}.")
        self._notes += notes_on(record.level0) + repair_notes(self._outlines or ())
        status: Status = "extracted" if kept else "empty"
        notes = tuple(self._notes)
        problem = self._error() if kept else self._outline_error
        written = sum(map(len, features.values()))
        return SlideOutcome(
            self.source.id, status, kept, problem, notes, record.arithmetic, written
        )

    def _extends(self) -> bool:
        """Whether the slide keeps other sets, so that it must be changed in place."""
        old = self._old
        if old is None or not old.rows or not self._redo:
            return bool(old and old.rows)
        keeps_grid = old.fingerprint == self._fingerprint and self._redo != OUTDATED
        return keeps_grid and not {*old.sets} <= {*self._rules.sets}

    def _replace(self, record: SlideRecord, values: dict[str, np.ndarray]) -> None:
        drawn: list[Outline] = []
        if self._redo:  # only now, so that a failed repair loses nothing more
            if self._fits(record.level0):
                with suppress(DamagedStoreError):
                    drawn = self._store[record.id].outlines
            made = {*self._rules.sets, *self._rules.redo_tissue}
            if self._old and (lost := sorted({*self._old.sets} - made)):
                self._notes.append(f"It no longer has {', '.join(lost)}, made from the old file.")
            self._store.discard(record.id)
        outlines = () if self._rules.regions_only else drawn
        self._store.commit(record, values, outlines, restore=self._rules.restore)

    def _extend(self, old: SlideRecord, new: SlideRecord, values: dict[str, np.ndarray]) -> None:
        new = arrays.listed(new, values)
        record, taken = old.joined(new)
        if self._redo:  # what all sets share may be the damaged part
            shared = {name: new.arrays[name] for name in ("mask", "thumbnail")}
            if QUALITY in old.arrays and record.grid_of(new.sets[0]) == CENTERS:
                shared[QUALITY] = new.arrays[QUALITY]
            pictures = {"mask_mpp": new.mask_mpp, "thumbnail_mpp": new.thumbnail_mpp}
            record = record.model_copy(update=pictures | {"arrays": record.arrays | shared})
            taken |= {name: name for name in shared}
            taken |= {record.grid_of(name): new.grid_of(name) for name in new.sets}
        record = record.model_copy(update={"stamp": new.stamp, "patient": new.patient})
        self._store.extend(record, arrays.to_files({n: values[own] for n, own in taken.items()}))
        if self._redo:
            try:
                self._store[record.id].check_arrays()
            except DamagedStoreError as error:
                raise SlideError(
                    "It is damaged in a feature set that this run does not compute. To repair all, "
                    "run it again with --like and the store's own path."
                ) from error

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
            filter(None, [f"{self.source.path}:", reason, detail, self._outline_error])
        )
        return SlideOutcome(self.source.id, "failed", error=message)

    def _finished(self) -> SlideRecord | None:
        """The slide's record, unless the slide is absent, lacks a set or has to be redone."""
        store, self._old, self._redo = self._store, None, None
        try:
            renaming = store.renaming(self.source.id)
            moved = renaming and renaming.fingerprint == self.source.fingerprint()
            self._id = renaming.id if renaming and moved else self.source.id
            store.forget(self._id)
            if old := store.record(self._id):
                self._old = old
                self._redo = self._rules.reason_to_redo(self.source, store[self._id])
        except DamagedStoreError:
            self._redo = REPAIRED
        if self._old and not self._redo:
            self._note_resolution(self._old.level0)
        return None if self._redo or self.sets else self._old

    def _skip(self, record: SlideRecord) -> SlideOutcome | None:
        if self.source.annotation:
            self._read_outlines(record.level0, stored_tissue(self._store[record.id]))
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
        if self._keep_outlines():
            self._notes += repair_notes(self._outlines or ())
        status: Status = "failed" if self._coarse else "skipped"
        return SlideOutcome(self.source.id, status, record.rows, self._error(), tuple(self._notes))

    def _fits(self, geometry: Geometry) -> bool:
        """Whether the slide that is being replaced had this size and scale."""
        old = self._old.geometry if self._old else None
        return old is not None and (old.size, old.mpp) == (geometry.size, geometry.mpp)

    def _claim(self) -> bool:
        if not self._claimed:
            self._claimed = self._held.enter_context(self._store.claim(self._id, wait=False))
        return self._claimed

    def _survey(self, stain: StainChoice) -> Survey:
        rules, old = self._rules, self._old
        # A repair keeps the µm/px that the slide was given the first time.
        fallback = rules.mpp or (old.level0.mpp[0] if old and old.level0.mpp_overridden else None)
        with self._clock("reading"):
            self._stamp, self._fingerprint = self.source.stamp(), self.source.fingerprint()
            if old is None and not self._redo:
                self._require_new()
            slide = open_slide(self.source.path, mpp=self.source.mpp, fallback_mpp=fallback)
        slide = replace(
            self._held.enter_context(slide), reader=_Stoppable(slide.reader, self._stop)
        )
        if old and old.rows and old.id not in rules.redo and not self._fits(slide.geometry):
            raise another_file(old)
        self._note_resolution(slide.geometry)
        if not self.sets:
            raise SlideError(self._coarse_error)
        own = slide.geometry.mpp[0]
        if rules.mpp and not slide.geometry.mpp_overridden and abs(own / rules.mpp - 1) > 0.01:
            self._notes.append(f"It keeps its own {own:.4g} µm/px; a --manifest can replace that.")
        self._read_outlines(slide.geometry)
        grid = rules.grid_in(old) if old and self._extends() else None
        self._sampling = grid[1].with_split(1) if grid else None
        stride = (self._sampling or rules).stride_um
        look = partial(survey, slide, stride, stain, self._clock, tissue_rule=self._tissue_rule)
        if old and grid:
            with suppress(DamagedStoreError):  # then the same survey gives them again
                stored = self._store[old.id].array(grid[0])
                centers = np.rint(stored * old.level0.mpp).astype(np.int64)
                return look(centers=parents(centers, stride) if grid[1].split > 1 else centers)
        if rules.regions_only and not self._outlines:
            raise SlideError(_NO_OUTLINES)
        found = look()
        if not (rules.regions_only and self._outlines):
            return found
        self._check_outlines(found)
        if not self._outlines:
            raise SlideError(_NO_OUTLINES)
        outlined = inside(self._outlines, found.level0_centers)
        if not outlined.any():
            raise SlideError("No tissue location lies in its outlines. See `featstore preview`.")
        return replace(found, centers=found.centers[outlined])

    def _require_new(self) -> None:
        source, rules = self.source, self._rules
        barring = withdrawals.barring(source.id, self._fingerprint, source.patient, None)
        withdrawals.admit(self._store.files, source.id, barring, restore=rules.restore)
        if other := rules.others.get(self._fingerprint):
            raise _AlreadyStored(
                f"The store already has this file as {other}. To give it the id {source.id}, "
                "use `featstore rename`."
            )

    def _record(self, found: Survey, grids: list[Rows]) -> SlideRecord:
        stride = (self._sampling or self._rules).stride_um
        # Damage may also have hidden tissue from the mask, so each grid point in it counts.
        dropped = {point for box in found.overview.damage for point in centers_within(box, stride)}
        dropped |= {tuple(point) for rows in grids for point in rows.centers[~rows.kept].tolist()}
        regions = outlines_digest(self._outlines or []) if self._rules.regions_only else None
        sampling = self._sampling or Sampling(
            stride_um=stride, tissue_rule=self._tissue_rule, regions=regions
        )
        further = {
            f"{CENTERS}-{n}": Grid(
                sampling=sampling.with_split(rows.split), sets=[*rows.arithmetic]
            )
            for n, rows in enumerate(grids[1:], 2)
        }
        done = grids[0].kept.any()
        return SlideRecord(
            id=self._id,
            status="done" if done else "empty",
            fingerprint=self._fingerprint,
            stamp=self._stamp,
            geometry=found.canvas.slide.geometry,
            sampling=sampling.with_split(grids[0].split),
            grids=further if done else {},
            stain=found.stain,
            arithmetic={n: how for rows in grids if done for n, how in rows.arithmetic.items()},
            dropped=len(dropped),
            mask_mpp=MASK_MPP,
            thumbnail_mpp=found.overview.thumbnail_mpp,
            origin=self._old.origin if self._old else None,
            pretrained=self._old.pretrained if self._old else False,
            patient=self.source.patient or (self._old.patient if self._old else None),
        )

    def _read_outlines(self, geometry: Geometry, tissue: Tissue | None = None) -> None:
        """Outlines are notes on a slide, so a bad file does not cost the slide its embeddings."""
        if (path := self.source.annotation) is not None:
            try:
                self._outlines = read_outlines(
                    path, geometry, self.source.annotation_origin, tissue
                )
            except FeatstoreError as error:
                self._outlines, self._outline_error = None, str(error)

    def _check_outlines(self, found: Survey) -> None:
        """Only the tissue shows whether they were measured from another origin."""
        geometry = found.canvas.slide.geometry
        if self._outlines and any(geometry.bounds_origin):
            self._read_outlines(geometry, Tissue(found.overview.mask, MASK_MPP))

    def _keep_outlines(self) -> bool:
        """Whether that changed the store."""
        if self._outlines is not None and self.source.annotation:
            try:
                return replace_outlines(
                    self._store, self._id, self._outlines, self.source.annotation
                )
            except AnnotationError as error:
                self._outline_error = str(error)
        return False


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
