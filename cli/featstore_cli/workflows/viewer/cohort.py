"""The list of slides, with the scores and flags that a background thread adds to it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from cachetools import LRUCache

from featstore.errors import FeatstoreError, StoreError
from featstore.explore import Searcher
from featstore.explore.listing import chosen_set
from featstore.explore.metadata import TableOptions, read_metadata
from featstore.explore.quality.check import check_store
from featstore.identity.origins import origin_name, slide_origins
from featstore.store import Store, StoredSlide
from featstore.tables.label_tables import table_paths
from featstore_heads.scoring.heatmaps import Heatmaps
from featstore_heads.scoring.on_demand import Scorer

_SEARCH_MEMORY = 2**30
_KEPT_SCORES, _KEPT_SEARCHERS = 20_000_000, 2


class _Stopped(Exception):
    pass


class Cohort:
    """The slides that the store had at the start. One that is removed is no longer served."""

    def __init__(
        self, store: Store, scorer: Scorer | None, tables: TableOptions, log: Callable[[str], None]
    ) -> None:
        self.store, self.scorer, self._log = store, scorer, log
        self.default_set = chosen_set(store)
        if scorer and table_paths(tables.labels) and not tables.target:
            tables = replace(tables, target=scorer.target)
        trained = [member.id for member in scorer.model.roster.slides] if scorer else []
        metadata = read_metadata(store, tables, trained)
        sites, columns = metadata.sites, metadata.labels
        if scorer:
            log("Looking for slides and patients that training saw")
            scorer.recognise(metadata.patients, slide_origins([store])[0])
            sites = scorer.trained_sites() | sites
            if not tables.target:  # a pack's other columns say nothing of this model's errors
                columns = {scorer.target: scorer.trained_labels() | columns.get(scorer.target, {})}
        self._target = next(iter(columns), None)
        labels = columns.get(self._target or "", {})
        self._entries: dict[str, dict[str, Any]] = {
            record.id: {
                "id": record.id,
                "locations": record.rows,
                "thumbnail": "thumbnail" in record.arrays,
                "label": labels.get(record.id),
                "site": sites.get(record.id),
                "patient": metadata.patients.get(record.id),
                "flags": {},
            }
            for record in store.records(damage={})
        }
        self._status: str | None = "Starting"
        self._problems: list[str] = []
        self._stop = threading.Event()
        self._kept: LRUCache = LRUCache(_KEPT_SCORES, lambda h: len(h.main.rows) * len(h.layers))
        self._keeping = threading.Lock()
        self.searcher = lru_cache(_KEPT_SEARCHERS)(self._new_searcher)
        self._thread = threading.Thread(target=self._work, name="viewer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def to_json(self) -> dict[str, Any]:
        status = self._status  # first, so that a list without one is complete
        ids = {record.id for record in self.store.records(damage={})}
        return {
            "name": origin_name(self.store),
            "target": self._target,
            "score": self.scorer and self.scorer.title,
            "status": status,
            "problems": self._problems,
            "slides": [entry for slide, entry in self._entries.items() if slide in ids],
        }

    def slide(self, slide_id: str) -> StoredSlide:
        self.store.forget(slide_id)
        return self.store[slide_id]

    def entry(self, slide: StoredSlide) -> dict[str, Any]:
        return self._entries.get(slide.id, {"id": slide.id, "flags": {}})

    def heatmaps(self, slide: StoredSlide) -> Heatmaps | None:
        """`None` without a model, or if the slide cannot be scored. Its entry then says why."""
        if not (self.scorer and len(slide)):
            return None
        key = slide.id, slide.record.content(slide.feature_sets)
        with self._keeping:
            found = self._kept.get(key)
        if found is None and (found := self._score(slide)):
            with self._keeping, suppress(ValueError):  # it alone is too large to keep
                self._kept[key] = found
        return found

    def _score(self, slide: StoredSlide) -> Heatmaps | None:
        assert self.scorer
        try:
            score, heatmaps = self.scorer.score(slide, self.entry(slide).get("label"))
        except FeatstoreError as error:
            self._note(slide.id, warning=str(error))
            return None
        self._note(slide.id, **asdict(score), warning=heatmaps.warning)
        return heatmaps

    def _note(self, slide_id: str, **facts: object) -> None:
        if slide_id in self._entries:  # a new dict, since another thread may be sending the old
            self._entries[slide_id] = self._entries[slide_id] | facts

    def _new_searcher(self, name: str) -> Searcher:
        return Searcher(self.store.reopened(), name, memory=_SEARCH_MEMORY, log=self._log)

    def _work(self) -> None:
        ids = [slide for slide, entry in self._entries.items() if entry["locations"]]
        for step in (self._score_all, self._prepare_search, self._check):
            try:
                step(ids)
            except Exception as error:
                if self._stop.is_set():
                    return
                self._problems.append(f"{self._status} failed: {error}")
        self._status = None

    def _progress(self, doing: str) -> None:
        if self._stop.is_set():
            raise _Stopped
        self._status = doing

    def _score_all(self, ids: list[str]) -> None:
        for number, slide in enumerate(ids if self.scorer else (), start=1):
            self._progress(f"Scoring slide {number:,} of {len(ids):,}")
            with suppress(StoreError):  # it was removed, or the check will flag it as damaged
                if "score" not in self._entries[slide]:
                    self.heatmaps(self.slide(slide))

    def _prepare_search(self, ids: list[str]) -> None:
        self._progress("Preparing the search")
        having = (slide for slide in ids if self.default_set in self.slide(slide).feature_sets)
        if first := next(having, None):
            self.searcher(self.default_set).search(first, 0)

    def _check(self, ids: list[str]) -> None:
        steps = (f"Checking slide {number:,} of {len(ids):,}" for number in range(1, len(ids) + 1))

        def advance() -> None:
            self._progress(next(steps, "Comparing the slides"))

        advance()
        check = check_store(self.store.reopened(), self.default_set, advance)
        for slide, flags in check.flags.items():
            self._note(slide, flags=flags)
