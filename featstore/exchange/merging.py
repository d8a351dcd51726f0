"""`merge`: the slides of several stores in one, without encoding again."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from featstore.errors import DamagedStoreError, SettingsError, StoreError, WithdrawnError
from featstore.exchange.combining import combine, require_same_first_sets
from featstore.exchange.merge_plan import Merged, MergeEntry, MergePlan, same_mpp
from featstore.exchange.selection import PathLike
from featstore.patient_ids import shared_patients
from featstore.store import SlideRecord, Store, StoredSlide, StoreLike, open_store, withdrawals
from featstore.store.creation import ensure_store, find_store
from featstore.store.health import describe_missing, missing_sets
from featstore.store.layout import LABELS
from featstore.store.records import CENTERS
from featstore.store.set_names import SetChoice
from featstore.text import some
from featstore.units import ScaleChoice

_WRITERS = 4  # they mostly wait for the disk to sync


def merge(
    stores: StoreLike | Iterable[StoreLike],
    into: PathLike,
    *,
    origins: str | Sequence[str] = (),
    sets: SetChoice | None = None,
    scales: ScaleChoice | None = None,
    skip_duplicates: bool = False,
    rename_clashes: bool = False,
    restore: bool = False,
) -> Merged:
    """Copy the slides of some stores into one, and join different feature sets of one slide.

    Unlike features and conflicting ids are refused before anything is written. A damaged slide is
    listed in `failed`, and the others finish. A rerun goes on where one stopped.

    Parameters
    ----------
    stores
        Folders, zips, s3:// URLs or open stores.
    into
        The folder or s3:// URL to make or add to.
    origins
        The lab that the slides came from: one name for all stores, or one for each.
    sets, scales
        Only these feature sets, or only those at these magnifications.
    skip_duplicates
        Keep only the first of a slide's copies.
    rename_clashes
        Name a slide `ORIGIN_ID` if another slide has its id.
    restore
        Also take slides that `remove` has withdrawn from `into`.
    """
    given = [stores] if isinstance(stores, Store | str | os.PathLike) else stores
    sources, target = [open_store(store) for store in given], find_store(into)
    names = [origins] if isinstance(origins, str) else list(origins)
    if not sources or len(names) not in (0, 1, len(sources)) or not all(map(str.strip, names)):
        raise SettingsError("Give stores to merge, and --origin once for all or once for each.")
    stores = [*([] if target is None else [target]), *sources]
    combined = combine(stores, sets, scales)
    result = Merged()
    plan = MergePlan(target, combined.space.names, result, skip_duplicates, rename_clashes)
    plan.add_all(sources, names * len(sources) if len(names) == 1 else names)
    if not (plan.repeats or plan.conflicts):
        require_same_first_sets(stores, combined.space.names)
    if plan.conflicts:
        raise StoreError(plan.refusal())

    made = combined.space, combined.probe, combined.pretraining
    target = ensure_store(into, *made, add=target is not None, added=combined.added)
    with ThreadPoolExecutor(_WRITERS) as pool:
        outcomes = list(pool.map(lambda entry: _copy(entry, target, restore), plan.to_copy))
    for entry, error in zip(plan.to_copy, outcomes, strict=True):
        if isinstance(error, DamagedStoreError):
            result.failed[entry.record.id] = str(error)
        else:
            (result.removed if error else result.added).append(entry.record.id)
    absent = {*result.failed, *result.removed}
    for entry in plan.repeats:
        if entry.record.id not in absent:
            _complete(entry, target, result)
    joined = set(result.joined)
    result.skipped = [slide for slide in result.skipped if slide not in joined]
    records = target.records()
    result.origins = dict(Counter(r.origin for r in records if r.origin and r.rows))
    result.lacking = sorted({*result.lacking} - {record.id for record in records})
    result.notes += _notes(sources, records) + _left_out_or_doubtful(target, result)
    result.notes += describe_missing(missing_sets(records, target.feature_sets))
    return result


def _copy(entry: MergeEntry, target: Store, restore: bool) -> StoreError | None:
    """Returns why the slide was not copied, if it was damaged or withdrawn."""
    record = entry.record
    try:
        slide = entry.store[entry.source_id]
        files, outlines = dict(slide.array_files(record.arrays)), slide.outlines
    except DamagedStoreError as error:
        return error
    with target.claim(record.id):
        present = target.record(record.id)  # another job may be merging the same
        if present is None or present.fingerprint != record.fingerprint:
            try:
                withdrawals.admit(target.files, record.id, entry.barring, restore=restore)
                target.commit_files(record, files, outlines, restore=restore)
            except WithdrawnError as error:
                return error
    return None


def _complete(entry: MergeEntry, target: Store, result: Merged) -> None:
    """A slide that is there already gains feature sets and outlines, but never loses its own."""
    slide = entry.record.id
    try:
        source = entry.store[entry.source_id]
        if {*entry.record.sets} - {*target[slide].record.sets} and _join(
            source, entry.record, target
        ):
            result.joined.append(slide)
        theirs, ours = source.outlines, target[slide].outlines
    except DamagedStoreError as error:
        result.failed[slide] = str(error)
        return
    if theirs and not ours:
        target.set_outlines(slide, theirs)
    elif theirs and theirs != ours:
        result.notes.append(f"{slide} keeps its outlines; {entry.store.name} has other ones.")


def _join(source: StoredSlide, record: SlideRecord, target: Store) -> bool:
    with target.claim(record.id):
        target.forget(record.id)
        present = target[record.id].record
        placed = CENTERS in present.arrays and CENTERS in record.arrays
        if not placed or not same_mpp(present, record):
            return False  # a duplicate that was skipped for that very reason
        joined, taken = present.joined(record.with_only({*record.sets} - {*present.sets}))
        files = {
            name + path.removeprefix(own): data
            for name, own in taken.items()
            for path, data in source.array_files([own])
        }
        target.extend(joined, files)
    return True


def _left_out_or_doubtful(target: Store, result: Merged) -> list[str]:
    notes = []
    if lacking := result.lacking:
        notes.append(
            f"{len(lacking):,} slide(s) ({some(lacking, 3)}) are left out, since they lack the "
            "chosen feature sets."
        )
    added = (target.record(slide) for slide in result.added)
    patients = {record.patient for record in added if record and record.patient}
    if again := sorted(p for p in patients if target.files.exists(withdrawals.of_typed_patient(p))):
        notes.append(
            f"Patient ids that were removed have come in under another origin: {some(again)}. "
            "If they are the same people, run `featstore remove` again."
        )
    return notes


def _notes(sources: Sequence[Store], records: Sequence[SlideRecord]) -> list[str]:
    notes = [
        f"Labels are not merged. Those of {source.name} are its {LABELS}."
        for source in sources
        if LABELS in source.attachments
    ]
    patients = {record.id: record.patient for record in records if record.patient}
    origins = {record.id: record.origin for record in records if record.origin}
    if shared := sorted({patients[slide] for slide in shared_patients(patients, origins)}):
        notes.append(
            f"Some patient ids are used under several origins: {some(shared)}. They keep their own "
            "labels, and share a fold. Stores of one lab should be merged under one --origin."
        )
    strides = sorted(
        {record.sampling.with_split(1).stride_um for record in records if record.sampling}
    )
    if len(strides) > 1:
        notes.append(f"The slides' locations are not equally dense: {some(strides)} µm apart.")
    if len({record.sampling.tissue_rule for record in records if record.sampling}) > 1:
        notes.append("The slides have different tissue rules, which `featstore info` lists.")
    return notes
