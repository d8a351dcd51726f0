"""The feature set to look at, and the slides that have it now."""

from featstore.storage.files import METADATA
from featstore.storage.folder import Folder
from featstore.store import Store, StoredSlide
from featstore.store.compatibility import choose_sets, one_set


def chosen_set(store: Store, typed: str | float | None = None) -> str:
    """By default `10x` if the store has it, and otherwise its last set."""
    if typed is None:
        return "10x" if "10x" in store.feature_sets else store.feature_sets[-1]
    choose_sets(store, [typed])  # a name that fits no set is a wrong argument
    return one_set(store.space, typed, store.name)


class Listing:
    """Reads the records again only when their files have changed. `lacking` are slides' ids."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._stamp: object = None
        self._slides: list[StoredSlide] = []
        self.lacking: list[str] = []

    def slides(self) -> list[StoredSlide]:
        """Those that have the set, each on the set's grid."""
        files, name = self._store.files, self._name
        records = [f"{key}/{METADATA}" for key in files.children("slides")]
        times = files.modified("slides", records) if isinstance(files, Folder) else None
        if (stamp := (files.read(METADATA), records, times)) != self._stamp:
            slides = self._store.reopened().slides()
            self._slides = [s.on_grid_of(name) for s in slides if name in s.feature_sets]
            self.lacking = [slide.id for slide in slides if name not in slide.feature_sets]
            self._stamp = stamp
        return self._slides
