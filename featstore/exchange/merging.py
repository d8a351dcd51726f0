"""`merge`: the slides of several stores in one, without encoding again."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from featstore.errors import DamagedStoreError, SettingsError, StoreError, WithdrawnError
from featstore.exchange.combining import combine, require_same_first_sets
from featstore.exchange.selection import PathLike
from featstore.identity.copies import find_copies
from featstore.identity.keys import Keys
from featstore.identity.origins import origin_name, with_origins
from featstore.identity.pretraining import seen_in_pretraining
from featstore.patient_ids import patient_key, shared_patients
from featstore.store import SlideRecord, Store, StoredSlide, StoreLike, open_store, withdrawals
from featstore.store.creation import ensure_store, find_store
from featstore.store.health import describe_missing, missing_sets
from featstore.store.layout import LABELS
from featstore.store.records import CENTERS
from featstore.store.set_names import SetChoice
from featstore.text import normalise, some
from featstore.units import ScaleChoice

_WRITERS = 4  # they mostly wait for the disk to sync


@dataclass
class Merged:
    """Slide ids. `duplicates` maps those left out to the id under which the slide is kept.

    `joined` ones gained feature sets. `removed` ones were left out after a `remove`, and `lacking`
    ones because they have none of the chosen sets.
    """

    added: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    joined: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)
    duplicates: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    """By new id, the id that the slide has in its source."""
    failed: dict[str, str] = field(default_factory=dict)
    origins: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Entry:
    """A slide of `store`, its id there, and its record in the merged store.

    `original` is a number that the copies of one slide share. `barring` are withdrawals that keep
    it out, beside those that its record gives.
    """

    store: Store
    source_id: str
    record: SlideRecord
    original: int
    barring: tuple[str, ...] = ()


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
    plan = _Plan(target, combined.space.names, result, skip_duplicates, rename_clashes)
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


class _Plan:
    """Decides what happens to each slide, before anything is written."""

    def __init__(
        self, target: Store | None, sets: list[str], result: Merged, skip: bool, rename: bool
    ) -> None:
        self._sets, self._result, self._skip, self._rename = sets, result, skip, rename
        self._by_id: dict[str, _Entry] = {}
        self._by_original: dict[int, _Entry] = {}
        self._target = target
        self.conflicts: dict[str, list[str]] = defaultdict(list)
        self.to_copy: list[_Entry] = []
        self.repeats: list[_Entry] = []

    def add_all(self, sources: Sequence[Store], names: Sequence[str]) -> None:
        stores = [*([] if self._target is None else [self._target]), *sources]
        found = [self._slides(store) for store in stores]
        keys = Keys(beside=(store.location for store in stores))
        shared = [name for name in self._sets if all(name in s.space.sets for s in stores)]
        shared.sort(key=lambda name: not any(name in store.header.added for store in stores))
        copies = iter(find_copies([s for own in found for s in own], shared, keys))
        listed = [
            [
                _Entry(store, record.id, record, next(copies))
                for record in with_origins(store, [slide.record for slide in own])
            ]
            for store, own in zip(stores, found, strict=True)
        ]
        taken = {normalise(e.record.origin) for own in listed for e in own if e.record.origin}
        for entry in [] if self._target is None else listed.pop(0):
            self._keep(entry)
        for at, (source, entries) in enumerate(zip(sources, listed, strict=True)):
            # A name that an earlier run gave this source's slides is still its own.
            earlier = (self._by_original.get(e.original) for e in entries if not e.record.origin)
            own = {
                normalise(e.record.origin or "") for e in earlier if e and e.store not in sources
            }
            name = names[at] if names else origin_name(source, taken - own)
            taken.add(normalise(name))
            overrule = names and len({entry.record.origin for entry in entries}) == 1
            was_seen = seen_in_pretraining(source.header)
            for entry in entries:
                record = entry.record.with_only(set(self._sets) & source.space.sets.keys())
                changes = {
                    "id": self._current_id(record),
                    "origin": name if overrule else record.origin or name,
                    "pretrained": was_seen(record, record.patient),
                }
                if record.sets or not entry.record.rows:
                    stated = bool(names or record.origin or source.header.pack)
                    record = record.model_copy(update=changes)
                    barring = tuple(self._barring(record, keys, stated))
                    self._add(replace(entry, record=record, barring=barring))
                else:
                    self._result.lacking.append(record.id)

    def _current_id(self, record: SlideRecord) -> str:
        if self._target is None or not (renaming := self._target.renaming(record.id)):
            return record.id
        renamed = self._target[renaming.id].record
        same = renamed.fingerprint == record.fingerprint or _other_features_of(renamed, record)
        return renaming.id if same else record.id

    def _barring(self, record: SlideRecord, keys: Keys, origin_stated: bool) -> Iterator[str]:
        if self._target is None:
            return
        yield from map(withdrawals.of_file, keys.fingerprints(record.id))
        if record.patient:
            # A folder that states no origin may be this lab's own, and so is a pack with its key.
            own, *real = keys.patients(record.patient)
            yield from map(withdrawals.of_typed_patient, real if origin_stated else [own, *real])
        first = self._target.space.sets.keys() - self._target.header.added
        if first.isdisjoint(record.sets):
            yield from withdrawals.of_locations(record)

    def _add(self, entry: _Entry) -> None:
        record, same = entry.record, self._by_original.get(entry.original)
        holder = self._by_id.get(record.id)
        if holder and _other_features_of(holder.record, record):
            entry = replace(entry, original=holder.original)
        if holder and holder.original != entry.original and self._rename:
            record = record.model_copy(update={"id": f"{record.origin}_{record.id}"})
            entry, holder = replace(entry, record=record), self._by_id.get(record.id)
        if holder and holder.original == entry.original:
            if self._skip or _same_grids(holder.record, record):
                self._result.skipped.append(record.id)
                self.repeats.append(entry)
            else:
                self._conflict("One slide with different locations or µm/px", entry, holder)
        elif same and self._skip:
            self._result.duplicates[entry.source_id] = same.record.id
            kept = record.model_copy(update={"id": same.record.id})
            self.repeats.append(replace(entry, record=kept))
            return
        elif same:
            self._conflict("One slide under two ids", entry, same)
        elif holder:
            self._conflict("Two slides under one id", entry, holder)
        else:
            self._keep(entry)
            self.to_copy.append(entry)
        if record.id != entry.source_id:
            self._result.renamed[record.id] = entry.source_id

    def _slides(self, store: Store) -> list[StoredSlide]:
        """A damaged slide of a source is left out. One of the target is an error."""
        if store is self._target:
            return [store[record.id] for record in store.records()]
        slides = []
        for record in store.records(self._result.failed):
            try:
                slides.append(store[record.id])
            except DamagedStoreError as error:
                self._result.failed[record.id] = str(error)
        return slides

    def _keep(self, entry: _Entry) -> None:
        self._by_id[entry.record.id] = entry
        self._by_original.setdefault(entry.original, entry)

    def _conflict(self, kind: str, entry: _Entry, other: _Entry) -> None:
        pair = (f"{e.source_id} in {e.store.name}" for e in (other, entry))
        self.conflicts[kind].append(" and ".join(pair))

    def refusal(self) -> str:
        lines = ["Nothing was merged."]
        for kind, pairs in self.conflicts.items():
            way = "--skip-duplicates keeps the first"
            if kind.startswith("Two"):
                way = "--rename-clashes puts the second one's origin before its id"
            lines += [f"{kind} ({way}):", *(f"  {pair}" for pair in pairs[:10])]
            lines += [f"  and {len(pairs) - 10:,} more"] if len(pairs) > 10 else []
        return "\n".join(lines)


def _same_mpp(a: SlideRecord, b: SlideRecord) -> bool:
    return (a.geometry and a.geometry.mpp) == (b.geometry and b.geometry.mpp)


def _same_grids(a: SlideRecord, b: SlideRecord) -> bool:
    shared = {*a.sets} & {*b.sets}
    same = all(a.arrays.get(a.grid_of(name)) == b.arrays.get(b.grid_of(name)) for name in shared)
    return same and _same_mpp(a, b) and bool(a.rows) == bool(b.rows)


def _other_features_of(a: SlideRecord, b: SlideRecord) -> bool:
    """Vectors made elsewhere name no file. With one id and equal centres they are one slide."""
    imported = a.sampling is None or b.sampling is None
    patients = {patient_key(patient) for patient in (a.patient, b.patient) if patient}
    same_centers = CENTERS in a.arrays and a.arrays[CENTERS] == b.arrays.get(CENTERS)
    agree = all(
        a.arrays[name].checksum == b.arrays[name].checksum for name in {*a.sets} & {*b.sets}
    )
    return bool(imported and same_centers and len(patients) < 2 and agree)


def _copy(entry: _Entry, target: Store, restore: bool) -> StoreError | None:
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


def _complete(entry: _Entry, target: Store, result: Merged) -> None:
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
        if not placed or not _same_mpp(present, record):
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
