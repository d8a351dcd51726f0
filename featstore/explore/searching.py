"""`search`: the locations whose features are nearest to one location's, across stores."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from typing import Any, TypeVar

import numpy as np

from featstore.errors import SettingsError, UnknownNameError
from featstore.explore.codes import Codes, Query, row_checksum, unit
from featstore.explore.index import Index
from featstore.explore.listing import Listing, chosen_set
from featstore.storage.folder import Folder
from featstore.store import Store, StoredSlide, StoreLike, arrays, open_store
from featstore.store.compatibility import require_same_features
from featstore.store.layout import slide_key
from featstore.tables.slide_ids import SlideNames

EXACT_ROWS = 100_000
"""Up to this many rows in all, every row is compared."""

_REFINED_ROWS, _REFINED_SHARE = 30_000, 0.03
_READ_ROWS, _READ_PER_HIT = 300, 8
_BLOCK_ROWS = 256

_T = TypeVar("_T")
Log = Callable[[str], None]


@dataclass(frozen=True)
class Hit:
    """`row` is the location's place in its set, and `similarity` its cosine with the query."""

    store: str
    slide: str
    row: int
    similarity: float


@dataclass(frozen=True)
class SearchResult:
    """`hits` come best first. `searched` counts rows, and `lacking` are slides without the set."""

    feature_set: str
    query: Hit
    hits: list[Hit]
    exact: bool
    searched: int
    lacking: list[str]

    def to_json(self) -> dict[str, Any]:
        found = asdict(self)
        return {"set": found.pop("feature_set"), **found}


@dataclass(frozen=True)
class _Part:
    """A slide on the grid of the searched set, and its store's index where that is used."""

    slide: StoredSlide
    index: Index | None
    key: Hashable


def search(
    stores: StoreLike | Iterable[StoreLike],
    slide: str,
    row: int,
    *,
    top: int = 20,
    feature_set: str | float | None = None,
    other_slides: bool = False,
    exact: bool = False,
    log: Log = lambda message: None,
) -> SearchResult:
    """The locations that are most similar to one, by the cosine of their features.

    Parameters
    ----------
    stores
        One or several, whose recipes and probes for the set must match.
    slide, row
        The query: a slide's id, and a row of the set. The first store that has the id counts.
    top
        How many locations to give.
    feature_set
        By default `10x`, or else the first store's last set.
    other_slides
        Leave out all of the query's slide, and not only its row.
    exact
        Compare every row. Otherwise an index is built and used above 100,000 rows.
    log
        Is told when an index is being built.
    """
    searcher = Searcher(stores, feature_set, log=log)
    return searcher.search(slide, row, top=top, other_slides=other_slides, exact=exact)


