"""What `merge` does with each slide, decided before anything is written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from featstore.errors import DamagedStoreError
from featstore.identity.copies import find_copies
from featstore.identity.keys import Keys
from featstore.identity.origins import origin_name, with_origins
from featstore.identity.pretraining import seen_in_pretraining
from featstore.patient_ids import patient_key
from featstore.store import SlideRecord, Store, StoredSlide, withdrawals
from featstore.store.records import CENTERS
from featstore.text import normalise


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
class MergeEntry:
    """A slide of `store`, its id there, and its record in the merged store.

    `original` is a number that the copies of one slide share. `barring` are withdrawals that keep
    it out, beside those that its record gives.
    """

    store: Store
    source_id: str
    record: SlideRecord
    original: int
    barring: tuple[str, ...] = ()


class MergePlan:
    """Decides what happens to each slide, before anything is written."""

    def __init__(
        self, target: Store | None, sets: list[str], result: Merged, skip: bool, rename: bool
    ) -> None:
        self._sets, self._result, self._skip, self._rename = sets, result, skip, rename
        self._by_id: dict[str, MergeEntry] = {}
        self._by_original: dict[int, MergeEntry] = {}
        self._target = target
        self.conflicts: dict[str, list[str]] = defaultdict(list)
        self.to_copy: list[MergeEntry] = []
        self.repeats: list[MergeEntry] = []

    def add_all(self, sources: Sequence[Store], names: Sequence[str]) -> None:
        stores = [*([] if self._target is None else [self._target]), *sources]
        found = [self._slides(store) for store in stores]
        keys = Keys(beside=(store.location for store in stores))
        shared = [name for name in self._sets if all(name in s.space.sets for s in stores)]
        shared.sort(key=lambda name: not any(name in store.header.added for store in stores))
        copies = iter(find_copies([s for own in found for s in own], shared, keys))
        listed = [
            [
                MergeEntry(store, record.id, record, next(copies))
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

    def _add(self, entry: MergeEntry) -> None:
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

    def _keep(self, entry: MergeEntry) -> None:
        self._by_id[entry.record.id] = entry
        self._by_original.setdefault(entry.original, entry)

    def _conflict(self, kind: str, entry: MergeEntry, other: MergeEntry) -> None:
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


def same_mpp(a: SlideRecord, b: SlideRecord) -> bool:
    return (a.geometry and a.geometry.mpp) == (b.geometry and b.geometry.mpp)


def _same_grids(a: SlideRecord, b: SlideRecord) -> bool:
    shared = {*a.sets} & {*b.sets}
    same = all(a.arrays.get(a.grid_of(name)) == b.arrays.get(b.grid_of(name)) for name in shared)
    return same and same_mpp(a, b) and bool(a.rows) == bool(b.rows)


def _other_features_of(a: SlideRecord, b: SlideRecord) -> bool:
    """Vectors made elsewhere name no file. With one id and equal centres they are one slide."""
    imported = a.sampling is None or b.sampling is None
    patients = {patient_key(patient) for patient in (a.patient, b.patient) if patient}
    same_centers = CENTERS in a.arrays and a.arrays[CENTERS] == b.arrays.get(CENTERS)
    agree = all(
        a.arrays[name].checksum == b.arrays[name].checksum for name in {*a.sets} & {*b.sets}
    )
    return bool(imported and same_centers and len(patients) < 2 and agree)
