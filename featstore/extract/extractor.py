"""Warm encoders, and the three stages that slides pass through side by side."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from typing import Self

import numpy as np

from featstore.encoders.device import Device
from featstore.encoders.embedder import MIXED_AREA_UM2, Embedder
from featstore.encoders.threads import thread_pool, tuned_process
from featstore.extract.encoding import Feeder, Rows, Stopped
from featstore.extract.pipeline import Pipeline
from featstore.extract.probe import compute_probe
from featstore.extract.progress import SlideOutcome, Tally
from featstore.extract.rules import Rules
from featstore.extract.task import SlideTask
from featstore.pixels.patches import cutters_for
from featstore.pixels.stopwatch import Stopwatch
from featstore.pixels.survey import Survey
from featstore.slides.discovery import SlideSource
from featstore.store import Store

RETRY_SECONDS = 0.5
"""How long to wait before asking again for slides that other jobs hold."""


class Extractor:
    """While one slide is encoded, the next ones are surveyed and the last one is written.

    Use it in a `with` block. Setting `stop` ends its work within a few batches.
    """

    def __init__(
        self, pipeline: Pipeline, device: Device, stop: threading.Event | None = None
    ) -> None:
        self.device = device
        self.clock = Stopwatch()
        self._pipeline = pipeline
        self._stop = stop or threading.Event()
        timed = partial(self.clock, "encoding")
        self.embedder = Embedder(pipeline.encoders, device, pipeline.precision, timed)
        self._readers = thread_pool(device.readers, "read")
        self._ahead = max(1, device.readers // 4)
        cutters = cutters_for(pipeline.views, device, self._readers, self.clock)
        self._feeder = cache(partial(Feeder, pipeline.space, cutters, stop=self._stop))
        self._choosing = threading.Lock()
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._held.enter_context(tuned_process())
        self._held.callback(self._readers.shutdown, cancel_futures=True)
        self._held.enter_context(self.embedder)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def probe(self) -> dict[str, np.ndarray]:
        probe = compute_probe(self._pipeline, self.embedder, self._readers)
        self.clock.take()
        return probe

    def run(self, sources: Sequence[SlideSource], store: Store, rules: Rules, tally: Tally) -> None:
        """Returns when each slide is in the store or has failed, whichever job wrote it."""
        tally.workers[""] = str(self.device.torch), self.device.streams
        while sources := self.sweep(sources, store, rules, tally):
            if self._stop.wait(RETRY_SECONDS):
                break

    def _feeder_for(self, found: Survey) -> Feeder:
        is_small = found.tissue_um2 < MIXED_AREA_UM2
        with self._choosing:  # a worker sweeps in several threads, which must share each feeder
            return self._feeder(self.embedder.for_small_slides if is_small else self.embedder)

    def sweep(
        self, sources: Iterable[SlideSource], store: Store, rules: Rules, tally: Tally
    ) -> list[SlideSource]:
        """One pass, which returns the slides that other jobs hold."""
        busy = []
        open_tasks: set[SlideTask] = set()
        begun: deque[tuple[SlideTask, Future[Survey | SlideOutcome | None]]] = deque()
        written: deque[Future[None]] = deque()
        waiting = iter(sources)

        def end(task: SlideTask, outcome: SlideOutcome | None) -> None:
            task.close()
            open_tasks.discard(task)
            if outcome is None:
                busy.append(task.source)
            else:
                tally.finish(outcome)

        def write(task: SlideTask, found: Survey, rows: list[Rows]) -> None:
            end(task, task.commit(found, rows))

        def close_all() -> None:
            for task in open_tasks:
                task.close()
            tally.stopwatch.add(self.clock.take())

        with ExitStack() as stack:
            stack.callback(close_all)
            surveyors = stack.enter_context(thread_pool(self._ahead, "survey"))
            writers = stack.enter_context(thread_pool(self._ahead, "write"))
            stack.callback(surveyors.shutdown, cancel_futures=True)
            while not self._stop.is_set():
                for source in islice(waiting, self._ahead + 1 - len(begun)):
                    task = SlideTask(source, store, rules, self.clock, self._stop)
                    open_tasks.add(task)
                    begun.append((task, surveyors.submit(task.begin, self._pipeline.stain)))
                # Rows wait in memory for their writer, so only a few slides may.
                while written and (len(written) > self._ahead or written[0].done()):
                    written.popleft().result()
                if not begun:
                    break
                task, future = begun.popleft()
                found = future.result()
                if not isinstance(found, Survey):
                    end(task, found)
                    continue
                feeder = self._feeder_for(found)
                tally.expect(task.source.id, feeder.embeddings(found, task.sets))
                try:
                    rows = feeder.encode(found, task.sets, partial(tally.advance, task.source.id))
                except Stopped:
                    break
                except Exception as error:
                    end(task, task.fail(error))
                else:
                    written.append(writers.submit(write, task, found, rows))
            for writing in written:
                writing.result()
        return busy
