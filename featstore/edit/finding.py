"""Which slides, patients and feature sets the names given to `remove` mean.

A call may be run again after a kill, so a name never passes to a neighbour of what it removed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from featstore.errors import SettingsError, UnknownNameError
from featstore.identity.origins import with_origins
from featstore.patient_ids import is_universal, patient_key, tcga_barcode
from featstore.storage.files import METADATA
from featstore.store import Store, withdrawals
from featstore.store.layout import key_label, slide_key
from featstore.store.set_names import named_sets, ordered_sets
from featstore.tables.joining import known_patients
from featstore.tables.slide_ids import SlideNames, slide_id
from featstore.text import Names, listed, some


def claimed_keys(store: Store) -> list[str]:
    return [n.removesuffix(".lock") for n in store.files.children("claims") if n.endswith(".lock")]


def typed_slides(store: Store, names: Names) -> list[str]:
    """Text is split at its commas, unless all of it is an id."""
    if not (isinstance(names, str) and "," in names):
        return listed(names)
    return [names] if names in _all_ids(store) or _was_removed(store, names) else listed(names)


def find_slides(store: Store, names: Sequence[str], notes: list[str]) -> dict[str, str]:
    """The id that each name means. Slides that were removed before are left out."""
    known = _all_ids(store) if names else set()
    slides, found = SlideNames(known), dict[str, str]()
    for name in names:
        # Only a file's name has folders. In `south/S1`, the first part may be what matters.
        ids = (
            slides.find(name) if name in known or "/" not in name or name != slide_id(name) else []
        )
        if name not in known and _was_removed(store, name):
            if others := [slide for slide in ids if not _was_removed(store, slide)]:
                notes.append(f"{name} was removed before. Not removed: {some(others)}.")
            found.update((name, slide) for slide in ids if slide not in others)
        elif len(ids) == 1:
            found[name] = ids[0]
        else:
            now = store.renaming(name)
            hint = f"It is now {now.id}" if now else "See `featstore info --json`"
            problem = (
                f"several slides that fit {name!r} ({some(ids)})" if ids else f"no slide {name!r}"
            )
            raise UnknownNameError(f"{store.name} has {problem}. {hint}. Nothing was removed.")
    return found


def find_patients(store: Store, names: Sequence[str]) -> set[str]:
    """The withdrawals of the patients that are named, under every id that their slides give."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    patients = _patients(store) if names else {}
    for own in patients.values():
        for withdrawal, (patient, full) in own.items():
            for spelling in (patient, full):
                spellings[patient_key(spelling)][withdrawal] = full
    found: set[str] = set()
    for name in names:
        if len(fitting := spellings[patient_key(name)]) > 1:
            raise SettingsError(
                f"Several origins of {store.name} have a patient {name}. Spell out who is meant: "
                f"{some(sorted(fitting.values()), 20)}. Nothing was removed."
            )
        if not (fitting or store.files.exists(withdrawals.of_typed_patient(name))):
            raise UnknownNameError(
                f"{store.name} records no patient {name!r}. If only your tables name the patient, "
                "give the slides with --slides. Nothing was removed."
            )
        found |= {*fitting, withdrawals.of_typed_patient(name)}
    return found.union(*(own for own in patients.values() if not found.isdisjoint(own)))


def slides_of(store: Store, people: set[str]) -> list[str]:
    """Copies that name no patient, and then the patients' slides, by which the copies are found."""
    patients, records = _patients(store), store.records(damage={})
    own = {slide for slide, ids in patients.items() if not people.isdisjoint(ids)}
    files = {record.fingerprint for record in records if record.id in own}
    return [r.id for r in records if r.id not in patients and r.fingerprint in files] + sorted(own)


def find_sets(store: Store, names: Sequence[str]) -> list[str]:
    """By name or prefix. A scale does not stand for other encoders' sets, as it does elsewhere."""
    sets = store.feature_sets
    found = {name: named_sets(name, [*sets, *store.header.removing]) for name in names}
    if unknown := [name for name, own in found.items() if not own]:
        raise SettingsError(
            f"{store.name} has the feature sets {', '.join(sets)}, and no {some(unknown)}. "
            "Nothing was removed."
        )
    chosen = ordered_sets(name for own in found.values() for name in own)
    if {*sets} <= {*chosen}:
        raise SettingsError(f"{store.name} needs one feature set. To remove all, delete the store.")
    return chosen


def _was_removed(store: Store, name: str) -> bool:
    return store.files.exists(withdrawals.of_id(name))


def _all_ids(store: Store) -> set[str]:
    """Finished, failed and damaged slides, and those that a job is writing or left unfinished."""
    known = {record.id for record in store.records(damage={})} | store.failures().keys()
    keys = {*store.files.children("slides"), *claimed_keys(store)}
    return known | set(map(key_label, keys - {METADATA, *map(slide_key, known)}))


def _patients(store: Store) -> dict[str, dict[str, tuple[str, str]]]:
    """By slide and withdrawal, each id of the slide's patient: plain, and with its origin."""
    records = with_origins(store, store.records(damage={}), always=True)
    origins = {record.id: record.origin for record in records}
    recorded = {record.id: record.patient for record in records if record.patient}
    patients = known_patients(_all_ids(store), recorded)

    def ids(slide: str) -> Iterable[tuple[str, tuple[str, str]]]:
        barcode, origin = tcga_barcode(slide), origins.get(slide)
        for patient in filter(None, [patients[slide], barcode and barcode.patient]):
            full = patient if is_universal(patient) else f"{origin or ''}/{patient}"
            yield withdrawals.of_patient(patient, origin), (patient, full)

    return {slide: dict(ids(slide)) for slide in patients}
