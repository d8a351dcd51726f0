"""Warm encoders, and the three stages that slides pass through side by side."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

import numpy as np

from featstore.encoders.device import Device, one_thread_per_call
from featstore.encoders.embedder import Embedder, thread_pool
from featstore.encoders.resnet import INPUT_MEAN, INPUT_STD, WIDTH
from featstore.encoders.weights import Encoder
from featstore.extract.encoding import Feeder, Rows
from featstore.extract.patches import PatchCutter
from featstore.extract.probe import compute_probe
from featstore.extract.progress import Outcome, Tally
from featstore.extract.settings import StainChoice
from featstore.extract.survey import Survey
from featstore.extract.task import Rules, SlideTask
from featstore.slides.canvas import PIXEL_RULE
from featstore.slides.discovery import SlideSource
from featstore.slides.grid import PATCH_PX
from featstore.store import FeatureSpace, Store
from featstore.store.space import ScaleSpace, scale_mpp


def feature_space(encoders: dict[str, Encoder], stain: StainChoice) -> FeatureSpace:
    scales = {
        scale: ScaleSpace(
            mpp=scale_mpp(scale), patch_px=PATCH_PX, dim=WIDTH, encoder=e.name, weights=e.digest
        )
        for scale, e in encoders.items()
    }
    return FeatureSpace(
        scales=scales,
        pixel_rule=PIXEL_RULE,
        input_mean=INPUT_MEAN,
        input_std=INPUT_STD,
        stain=stain.method,
        stain_target=stain.target,
    )


class Extractor:
    """While one slide is encoded, the next ones are surveyed and the last one is written."""

    def __init__(
        self, encoders: dict[str, Encoder], stain: StainChoice, device: Device, *, exact: bool
    ) -> None:
        self.embedder = Embedder(encoders, device, exact=exact)
        self._scales, self._stain = list(encoders), stain
        self._readers = thread_pool(device.readers, "read")
        self._ahead = max(1, device.readers // 4)
        cutter = PatchCutter(self._scales, stain, device, self._readers)
        self._feeder = Feeder(self._scales, cutter, self.embedder)

    @contextmanager
    def running(self) -> Iterator["Extractor"]:
        with one_thread_per_call():
            try:
                yield self
            finally:
                self.embedder.close()
                self._readers.shutdown(cancel_futures=True)

    def probe(self) -> dict[str, np.ndarray]:
        return compute_probe(self._scales, self._stain, self.embedder, self._readers)

    def run(self, sources: Iterable[SlideSource], store: Store, rules: Rules, tally: Tally) -> None:
        """Returns when each slide is in the store or has failed, whichever job wrote it."""
        while busy := self._sweep(sources, store, rules, tally):
            with store.claim(busy[0].id):  # holding nothing else, so two jobs cannot deadlock
                sources = busy

    def _sweep(
        self, sources: Iterable[SlideSource], store: Store, rules: Rules, tally: Tally
    ) -> list[SlideSource]:
        """One pass, which returns the slides that other jobs are working on."""
        busy = []
        open_tasks: set[SlideTask] = set()
        begun: deque[tuple[SlideTask, Future[Survey | Outcome | None]]] = deque()
        written: deque[Future[None]] = deque()
        waiting = iter(sources)

        def end(task: SlideTask, outcome: Outcome | None) -> None:
            task.close()
            open_tasks.discard(task)
            if outcome is None:
                busy.append(task.source)
            else:
                tally.finish(outcome)

        def write(task: SlideTask, found: Survey, rows: Rows) -> None:
            end(task, task.commit(found, rows))

        with ExitStack() as stack:
            stack.callback(lambda: [task.close() for task in open_tasks])
            surveyors = stack.enter_context(thread_pool(self._ahead, "survey"))
            writers = stack.enter_context(thread_pool(self._ahead, "write"))
            stack.callback(surveyors.shutdown, cancel_futures=True)
            while True:
                for source in islice(waiting, self._ahead + 1 - len(begun)):
                    task = SlideTask(source, store, rules)
                    open_tasks.add(task)
                    begun.append((task, surveyors.submit(task.begin)))
                # Rows wait in memory for their writer, so only a few slides may.
                while written and (len(written) > self._ahead or written[0].done() or not begun):
                    written.popleft().result()
                if not begun:
                    return busy
                task, future = begun.popleft()
                found = future.result()
                if not isinstance(found, Survey):
                    end(task, found)
                    continue
                tally.expect(task.source.id, len(found.centers))
                try:
                    rows = self._feeder.encode(found, partial(tally.advance, task.source.id))
                except Exception as error:
                    end(task, task.fail(error))
                else:
                    written.append(writers.submit(write, task, found, rows))
