"""An encoded slide as a record and arrays, and how they replace or extend what the store has."""

from contextlib import suppress

import numpy as np

from featstore.errors import DamagedStoreError, SlideError
from featstore.extract.encoding import Rows
from featstore.extract.previous import Previous
from featstore.extract.rules import Rules
from featstore.pixels.grid import centers_within
from featstore.pixels.survey import Survey
from featstore.pixels.tissue import MASK_MPP
from featstore.store import Outline, SlideRecord, Store, arrays
from featstore.store.records import CENTERS, QUALITY, Grid, Sampling

Arrays = dict[str, np.ndarray]


def slide_record(
    found: Survey,
    grids: list[Rows],
    sampling: Sampling,
    old: SlideRecord | None,
    *,
    slide_id: str,
    fingerprint: str,
    stamp: str,
    patient: str | None,
) -> SlideRecord:
    """The slide's origin and the like carry over from its `old` record."""
    stride = sampling.stride_um
    # Damage may also have hidden tissue from the mask, so each grid point in it counts.
    dropped = {point for box in found.overview.damage for point in centers_within(box, stride)}
    dropped |= {tuple(point) for rows in grids for point in rows.centers[~rows.kept].tolist()}
    further = {
        f"{CENTERS}-{n}": Grid(sampling=sampling.with_split(rows.split), sets=[*rows.arithmetic])
        for n, rows in enumerate(grids[1:], 2)
    }
    done = grids[0].kept.any()
    return SlideRecord(
        id=slide_id,
        status="done" if done else "empty",
        fingerprint=fingerprint,
        stamp=stamp,
        geometry=found.canvas.slide.geometry,
        sampling=sampling.with_split(grids[0].split),
        grids=further if done else {},
        stain=found.stain,
        arithmetic={n: how for rows in grids if done for n, how in rows.arithmetic.items()},
        dropped=len(dropped),
        mask_mpp=MASK_MPP,
        thumbnail_mpp=found.overview.thumbnail_mpp,
        origin=old.origin if old else None,
        pretrained=old.pretrained if old else False,
        patient=patient or (old.patient if old else None),
    )


def slide_arrays(
    record: SlideRecord, found: Survey, grids: list[Rows], features: Arrays, tissue_rule: int
) -> Arrays:
    """By their names in the store. A slide without rows has its mask and thumbnail only."""
    values = {"mask": found.overview.mask.view(np.uint8), "thumbnail": found.overview.thumbnail}
    if grids[0].kept.any():
        values |= features
        for name, rows in zip((CENTERS, *record.grids), grids, strict=True):
            values[name] = rows.centers[rows.kept] / found.canvas.slide.geometry.mpp
        if tissue_rule > 1:  # rule 1 does not measure ink
            values[QUALITY] = found.quality(grids[0].centers[grids[0].kept])
    return values


def write_slide(
    store: Store, rules: Rules, previous: Previous, record: SlideRecord, values: Arrays
) -> list[str]:
    """Returns notes on what that did to the previous slide."""
    notes = [previous.redo] if previous.redo else []
    if old := previous.to_extend(rules, record.fingerprint):
        _extend(store, old, record, values, repair=bool(previous.redo))
        return notes
    drawn: list[Outline] = []
    if previous.redo:  # only now, so that a failed repair loses nothing more
        if previous.fits(record.level0):
            with suppress(DamagedStoreError):
                drawn = store[record.id].outlines
        made = {*rules.sets, *rules.redo_tissue}
        if previous.record and (lost := sorted({*previous.record.sets} - made)):
            notes.append(f"It no longer has {', '.join(lost)}, made from the old file.")
        store.discard(record.id)
    store.commit(record, values, () if rules.regions_only else drawn, restore=rules.restore)
    return notes


def _extend(
    store: Store, old: SlideRecord, new: SlideRecord, values: Arrays, *, repair: bool
) -> None:
    new = arrays.listed(new, values)
    record, taken = old.joined(new)
    if repair:  # what all sets share may be the damaged part
        shared = {name: new.arrays[name] for name in ("mask", "thumbnail")}
        if QUALITY in old.arrays and record.grid_of(new.sets[0]) == CENTERS:
            shared[QUALITY] = new.arrays[QUALITY]
        pictures = {"mask_mpp": new.mask_mpp, "thumbnail_mpp": new.thumbnail_mpp}
        record = record.model_copy(update=pictures | {"arrays": record.arrays | shared})
        taken |= {name: name for name in shared}
        taken |= {record.grid_of(name): new.grid_of(name) for name in new.sets}
    record = record.model_copy(update={"stamp": new.stamp, "patient": new.patient})
    store.extend(record, arrays.to_files({n: values[own] for n, own in taken.items()}))
    if repair:
        try:
            store[record.id].check_arrays()
        except DamagedStoreError as error:
            raise SlideError(
                "It is damaged in a feature set that this run does not compute. To repair all, "
                "run it again with --like and the store's own path."
            ) from error
