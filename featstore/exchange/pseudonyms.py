"""Random names for slides and patients, and the key that leads back."""

import secrets
from collections import defaultdict
from pathlib import Path

from featstore.errors import FeatstoreError
from featstore.exchange.selection import Facts
from featstore.storage.outputs import whole_file
from featstore.tables.columns import TableError, read_table
from featstore.tables.csv_files import csv_bytes
from featstore.tables.patients import is_universal, patient_key
from featstore.text import normalise

_COLUMNS = ("slide", "slide_pseudonym", "patient", "patient_pseudonym", "origin")
_TELLING = 4  # an id shorter than this is too like a label to be looked for in one


class Key:
    """A key that exists is continued, so that a patient has one pseudonym in all packs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows = dict.fromkeys(_read(path) if path.exists() else ())
        self._slides = {row[0]: row[1] for row in self._rows}
        self._patients = {_person(row[2], row[4]): row[3] for row in self._rows if row[3]}
        self._earlier: dict[str, dict[str, str]] = defaultdict(dict)
        for (origin, patient), alias in self._patients.items():
            self._earlier[patient][origin] = alias

    def names(self, slide: str, patient: str | None, origin: str | None) -> tuple[str, str | None]:
        """The pseudonyms of a slide and its patient. Being random, they cannot be worked out."""
        name, alias = self._slides.setdefault(slide, f"S-{secrets.token_hex(6)}"), None
        if patient:
            person = _person(patient, origin)
            # A batch without an origin is the key's own lab, under whatever name it has had.
            earlier = self._earlier[person[1]]
            only = next(iter(earlier.values())) if len(earlier) == 1 else None
            known = earlier.get("") if person[0] else only
            alias = self._patients.setdefault(person, known or f"P-{secrets.token_hex(6)}")
        self._rows[slide, name, patient or "", alias or "", origin or ""] = None
        return name, alias

    def save(self) -> None:
        with whole_file(self.path) as staged:
            staged.touch(mode=0o600)
            staged.write_bytes(csv_bytes([_COLUMNS, *self._rows]))


def _person(patient: str, origin: str | None) -> tuple[str, str]:
    return "" if is_universal(patient) else origin or "", patient_key(patient)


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


def _read(path: Path) -> list[tuple[str, ...]]:
    table = read_table(path, {name: (name,) for name in _COLUMNS})
    if table.header != list(_COLUMNS) or not all(r.cells["slide_pseudonym"] for r in table.rows):
        raise TableError(
            f"{path} is not a key that `pack` wrote, so it is left as it is. Give another --key."
        )
    return [tuple(row.cells[name] for name in _COLUMNS) for row in table.rows]
