"""`merge`: the slides of several stores in one, without encoding again."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from featstore.errors import DamagedStoreError, SettingsError, StoreError
from featstore.exchange.selection import PathLike
from featstore.identity.copies import find_copies
from featstore.identity.keys import Keys
from featstore.identity.origins import origin_name, with_origins
from featstore.identity.pretraining import seen_in_pretraining
from featstore.store import SlideRecord, Store, StoredSlide, StoreLike, open_store
from featstore.store.compatibility import choose_scales, require_same_features
from featstore.store.creation import ensure_store, find_store
from featstore.store.layout import LABELS
from featstore.store.space import ScaleChoice
from featstore.tables.patients import shared_patients
from featstore.text import normalise, some

_WRITERS = 4  # they mostly wait for the disk to sync


@dataclass
class Merged:
    """Slide ids. `duplicates` maps those left out to the id under which the slide is kept."""

    added: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    duplicates: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    """By new id, the id that the slide has in its source."""
    failed: dict[str, str] = field(default_factory=dict)
    origins: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Entry:
    """A slide of `store`, its id there, and its record in the merged store.

    `original` is a number that the copies of one slide share.
    """

    store: Store
    source_id: str
    record: SlideRecord
    original: int


def merge(
    stores: StoreLike | Iterable[StoreLike],
    into: PathLike,
    *,
    origins: str | Sequence[str] = (),
    scales: ScaleChoice | None = None,
    skip_duplicates: bool = False,
    rename_clashes: bool = False,
) -> Merged:
    """Copy the slides of `stores` into a new or existing store. A rerun goes on where one stopped.

    The keywords are the options of `featstore merge`. Unlike features and conflicting ids are
    refused before anything is written. A damaged slide is listed in `failed`; the others finish.
    """
    given = [stores] if isinstance(stores, Store | str | os.PathLike) else stores
    sources, target = [open_store(store) for store in given], find_store(into)
    names = [origins] if isinstance(origins, str) else list(origins)
    if not sources or len(names) not in (0, 1, len(sources)) or not all(map(str.strip, names)):
        raise SettingsError("Give stores to merge, and --origin once for all or once for each.")
    first = sources[0] if target is None else target
    chosen = choose_scales(first, scales)
    if target is not None and chosen != target.scales:
        raise SettingsError(f"Every slide of {target.name} has all its scales. Drop --scales.")
    for source in sources:
        compared = [*chosen, *source.scales] if scales is None else chosen
        require_same_features(first, source, compared)

    result = Merged()
    plan = _Plan(target, chosen, result, skip_duplicates, rename_clashes)
    names = names * len(sources) if len(names) == 1 else names
    plan.add_all(sources, names)
    if target is None:
        probe = {scale: rows for scale, rows in first.probe.items() if scale in chosen}
        trained = {s: record for s, record in first.header.pretraining.items() if s in chosen}
        target = ensure_store(into, first.space.at(chosen), probe, trained)
    with ThreadPoolExecutor(_WRITERS) as pool:
        outcomes = list(pool.map(lambda entry: _copy(entry, target), plan.to_copy))
    for entry, reason in zip(plan.to_copy, outcomes, strict=True):
        if reason:
            result.failed[entry.record.id] = reason
        else:
            result.added.append(entry.record.id)
    for entry in plan.repeats:
        if entry.record.id not in result.failed:
            _add_outlines(entry, target, result)
    records = target.records()
    result.origins = dict(Counter(r.origin for r in records if r.origin and r.rows))
    result.notes += _notes(sources, records)
    return result


class _Plan:
    """Decides what happens to each slide, before anything is written."""

    def __init__(
        self, target: Store | None, scales: list[str], result: Merged, skip: bool, rename: bool
    ) -> None:
        self._scales, self._result, self._skip, self._rename = scales, result, skip, rename
        self._by_id: dict[str, _Entry] = {}
        self._by_original: dict[int, _Entry] = {}
        self._target = target
        self._conflicts: dict[str, list[str]] = defaultdict(list)
        self.to_copy: list[_Entry] = []
        self.repeats: list[_Entry] = []

    def add_all(self, sources: Sequence[Store], names: Sequence[str]) -> None:
        stores = [*([] if self._target is None else [self._target]), *sources]
        found = [self._slides(store) for store in stores]
        keys = Keys(beside=(store.location for store in stores))
        copies = iter(find_copies([s for own in found for s in own], self._scales, keys))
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
                record = entry.record
                dropped = set(source.scales) - set(self._scales)
                changes = {
                    "origin": name if overrule else record.origin or name,
                    "pretrained": was_seen(record, record.patient),
                    "arrays": {k: v for k, v in record.arrays.items() if k not in dropped},
                    "arithmetic": {k: v for k, v in record.arithmetic.items() if k not in dropped},
                }
                self._add(replace(entry, record=record.model_copy(update=changes)))
        if self._conflicts:
            raise StoreError(self._refusal())

    def _add(self, entry: _Entry) -> None:
        record, same = entry.record, self._by_original.get(entry.original)
        holder = self._by_id.get(record.id)
        if holder and holder.original != entry.original and self._rename:
            record = record.model_copy(update={"id": f"{record.origin}_{record.id}"})
            entry, holder = replace(entry, record=record), self._by_id.get(record.id)
        if holder and holder.original == entry.original:
            if self._skip or _grid(holder.record) == _grid(record):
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
        self._conflicts[kind].append(" and ".join(pair))

    def _refusal(self) -> str:
        lines = ["Nothing was merged."]
        for kind, pairs in self._conflicts.items():
            way = "--skip-duplicates keeps the first"
            if kind.startswith("Two"):
                way = "--rename-clashes puts the second one's origin before its id"
            lines += [f"{kind} ({way}):", *(f"  {pair}" for pair in pairs[:10])]
            lines += [f"  and {len(pairs) - 10:,} more"] if len(pairs) > 10 else []
        return "\n".join(lines)


def _grid(record: SlideRecord) -> object:
    return record.geometry.mpp, record.arrays.get("centers")


def _copy(entry: _Entry, target: Store) -> str | None:
    """Returns why the slide could not be read, if it could not."""
    record = entry.record
    try:
        slide = entry.store[entry.source_id]
        files, outlines = dict(slide.array_files(record.arrays)), slide.outlines
    except DamagedStoreError as error:
        return str(error)
    with target.claim(record.id):
        present = target.record(record.id)  # another job may be merging the same
        if present is None or present.fingerprint != record.fingerprint:
            target.commit_files(record, files, outlines)
    return None


def _add_outlines(entry: _Entry, target: Store, result: Merged) -> None:
    """A slide that is there already gains outlines, but never loses its own."""
    slide = entry.record.id
    try:
        theirs, ours = entry.store[entry.source_id].outlines, target[slide].outlines
    except DamagedStoreError as error:
        result.failed[slide] = str(error)
        return
    if theirs and not ours:
        target.set_outlines(slide, theirs)
    elif theirs and theirs != ours:
        result.notes.append(f"{slide} keeps its outlines; {entry.store.name} has other ones.")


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
    strides = sorted({record.sampling.stride_um for record in records if record.sampling})
    if len(strides) > 1:
        notes.append(f"The slides' locations are not equally dense: {some(strides)} µm apart.")
    return notes
