"""A feature set's search index: a cache of each slide's `Codes` in a hidden folder of the store.

An entry is named after the checksum of the rows that it was made from, and is sealed with the axes
that it was made with. So it is right or it is not found, whatever has happened to the store.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import xxhash

from featstore.errors import StoreError
from featstore.explore.codes import Codes, principal_axes
from featstore.prefetch import read_ahead
from featstore.storage.folder import Folder
from featstore.store import Store, StoredSlide, search_cache

_VERSION = 2  # goes up when `Codes` mean something else
_AXES = "axes"
_SAMPLE_SLIDES, _SAMPLE_ROWS = 128, 8192
_SEAL_BYTES = 8


class Index:
    """The index of one set. It is `saved` unless the store is a zip, on S3 or read-only."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self.files = store, name, store.files
        self._folder = f"{search_cache.FOLDER}/{name}"
        self._slides: list[StoredSlide] = []
        self._entries: set[str] = set()
        self._fitted_rows = 0
        self.axes = np.empty((0, 0), np.float32)
        self.digest = _VERSION
        self.saved = False

    def update(self, slides: Sequence[StoredSlide], log: Callable[[str], None]) -> None:
        """Give each of these slides, all that have the set, an entry if the store can take it."""
        self._slides = list(slides)
        self._look()
        self.saved = not self._outgrown() and all(self._entry(s) in self._entries for s in slides)
        if not self.saved:
            with self._writing() as writable:
                self.saved = writable and self._build(log)

    def fit_in_memory(self) -> None:
        """For a store that cannot take an index."""
        if self._outgrown():
            self._use(self._fit(self._slides))

    def codes(self, slide: StoredSlide) -> Codes:
        """From the slide's entry. If that is missing or damaged, they are made again."""
        if self.saved:
            data = self._read(self._entry(slide), self.digest)
            if codes := Codes.from_bytes(data, len(slide), self.axes):
                return codes
        codes = Codes.of(slide.array(self._name), self.axes)
        if self.saved:
            with self._writing() as writable, suppress(StoreError):
                if writable and self._is_current(slide):
                    self._write(self._entry(slide), codes.to_bytes(), self.digest)
        return codes

    def _entry(self, slide: StoredSlide) -> str:
        # A received record may have any text as its checksum, and this becomes a path.
        record = slide.record.arrays[self._name]
        return xxhash.xxh3_128_hexdigest(ascii((record.checksum, record.shape)).encode())

    def _look(self) -> None:
        self._entries = set()
        if isinstance(self.files, Folder) and self._use(self._read(_AXES, _VERSION)):
            self._entries = set(self.files.children(self._folder)) - {_AXES}

    def _outgrown(self) -> bool:
        """Axes that were fitted to less than half of the rows may miss kinds of tissue."""
        return sum(map(len, self._slides)) > 2 * self._fitted_rows

    def _use(self, fitted: bytes | memoryview) -> bool:
        """`fitted` has the number of rows that the store had then, in 8 bytes, and the axes."""
        dim = self._slides[0].space.sets[self._name].dim
        if len(fitted) <= 8 or (len(fitted) - 8) % (4 * dim):
            return False
        self._fitted_rows = int.from_bytes(fitted[:8], "little")
        self.axes = np.frombuffer(fitted, "<f4", offset=8).reshape(-1, dim)
        self.digest = xxhash.xxh3_64_intdigest(fitted, _VERSION)
        return True

    def _fit(self, slides: Sequence[StoredSlide]) -> bytes:
        chosen = slides[:: -(-len(slides) // _SAMPLE_SLIDES)]
        each = _SAMPLE_ROWS // len(chosen)
        sample = [s.array(self._name)[:: -(-len(s) // each)].copy() for s in chosen]
        axes = principal_axes(np.concatenate(sample)).astype("<f4")
        return sum(map(len, slides)).to_bytes(8, "little") + axes.tobytes()

    def _build(self, log: Callable[[str], None]) -> bool:
        self._look()  # another search may have built it meanwhile
        slides = [slide for slide in self._slides if self._is_current(slide)]
        if not slides:
            return False
        if self._outgrown() or not self._entries:
            self.files.delete(self._folder)
            self._use(fitted := self._fit(slides))
            self._write(_AXES, fitted, _VERSION)
            self._entries = set()
        wanted = {self._entry(slide): slide for slide in slides}
        for entry in self._entries - wanted.keys():
            self.files.delete(f"{self._folder}/{entry}")
        if missing := [slide for entry, slide in wanted.items() if entry not in self._entries]:
            rows = sum(map(len, missing))
            log(f"Indexing {rows:,} rows of {self._name} in {self._store.name}. This is done once.")
        coded = read_ahead(lambda s: Codes.of(s.array(self._name), self.axes), missing, 2)
        for slide, codes in zip(missing, coded, strict=True):
            self._write(self._entry(slide), codes.to_bytes(), self.digest)
        return True

    def _is_current(self, slide: StoredSlide) -> bool:
        """Under the claim, so that nothing is written for a slide or set that was just removed."""
        self._store.refresh()
        self._store.forget(slide.id)
        record, name = self._store.record(slide.id), self._name
        same = record is not None and record.arrays.get(name) == slide.record.arrays[name]
        return same and name in self._store.space.sets

    @contextmanager
    def _writing(self) -> Iterator[bool]:
        with ExitStack() as held:
            writable = False
            if isinstance(self.files, Folder):
                with suppress(StoreError):
                    writable = held.enter_context(search_cache.claim(self.files))
            yield writable

    def _write(self, entry: str, data: bytes, seed: int) -> None:
        self.files.replace(f"{self._folder}/{entry}", data + _seal(entry, data, seed))

    def _read(self, entry: str, seed: int) -> memoryview:
        """Empty if the entry is missing or its seal is broken."""
        sealed = memoryview(self.files.read(f"{self._folder}/{entry}") or b"")
        data = sealed[:-_SEAL_BYTES]
        return data if sealed[-_SEAL_BYTES:] == _seal(entry, data, seed) else data[:0]


def _seal(entry: str, data: bytes | memoryview, seed: int) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(entry.encode(), seed))
