"""The keys that `pack --pseudonymize` writes, read to know who is behind a pseudonym."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from featstore.patient_ids import patient_key
from featstore.storage.outputs import text_kind
from featstore.tables.columns import TableError, read_table
from featstore.text import normalise

KeyFiles = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class KeyRow(NamedTuple):
    """A slide that was packed. The names are the key's columns; `fingerprint` may be missing."""

    slide: str
    slide_pseudonym: str
    patient: str
    patient_pseudonym: str
    origin: str
    fingerprint: str


_KEY = text_kind("a key", "slide_pseudonym")


def read_key(path: Path) -> list[KeyRow]:
    table = read_table(path, {name: (name,) for name in KeyRow._fields})
    known = tuple(table.header) in (KeyRow._fields, KeyRow._fields[:-1])
    if not known or not all(row.cells["slide_pseudonym"] for row in table.rows):
        raise TableError(
            f"{path} is not a key that `pack` wrote, so it is left as it is. Give another --key."
        )
    return [KeyRow(**row.cells) for row in table.rows]


class Keys:
    """The keys that are given, and those in the folders that hold some stores or models.

    Pseudonyms are random, so the key of another pack never answers. A search for keys waits until
    a pseudonym is met.
    """

    def __init__(self, given: KeyFiles | None = None, beside: Iterable[str] = ()) -> None:
        paths = [given] if isinstance(given, str | os.PathLike) else given or ()
        self._given = [row for path in paths for row in read_key(Path(path).expanduser())]
        self._folders = {Path(location).parent for location in beside if "://" not in location}

    def patients(self, patient: str) -> list[str]:
        """The id as a `patient_key`, then each id that it is a pseudonym of."""
        chain = [patient_key(patient)]
        while (row := self._behind(chain[-1], "p-")) and patient_key(row.patient) not in chain:
            chain.append(patient_key(row.patient))
        return chain

    def fingerprints(self, slide_id: str) -> list[str]:
        """Those that the slide had before it got a pseudonym, once or several times."""
        rows: list[KeyRow] = []
        while (row := self._behind(slide_id, "s-")) and row not in rows:
            rows.append(row)
            slide_id = row.slide
        return [row.fingerprint for row in rows if row.fingerprint]

    def _behind(self, name: str, prefix: str) -> KeyRow | None:
        return self._rows.get(normalise(name)) if name[:2].lower() == prefix else None

    @cached_property
    def _rows(self) -> dict[str, KeyRow]:
        rows = [*self._found(), *self._given]
        named = (
            (name, row) for row in rows for name in (row.slide_pseudonym, row.patient_pseudonym)
        )
        return {normalise(name): row for name, row in named if name}

    def _found(self) -> Iterator[KeyRow]:
        for folder in sorted(self._folders):
            for path in filter(_KEY.recognises, sorted(folder.glob("*.[Cc][Ss][Vv]"))):
                with suppress(TableError):
                    yield from read_key(path)
