"""What runs on a Dask worker: encoders loaded once, and slides read and written on the spot."""

import asyncio
import threading
from dataclasses import dataclass
from typing import Any

from distributed import WorkerPlugin, get_worker

from featstore.encoders.device import pick_device
from featstore.errors import StoreError
from featstore.extract.extractor import Extractor
from featstore.extract.pipeline import Pipeline
from featstore.extract.probe import PROBE_ADVICE
from featstore.extract.progress import SlideOutcome, Tally
from featstore.extract.rules import Rules
from featstore.resources import allow_malloc_tuning
from featstore.slides.discovery import SlideSource
from featstore.store import Store, open_store
from featstore.store.compatibility import require_probe

SLIDES_PER_WORKER = 2
"""So that a device has the next slide's patches when one slide ends."""


@dataclass(frozen=True)
class Report:
    """`outcome` is `None` if another job holds the slide, or this one is ending."""

    outcome: SlideOutcome | None
    worker: str
    device: tuple[str, int]
    stages: dict[str, float]


class ExtractionPlugin(WorkerPlugin):
    """Carries a job's weights and stain target to every worker, also to those that join later.

    Worker n of a local cluster gets `devices[n]`, and `cores`. Any other gets the first device,
    and a core for each of its threads.
    """

    def __init__(
        self, name: str, pipeline: Pipeline, store: str, devices: list[str], cores: int | None
    ) -> None:
        self.name = name
        self._pipeline, self._location, self._devices, self._cores = pipeline, store, devices, cores

    def setup(self, worker: Any) -> None:
        # This runs on the worker's event loop, so the slow part waits for the first slide.
        local = self._cores is not None
        if local:
            allow_malloc_tuning()
        self._device = self._devices[int(worker.name) % len(self._devices) if local else 0]
        self._cores = self._cores or worker.state.nthreads
        self._worker = str(worker.name)
        self._ready: tuple[Extractor, Store] | None = None
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._slots = threading.Semaphore(SLIDES_PER_WORKER)

    async def teardown(self, worker: Any) -> None:
        # Waited for, because a process that exits while a thread is inside torch aborts.
        self._stop.set()
        await asyncio.to_thread(self._close)

    def attempt(self, source: SlideSource, rules: Rules) -> Report:
        with self._slots:
            if self._stop.is_set():
                return Report(None, self._worker, (self._device, 0), {})
            extractor, store = self._start()
            tally = Tally()
            extractor.sweep([source], store, rules, tally)
        device = str(extractor.device.torch), extractor.device.streams
        return Report(tally.outcomes.get(source.id), self._worker, device, tally.stopwatch.take())

    def _start(self) -> tuple[Extractor, Store]:
        with self._lock:
            if self._ready is None:
                try:
                    store = open_store(self._location)
                except StoreError as error:
                    raise StoreError(
                        f"Worker {self._worker} cannot open the store. Every worker needs the "
                        f"store and the slides at the same paths as the command. {error}"
                    ) from error
                device = pick_device(self._device, self._cores)
                extractor = Extractor(self._pipeline, device, self._stop).__enter__()
                try:
                    where = f"Worker {self._worker}"
                    space, names = self._pipeline.space, (store.name, where)
                    store.space.require_same(
                        space, names=names, advice=PROBE_ADVICE, sets=space.sets
                    )
                    require_probe(store, extractor.probe(), where, PROBE_ADVICE)
                except BaseException:
                    extractor.__exit__()
                    raise
                self._ready = extractor, store
            return self._ready

    def _close(self) -> None:
        for _ in range(SLIDES_PER_WORKER):
            self._slots.acquire()
        if self._ready:
            self._ready[0].__exit__()
        self._slots.release(SLIDES_PER_WORKER)


def attempt(job: str, source: SlideSource, rules: Rules) -> Report:
    plugin = get_worker().plugins[job]
    assert isinstance(plugin, ExtractionPlugin)
    return plugin.attempt(source, rules)
