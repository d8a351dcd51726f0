"""Feeds one slide's patches to the encoders in full batches, and collects the rows."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing

import numpy as np
import torch

from featstore.encoders.device import is_out_of_memory
from featstore.encoders.embedder import Embedder
from featstore.errors import FeatstoreError, SlideError
from featstore.extract.pipeline import by_set
from featstore.pixels.grid import spread_order
from featstore.pixels.patches import PatchCutter, joined
from featstore.pixels.survey import Survey
from featstore.store import FeatureSpace
from featstore.store.set_names import scale_of


class Stopped(Exception):
    """The job was told to stop in the middle of a slide."""


class DeviceError(FeatstoreError):
    """The device failed, which is no slide's fault and ends the job."""


def _device_error(error: RuntimeError) -> DeviceError:
    return DeviceError(
        f"The device failed: {error}\nFinished slides are safe. Check its memory and its driver, "
        "or use another --device, then run the command again."
    )


class Rows:
    """A slide's embeddings, which fill in as batches finish."""

    def __init__(self, locations: int, widths: dict[str, int]) -> None:
        self.kept = np.zeros(locations, bool)
        self.arithmetic: dict[str, str] = {}
        self.features = {
            name: np.zeros((locations, dim), np.float16) for name, dim in widths.items()
        }
        self.batches: deque[Future[None]] = deque()

    def result(self) -> dict[str, np.ndarray]:
        """Waits for the last batch. The rows are those of `kept`."""
        try:
            for batch in self.batches:
                batch.result()
        except RuntimeError as error:
            raise _device_error(error) from error
        if self.kept.all():
            return self.features
        return {name: self.features.pop(name)[self.kept] for name in list(self.features)}


class Feeder:
    def __init__(
        self, space: FeatureSpace, cutter: PatchCutter, embedder: Embedder, stop: threading.Event
    ) -> None:
        self._stop = stop
        self._checking = threading.Lock()
        self._space = space
        self._cutter = cutter
        self._embedder = embedder
        # Enough waiting batches that no stream runs dry while the next patches are cut.
        device = embedder.device
        self._room = threading.Semaphore(2 * device.streams + (0 if device.is_gpu else 8))

    def encode(self, survey: Survey, sets: list[str], advance: Callable[[int], None]) -> Rows:
        """Returns once the last batch is queued. `advance` hears of each finished batch's size."""
        while True:
            size = self._embedder.batch
            try:
                with self._checking:
                    self._check_arithmetic(survey)
                return self._encode(survey, sets, advance)
            except RuntimeError as error:  # memory that the encoder lacks is mended where it runs
                if not (is_out_of_memory(error) and self._embedder.shrink(size)):
                    raise _device_error(error) from error

    def _encode(self, survey: Survey, sets: list[str], advance: Callable[[int], None]) -> Rows:
        result = Rows(len(survey.centers), {name: self._space.sets[name].dim for name in sets})
        result.arithmetic = {name: self._embedder.arithmetic(name) for name in sets}
        rows = np.empty(0, np.int64)
        waiting: dict[str, list[torch.Tensor]] = {scale_of(name): [] for name in sets}

        def flush(count: int, size: int) -> np.ndarray:
            for scale, parts in waiting.items():
                pixels = parts[0] if len(parts) == 1 else torch.cat(parts)
                waiting[scale] = [pixels[count:]] if count < len(pixels) else []
                for start in range(0, count, size):
                    batch = slice(start, min(start + size, count))
                    for name in (name for name in sets if scale_of(name) == scale):
                        self._queue(result, name, rows[batch], pixels[batch], advance)
            return rows[count:]

        with closing(self._cutter.cut(survey, survey.centers)) as steps:
            for step in steps:
                result.kept[step.rows] = True
                rows = np.concatenate([rows, step.rows])
                for scale, parts in waiting.items():
                    parts.append(step.pixels[scale])
                if len(rows) >= (size := self._embedder.batch):
                    rows = flush(len(rows) - len(rows) % size, size)
        if len(rows):
            flush(len(rows), self._embedder.batch)
        return result

    def _check_arithmetic(self, survey: Survey) -> None:
        if wanted := self._embedder.unchecked():
            sample = survey.centers[spread_order(survey.centers)[:wanted]]
            if patches := joined(self._cutter.cut(survey, sample, rough=True)):
                self._embedder.check(by_set(patches, self._space.sets))

    def _queue(
        self,
        result: Rows,
        name: str,
        rows: np.ndarray,
        pixels: torch.Tensor,
        advance: Callable[[int], None],
    ) -> None:
        def keep(values: np.ndarray) -> None:
            if not np.abs(values).max() <= np.finfo(np.float16).max:  # true for NaN too
                raise SlideError(
                    f"The encoder's output at {name} is not finite, or too large for float16. "
                    "Check the weights, or try --precision float32."
                )
            result.features[name][rows] = values
            advance(len(rows))

        if self._stop.is_set():
            raise Stopped
        self._room.acquire()
        try:
            batch = self._embedder.submit(name, pixels, keep)
        except BaseException:
            self._room.release()
            raise
        batch.add_done_callback(lambda _: self._room.release())
        result.batches.append(batch)
        while result.batches and result.batches[0].done():
            result.batches.popleft().result()
