"""The last step of every import: a checked slide enters the store, unless it is there already."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featstore.errors import FeatstoreError, WithdrawnError
from featstore.exchange.feature_files import FeatureFileError
from featstore.store import SlideRecord, Store
from featstore.store.records import CENTERS


@dataclass
class Imported:
    """Slide ids. `removed` ones were left out after a `remove`, and `failed` maps to reasons."""

    imported: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def note(self, slide: str, outcome: str | FeatstoreError) -> None:
        """`outcome` names the list that the slide belongs in, or is why it failed."""
        if isinstance(outcome, str):
            getattr(self, outcome).append(slide)
        else:
            self.failed[slide] = str(outcome)


def add_slide(
    store: Store, record: SlideRecord, values: Mapping[str, np.ndarray], path: Path, restore: bool
) -> str | FeatstoreError:
    """The list of `Imported` that the slide from the file at `path` belongs in, or its error."""
    with store.claim(record.id):
        if (renaming := store.renaming(record.id)) and renaming.fingerprint == record.fingerprint:
            return "skipped"
        if store.record(record.id) is None:
            try:
                store.commit(record, values, restore=restore)
            except WithdrawnError:
                return "removed"
            return "imported" if values else "empty"
    had = store[record.id]
    same = (had.record.fingerprint, had.record.geometry) == (record.fingerprint, record.geometry)
    centers = values.get(CENTERS, ())
    if same and np.array_equal(had.centers if had.has_positions else (), centers):
        if record.patient not in (None, had.record.patient):
            with store.claim(record.id):
                store.amend(record.id, stamp=None, patient=record.patient)
        return "skipped"
    return FeatureFileError(
        f"{store.name} has other features, positions or µm/px under the id {record.id}. "
        f"Rename {path}, or import into a new store."
    )
