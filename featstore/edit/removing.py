"""`remove`: slides, patients or feature sets leave a store for good."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from featstore.edit.packed import relist
from featstore.edit.renaming import renamings
from featstore.errors import DamagedStoreError, SettingsError, UnknownNameError
from featstore.identity.origins import with_origins
from featstore.patient_ids import is_universal, patient_key
from featstore.storage.files import METADATA
from featstore.storage.places import Location
from featstore.store import SlideRecord, Store, search_cache, withdrawals, writing
from featstore.store.compatibility import choose_sets
from featstore.store.creation import editing_header, writable_store
from featstore.store.layout import encoder_file, key_label, renaming_file, slide_key
from featstore.store.records import Renaming
from featstore.store.set_names import matching_sets
from featstore.tables.joining import known_patients
from featstore.tables.slide_ids import SlideNames
from featstore.text import Names, listed, some


@dataclass
class Removed:
    """The ids of the slides, and the names of the feature sets, that this call removed."""

    slides: list[str] = field(default_factory=list)
    sets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def remove(
    store: Location, *, slides: Names = (), patients: Names = (), sets: Names = ()
) -> Removed:
    """Delete slides, all slides of some patients, or feature sets.

    Only digests stay of a slide or patient, so that no later job brings them back unasked. An
    unknown name is refused before anything is deleted. After a kill, the same call finishes.

    Parameters
    ----------
    store
        A folder or an s3:// URL.
    slides
        Ids, as a list or as text with commas.
    patients
        Ids that the store records, or TCGA barcodes. One that several origins use is `ORIGIN/ID`.
    sets
        Names of feature sets. At least one set must stay.
    """
    opened = writable_store(store)
    slides, patients, sets = listed(slides), listed(patients), listed(sets)
    if not (slides or patients or sets):
        raise SettingsError("Say what to remove, with --slides, --patients or --sets.")
    ids, people = _find_slides(opened, slides), _find_patients(opened, patients)
    result = Removed(sets=_find_sets(opened, sets))
    if people:
        withdrawals.keep(opened.files, people)
        _wait_for_jobs(opened)
        ids |= _slides_of(opened.reopened(), people)
    result.slides = sorted(ids)
    if slides or patients:
        result.notes = _remove_slides(opened, result.slides)
        search_cache.clear(opened.files)
    _remove_sets(opened, result.sets)
    return result


def _find_slides(store: Store, names: Sequence[str]) -> set[str]:
    """Finished, failed and damaged slides, and those that a job is writing or left unfinished."""
    if not names:
        return set()
    known = {record.id for record in store.records(damage={})} | store.failures().keys()
    unfinished = {*store.files.children("slides"), *_claimed(store)} - {
        *map(slide_key, known),
        METADATA,
    }
    slides, found = SlideNames(known | set(map(key_label, unfinished))), set()
    for name in names:
        if len(ids := slides.find(name)) == 1:
            found.add(ids[0])
        elif ids or not store.files.exists(withdrawals.of_id(name)):
            now = store.renaming(name)
            hint = f"It is now {now.id}" if now else "See `featstore info --json`"
            problem = (
                f"several slides that fit {name!r} ({some(ids)})" if ids else f"no slide {name!r}"
            )
            raise UnknownNameError(f"{store.name} has {problem}. {hint}. Nothing was removed.")
    return found


def _patients(store: Store) -> list[tuple[SlideRecord, str | None, str]]:
    """Each slide with a known patient, its origin as tables spell it, and the patient."""
    records = store.records(damage={})
    recorded = {record.id: record.patient for record in records if record.patient}
    patients = known_patients((record.id for record in records), recorded)
    named = zip(records, with_origins(store, records), strict=True)
    return [(record, n.origin, patients[record.id]) for record, n in named if record.id in patients]


def _find_patients(store: Store, names: Sequence[str]) -> set[str]:
    """The withdrawal of each patient that is named."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for record, origin, patient in _patients(store) if names else ():
        full = patient if is_universal(patient) else f"{origin or ''}/{patient}"
        for spelling in (patient, full):
            spellings[patient_key(spelling)][withdrawals.of_patient(patient, record.origin)] = full
    found: set[str] = set()
    for name in names:
        if len(fitting := spellings[patient_key(name)]) > 1:
            raise SettingsError(
                f"Several origins of {store.name} have a patient {name}. Spell out who is meant: "
                f"{some(sorted(fitting.values()), 20)}. Nothing was removed."
            )
        # The name is kept as a digest too, so that the same call can run again.
        if not (fitting or store.files.exists(withdrawals.of_patient(name, "as typed"))):
            raise UnknownNameError(
                f"{store.name} records no patient {name!r}. If only your tables name the patient, "
                "give the slides with --slides. Nothing was removed."
            )
        found |= {*fitting, withdrawals.of_patient(name, "as typed")}
    return found


def _slides_of(store: Store, people: set[str]) -> set[str]:
    """The patients' slides, and any copies of those that name no patient."""
    known = _patients(store)
    own = [r for r, _, patient in known if withdrawals.of_patient(patient, r.origin) in people]
    files, others = {r.fingerprint for r in own}, {record.id for record, _, _ in known}
    unnamed = (record for record in store.records(damage={}) if record.id not in others)
    return {r.id for r in own} | {record.id for record in unnamed if record.fingerprint in files}


def _find_sets(store: Store, names: Sequence[str]) -> list[str]:
    begun = {name: matching_sets(name, store.header.removing) for name in names}
    rest = [name for name, found in begun.items() if not found]
    chosen = choose_sets(store, rest) if rest else []
    if chosen == store.feature_sets:
        raise SettingsError(f"{store.name} needs one feature set. To remove all, delete the store.")
    return [*chosen, *(name for found in begun.values() for name in found)]


def _claimed(store: Store) -> list[str]:
    return [n.removesuffix(".lock") for n in store.files.children("claims") if n.endswith(".lock")]


def _wait_for_jobs(store: Store) -> None:
    """A job that has not seen a change yet holds a claim, and has committed once that is free."""
    for key in _claimed(store):
        with store.claim_key(key):
            pass


def _remove_slides(store: Store, ids: Sequence[str]) -> list[str]:
    files, fingerprints = store.files, set()
    relist(store, dict.fromkeys(ids))
    for slide in ids:
        with store.claim(slide):
            store.forget(slide)
            kept = [withdrawals.of_unread(slide)]
            with suppress(DamagedStoreError):
                if record := store.record(slide):
                    kept = withdrawals.of_slide(record)
                    fingerprints.add(record.fingerprint)
            if files.exists(withdrawals.of_id(slide)) and writing.is_half_erased(
                files, slide_key(slide)
            ):
                kept = []
            withdrawals.keep(files, [*kept, withdrawals.of_id(slide)])
            _erase_renamings(store, slide)
            writing.erase(files, slide_key(slide))
    remaining = store.records(damage={})
    for key in {*files.children("slides")} - {METADATA, *(slide_key(r.id) for r in remaining)}:
        with store.claim_key(key, wait=False) as free:
            if free and writing.is_half_erased(files, key):
                writing.erase(files, key)
    copies = [record.id for record in remaining if record.fingerprint in fingerprints]
    return [f"The same files are still there as {some(copies)}."] if copies else []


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
                writing.erase(store.files, key)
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
    for key in {*_claimed(store), *store.files.children("slides")} - {METADATA}:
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