class Searcher:
    """Searches one feature set again and again, and keeps up to `memory` bytes between searches."""

    def __init__(
        self,
        stores: StoreLike | Iterable[StoreLike],
        feature_set: str | float | None = None,
        *,
        memory: int = 0,
        log: Log = lambda message: None,
    ) -> None:
        given = [stores] if isinstance(stores, Store | str | PathLike) else stores
        self._stores = list({s.location: s for s in map(open_store, given)}.values())
        if not self._stores:
            raise SettingsError("Give at least one store.")
        self.name = chosen_set(self._stores[0], feature_set)
        for other in self._stores[1:]:
            require_same_features(self._stores[0], other, [self.name])
        self._listings = [Listing(store, self.name) for store in self._stores]
        self._indexes = [Index(store, self.name) for store in self._stores]
        self._memory, self._room, self._log = memory, memory, log
        self._kept: dict[Hashable, Any] = {}
        self._plan: list[_Part] = []
        self._planned: object = None
        self._lock = threading.Lock()

    def search(
        self,
        slide: str,
        row: int,
        *,
        top: int = 20,
        other_slides: bool = False,
        exact: bool = False,
    ) -> SearchResult:
        """As the function `search`. Threads may call it at once."""
        if top < 1:
            raise SettingsError(f"--top must be at least 1, not {top}.")
        with self._lock:
            listed = [listing.slides() for listing in self._listings]
            lacking = [slide for listing in self._listings for slide in listing.lacking]
            own = self._find(slide, listed, lacking)
            if not 0 <= row < len(own):
                raise SettingsError(
                    f"Slide {own.id} has the rows 0 to {len(own) - 1:,} at {self.name}, not {row}."
                )
            if self._planned != (listed, exact):
                self._plan, self._planned = self._parts(listed, exact), (listed, exact)
            parts = self._plan
            is_own = [self._identity(part.slide) == self._identity(own) for part in parts]
            vector = unit(self._rows(parts[is_own.index(True)], np.array([row])))[0]
            if other_slides:
                parts = [part for part, same in zip(parts, is_own, strict=True) if not same]
            found = self._nearest(parts, vector, top + 1)
        query = Hit(own.store_name, own.id, row, 1.0)
        hits = [h for h in found if (h.store, h.slide, h.row) != (query.store, query.slide, row)]
        exact = not any(part.index for part in parts)
        rows = sum(len(part.slide) for part in parts)
        return SearchResult(self.name, query, hits[:top], exact, rows, lacking)

    def _find(self, typed: str, listed: list[list[StoredSlide]], lacking: list[str]) -> StoredSlide:
        by_id = {slide.id: slide for slides in reversed(listed) for slide in slides}
        known = by_id.keys() | lacking
        ids = [typed] if typed in known else SlideNames(known).find(typed)
        if len(ids) == 1 and ids[0] in by_id:
            return by_id[ids[0]]
        if len(ids) == 1:
            raise UnknownNameError(
                f"Slide {ids[0]} has no {self.name} features. Choose another --set, or add them "
                "with `featstore extract --add`."
            )
        raise UnknownNameError(
            f"There {'are several slides' if ids else 'is no slide with tissue'} named {typed!r} "
            f"in {' or '.join(store.name for store in self._stores)}. See `featstore info --json`."
        )

    def _identity(self, slide: StoredSlide) -> tuple[str, str]:
        return slide.id, slide.record.arrays[self.name].checksum

    def _parts(self, listed: list[list[StoredSlide]], exact: bool) -> list[_Part]:
        """A slide that several stores have counts once."""
        distinct = {self._identity(s): len(s) for slides in listed for s in slides}
        large = not exact and sum(distinct.values()) > EXACT_ROWS
        parts: dict[tuple[str, str], _Part] = {}
        for slides, index in zip(listed, self._indexes, strict=True):
            if used := large and sum(map(len, slides)) > EXACT_ROWS // 10:
                index.update(slides, self._log)
                # An index that is not kept anywhere would cost more than one exact search.
                if used := index.saved or bool(self._memory):
                    index.fit_in_memory()
            for slide in slides:
                key = (identity := self._identity(slide)), used and index.digest
                parts.setdefault(identity, _Part(slide, index if used else None, key))
        current = {part.key for part in parts.values()}
        if not self._kept.keys() <= current:
            self._kept, self._room = {}, self._memory
        return list(parts.values())

    def _nearest(self, parts: Sequence[_Part], vector: np.ndarray, count: int) -> list[Hit]:
        indexed = defaultdict(list)
        hits: list[Hit] = []
        for part in parts:
            if part.index:
                indexed[part.index].append(part)
            else:
                hits += _best(part.slide, self._cosines(part, vector), None, count)
            if len(hits) > 16 * count:
                hits = _ranked(hits)[:count]
        for index, own in indexed.items():
            for part, rows in self._candidates(own, Query.of(vector, index.axes), count):
                hits += _best(part.slide, unit(self._rows(part, rows)) @ vector, rows, count)
        return _ranked(hits)[:count]

    def _cosines(self, part: _Part, vector: np.ndarray) -> np.ndarray:
        size = 4 * len(part.slide) * len(vector)
        if size <= self._room or part.key in self._kept:
            return self._keep(part, size, lambda: unit(part.slide.array(self.name))) @ vector
        return cosines(part.slide.array(self.name), vector)

    def _candidates(
        self, parts: Sequence[_Part], query: Query, count: int
    ) -> list[tuple[_Part, np.ndarray]]:
        """The rows that are worth reading, found in two passes over the index."""
        wanted = max(_READ_ROWS, _READ_PER_HIT * count)
        coarse = [self._codes(part).coarse(query) for part in parts]
        refined = max(_REFINED_ROWS, 10 * wanted, int(_REFINED_SHARE * sum(map(len, coarse))))
        chosen = _highest(coarse, refined)
        fine = [
            estimates[rows] + self._codes(part).residual_share(query, rows) if len(rows) else rows
            for part, estimates, rows in zip(parts, coarse, chosen, strict=True)
        ]
        best = zip(parts, chosen, _highest(fine, wanted), strict=True)
        return [(part, rows[places]) for part, rows, places in best if len(places)]

    def _codes(self, part: _Part) -> Codes:
        index = part.index
        assert index
        if kept := self._kept.get(part.key):
            return kept
        size = len(part.slide) * (index.axes.shape[1] // 8 + len(index.axes) + 16)
        return self._keep(part, size, lambda: index.codes(part.slide))

    def _keep(self, part: _Part, size: int, make: Callable[[], _T]) -> _T:
        """Every search visits all slides, so keeping the first ones beats any eviction."""
        if part.key in self._kept:
            return self._kept[part.key]
        made = make()
        if size <= self._room:
            self._kept[part.key], self._room = made, self._room - size
        return made

    def _rows(self, part: _Part, rows: np.ndarray) -> np.ndarray:
        """(N, D) float16. With an index they are read singly, and checked against its checksums."""
        slide, record = part.slide, part.slide.record.arrays[self.name]
        if part.index and isinstance(files := part.index.files, Folder):
            path = f"slides/{slide_key(slide.id)}/{self.name}"
            found = arrays.unchecked_rows(files, path, record, rows.tolist())
            if list(map(row_checksum, found)) == self._codes(part).checksums[rows].tolist():
                return np.frombuffer(b"".join(found), "<f2").reshape(len(rows), -1)
        return slide.array(self.name)[rows]


def cosines(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """(N,) float32 cosines of (N, D) rows with a unit vector."""
    starts = range(0, len(rows), _BLOCK_ROWS)
    return np.concatenate([unit(rows[at : at + _BLOCK_ROWS]) @ vector for at in starts])


def _highest(values: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """For each array, its places among the `count` highest values of all."""
    joined = np.concatenate(values)
    cut = max(0, len(joined) - count)
    places = np.sort(np.argpartition(joined, cut)[cut:])
    starts = np.cumsum([0, *map(len, values)])
    groups = np.split(places, np.searchsorted(places, starts[1:-1]))
    return [group - start for group, start in zip(groups, starts, strict=False)]


def _best(slide: StoredSlide, found: np.ndarray, rows: np.ndarray | None, count: int) -> list[Hit]:
    places = np.argsort(-found, kind="stable")[:count]
    pairs = zip(places if rows is None else rows[places], found[places].clip(-1, 1), strict=True)
    return [Hit(slide.store_name, slide.id, int(row), float(cosine)) for row, cosine in pairs]


def _ranked(hits: list[Hit]) -> list[Hit]:
    return sorted(hits, key=lambda hit: (-hit.similarity, hit.slide, hit.row))
