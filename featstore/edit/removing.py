"""`remove`: slides, patients or feature sets leave a store for good."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from featstore.edit import finding
from featstore.edit.packed import relist
from featstore.edit.renaming import renamings
from featstore.errors import DamagedStoreError, SettingsError
from featstore.storage.files import METADATA
from featstore.store import Store, StoreLike, search_cache, withdrawals, writing
from featstore.store.creation import editing_header, writable_store
from featstore.store.layout import PENDING, encoder_file, key_label, renaming_file, slide_key
from featstore.store.records import Renaming
from featstore.text import Names, listed, some


@dataclass
class Removed:
    """The ids of the slides, and the names of the feature sets, that this call removed."""

    slides: list[str] = field(default_factory=list)
    sets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def remove(
    store: StoreLike, *, slides: Names = (), patients: Names = (), sets: Names = ()
) -> Removed:
    """Delete slides, all slides of some patients, or feature sets.

    Only digests stay of a slide or patient, so that no later job brings them back unasked. An
    unknown name is refused before anything is deleted. After a kill, the same call finishes.

    Parameters
    ----------
    store
        A folder, an s3:// URL or an open store.
    slides
        Ids, as a list or as text with commas.
    patients
        Ids that the store records, or TCGA barcodes. One that several origins use is `ORIGIN/ID`.
    sets
        Names or prefixes of feature sets. At least one set must stay.
    """
    opened, result = writable_store(store), Removed()
    slides, patients, sets = finding.typed_slides(opened, slides), listed(patients), listed(sets)
    if not (slides or patients or sets):
        raise SettingsError("Say what to remove, with --slides, --patients or --sets.")
    named = finding.find_slides(opened, slides, result.notes)
    people, result.sets = finding.find_patients(opened, patients), finding.find_sets(opened, sets)
    ids = [*named.values()]
    if people:
        withdrawals.keep(opened.files, sorted(people))
        _wait_for_jobs(opened)
        ids = [*finding.slides_of(opened.reopened(), people), *ids]
    if slides or patients:
        result.slides = sorted({*ids})
        result.notes += _remove_slides(opened, [*dict.fromkeys(ids)], named, bool(people))
        search_cache.clear(opened.files)
    _remove_sets(opened, result.sets)
    return result


def _wait_for_jobs(store: Store) -> None:
    """A job that has not seen a change yet holds a claim, and has committed once that is free."""
    for key in finding.claimed_keys(store):
        with store.claim_key(key):
            pass


def _remove_slides(
    store: Store, ids: Sequence[str], named: Mapping[str, str], by_patient: bool
) -> list[str]:
    """`named` maps the names that were typed to ids. Returns the notes."""
    files, fingerprints = store.files, set()
    relist(store, {})  # so that a release that knows no withdrawals refuses the store
    for slide in ids:
        with store.claim(slide):
            store.forget(slide)
            kept = [withdrawals.of_unread(slide)]
            with suppress(DamagedStoreError):
                if record := store.record(slide):
                    kept = [*withdrawals.of_slide(record), *withdrawals.of_locations(record)]
                    fingerprints.add(record.fingerprint)
            if files.exists(withdrawals.of_id(slide)) and writing.is_half_erased(
                files, slide_key(slide)
            ):
                kept = []
            typed = (name for name, own in named.items() if own == slide)
            withdrawals.keep(files, [*kept, *map(withdrawals.of_id, [slide, *typed])])
            _erase_renamings(store, slide)
            writing.erase(files, slide_key(slide), keep_marker=store.header.pack is not None)
    store = store.reopened()
    _sweep(store, by_patient)
    damaged: dict[str, str] = {}
    copies = [r.id for r in store.records(damaged) if r.fingerprint in fingerprints]
    notes = [f"The same files are still there as {some(copies)}."] if copies else []
    if by_patient and (unknown := sorted({*damaged, *store.failures()})):
        notes.append(
            f"No patient is known for the failed or damaged slides {some(unknown)}. "
            "If any is this patient's, remove it with --slides."
        )
    return notes


def _sweep(store: Store, by_patient: bool) -> None:
    """Take erased slides off a pack's lists, and delete what killed jobs left."""
    files = store.files
    finished = {METADATA, *(slide_key(record.id) for record in store.records(damage={}))}
    folders = {*files.children("slides")} - finished
    erased = {key for key in folders if files.read(f"slides/{key}/{PENDING}") == writing.ERASING}
    packed = store.header.pack.slides if store.header.pack else []
    relist(store, {slide: None for slide in packed if slide_key(slide) in erased})
    listed_still = {*map(slide_key, packed)} - erased  # another `remove` may be at work on them
    for key in folders | {*finding.claimed_keys(store)}:
        with store.claim_key(key, wait=False) as free:  # which also deletes a dead job's claim
            folder = f"slides/{key}"
            if not free or files.exists(f"{folder}/{METADATA}"):
                continue
            if key in folders and writing.is_half_erased(files, key):
                writing.erase(files, key, keep_marker=key in listed_still)
            elif by_patient and files.exists(f"{folder}/{PENDING}"):
                # Rows without a record may be anybody's, and no job takes them up again.
                writing.erase_arrays(files, key)


