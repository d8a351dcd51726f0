"""Random names for slides and patients, and the key that leads back."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from featstore.errors import FeatstoreError
from featstore.exchange.selection import Facts
from featstore.identity.keys import KeyRow, read_key
from featstore.patient_ids import is_universal, patient_key
from featstore.storage.folder import Folder
from featstore.storage.outputs import whole_file
from featstore.store import SlideRecord
from featstore.store.documents import digest
from featstore.tables.csv_files import csv_bytes
from featstore.text import normalise

_TELLING = 4  # an id shorter than this is too like a label to be looked for in one


@contextmanager
def continued_key(path: Path) -> Iterator["Key"]:
    """The key at `path`, or a new one. Another `pack` waits for it until the block ends."""
    with Folder(path.parent).lock(f".{path.name}.lock", wait=True, until=path.name):
        yield Key(path)


class Key:
    """Gives a slide or a patient one pseudonym in all packs. Being random, it cannot be undone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows = dict.fromkeys(read_key(path) if path.exists() else ())
        self._patients: dict[str, dict[str, str]] = defaultdict(dict)  # by id, then by origin
        for row in (row for row in self._rows if row.patient_pseudonym):
            origin = _origin(row.patient, row.origin)
            self._patients[patient_key(row.patient)][origin] = row.patient_pseudonym
        self._earlier = {patient: dict(labs) for patient, labs in self._patients.items()}

    def pseudonymized(self, records: Iterable[SlideRecord]) -> dict[str, SlideRecord]:
        """The records by their real ids. A fingerprint names a file, so it is replaced too."""
        by_id = {record.id: record for record in records}
        names, sent = self._slide_names(by_id), {}
        fingerprints: dict[str, str] = {}
        for slide, record in by_id.items():
            name = names.get(slide) or f"S-{secrets.token_hex(6)}"
            patient, origin = record.patient or "", record.origin or ""
            alias = patient and self._patient_name(patient, origin)
            self._rows[KeyRow(slide, name, patient, alias, origin, record.fingerprint)] = None
            fingerprint = fingerprints.setdefault(record.fingerprint, digest(name))
            changes = {"id": name, "patient": alias or None, "fingerprint": fingerprint}
            sent[slide] = record.model_copy(update=changes)
        return sent

    def save(self) -> None:
        with whole_file(self.path) as staged:
            staged.touch(mode=0o600)
            staged.write_bytes(csv_bytes([KeyRow._fields, *self._rows]))

    def _slide_names(self, records: dict[str, SlideRecord]) -> dict[str, str]:
        """The pseudonyms that these slides have had: under their ids, or before a `rename`."""
        dated = {row.slide_pseudonym for row in self._rows if row.fingerprint}
        names = {}
        for row in self._rows:
            if (record := records.get(row.slide)) is None:
                continue
            # A row without a fingerprint has only the patient to tell two slides apart.
            agrees = len({patient_key(p) for p in (row.patient, record.patient) if p}) < 2
            unclaimed = row.slide_pseudonym not in dated
            if row.fingerprint == record.fingerprint or (unclaimed and agrees):
                names[row.slide] = row.slide_pseudonym
        taken = set(names.values())
        free = {
            r.fingerprint: r.slide_pseudonym for r in self._rows if r.slide_pseudonym not in taken
        }
        for slide, record in records.items():
            if slide not in names and record.fingerprint in free:
                names[slide] = free.pop(record.fingerprint)
        return names

    def _patient_name(self, patient: str, origin: str) -> str:
        labs, origin = self._patients[patient_key(patient)], _origin(patient, origin)
        if origin not in labs:
            # A batch without an origin is the key's own lab, under whatever name it has had.
            earlier = self._earlier.get(patient_key(patient), {})
            only = next(iter(earlier.values())) if len(earlier) == 1 else None
            if (own := earlier.get("") if origin else only) and len(labs) == len(earlier):
                labs[origin] = own
            elif labs:  # it may be the same person, which the receiver's folds have to know
                labs[origin] = f"{next(iter(labs.values()))}-{len(labs) + 1}"
            else:
                labs[origin] = f"P-{secrets.token_hex(6)}"
        return labs[origin]


def _origin(patient: str, origin: str) -> str:
    return "" if is_universal(patient) else origin


def refuse_ids_in_labels(facts: Facts) -> None:
    """A column such as `file` or `report` would undo the pseudonyms."""
    for slide, cells in facts.cells.items():
        ids = [normalise(name) for name in (slide, facts.patients.get(slide, ""))]
        for column, cell in zip(facts.columns, cells, strict=True):
            if any(len(name) >= _TELLING and name in normalise(cell) for name in ids):
                raise FeatstoreError(
                    f"Column {column!r} gives away the id of slide {slide} or of its patient "
                    f"({cell!r}). Leave it out of --columns."
                )