def _erase_renamings(store: Store, slide: str) -> None:
    """The notes of the slide's earlier ids, and whatever a killed `rename` left under another."""
    notes = dict(renamings(store))
    paths = {path for path, renaming in notes.items() if renaming.id == slide}
    begun = None if store.renaming(slide) else notes.get(renaming_file(slide))
    for key in store.files.children("slides") if paths or begun else ():
        other = key_label(key)
        unfinished = begun and other == begun.id and store.record(other) is None
        if unfinished or (renaming_file(other) in paths and _is_leftover(store, other, notes)):
            with store.claim_key(key):
                writing.erase(store.files, key, keep_marker=store.header.pack is not None)
    for path in paths | ({renaming_file(slide)} if begun else set()):
        store.files.delete(path)


def _is_leftover(store: Store, old_id: str, notes: dict[str, Renaming]) -> bool:
    record = store.record(old_id)
    return record is None or record.fingerprint == notes[renaming_file(old_id)].fingerprint


def _remove_sets(store: Store, names: Iterable[str]) -> None:
    """The header drops them first, so that they are gone for readers and jobs at once."""
    if not (gone := set(names)):
        return
    with editing_header(store) as change:
        header = store.header
        pack, weights = header.pack, set(map(encoder_file, gone))
        if pack:
            pack = pack.model_copy(update={"files": _without(pack.files, weights)})
        change(
            space=header.space.at(_without(header.space.sets, gone)),
            added=[name for name in header.added if name not in gone],
            removing=sorted({*header.removing, *gone}),
            probe=_without(header.probe, gone),
            pretraining=_without(header.pretraining, gone),
            pack=pack,
        )
    search_cache.clear(store.files)
    for path in (*weights, *(f"probe/{name}" for name in gone)):
        store.files.delete(path)
    for key in {*finding.claimed_keys(store), *store.files.children("slides")} - {METADATA}:
        with store.claim_key(key):
            _strip(store, key, gone)
    with editing_header(store) as change:
        change(removing=[name for name in store.header.removing if name not in gone])


def _strip(store: Store, key: str, gone: set[str]) -> None:
    unwanted = set(gone)
    with suppress(DamagedStoreError):
        if record := store.record_at(key):
            stripped = record.with_only(set(record.sets) - gone)
            if stripped != record:
                writing.extend(store.files, stripped, {})
            unwanted = set(store.files.children(f"slides/{key}")) - {METADATA, *stripped.arrays}
    for name in unwanted:
        store.files.delete(f"slides/{key}/{name}")


def _without(values: dict, names: set[str]) -> dict:
    return {name: value for name, value in values.items() if name not in names}
