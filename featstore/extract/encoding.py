"""Feeds one slide's patches to the encoders in full batches, and collects the rows."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial

import numpy as np
import torch

from featstore.encoders.device import is_out_of_memory
from featstore.encoders.embedder import Embedder
from featstore.encoders.encoder import MIXED, Stage
from featstore.errors import FeatstoreError, SlideError
from featstore.extract.dense import CPU_TILE, GPU_TILE, sweep
from featstore.pixels.grid import spread_order
from featstore.pixels.nesting import children
from featstore.pixels.patches import PatchCutter, View, joined
from featstore.pixels.survey import Survey
from featstore.store import FeatureSpace
from featstore.units import split_at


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
    """A slide's embeddings on one grid, which fill in as batches finish."""

    def __init__(self, centers: np.ndarray, split: int, widths: dict[str, int]) -> None:
        self.centers, self.split = centers, split
        locations = len(centers)
        self.kept = np.zeros(locations, bool)
        self.arithmetic: dict[str, str] = {}
        self.features = {
            name: np.zeros((locations, dim), np.float16) for name, dim in widths.items()
        }
        self.batches: deque[Future[None]] = deque()

    def keep(
        self, name: str, rows: np.ndarray, advance: Callable[[int], None], values: np.ndarray
    ) -> None:
        if not np.abs(values).max(initial=0) <= np.finfo(np.float16).max:  # true for NaN too
            raise SlideError(
                f"The encoder's output at {name} is not finite, or too large for float16. "
                "Check the weights, or try --precision float32."
            )
        self.features[name][rows] = values
        advance(len(rows))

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
        self,
        space: FeatureSpace,
        cutters: dict[int, PatchCutter],
        embedder: Embedder,
        stop: threading.Event,
    ) -> None:
        self._stop = stop
        self._checking = threading.Lock()
        self._space = space
        self._cutters = cutters
        self._embedder = embedder
        # Enough waiting batches that no stream runs dry while the next patches are cut.
        device = embedder.device
        self._room = threading.Semaphore(2 * device.streams + (0 if device.is_gpu else 8))

    def embeddings(self, survey: Survey, sets: list[str]) -> int:
        """How many `encode` will compute."""
        return len(survey.centers) * sum(split_at(self._space.sets[n].mpp) ** 2 for n in sets)

    def encode(self, survey: Survey, sets: list[str], advance: Callable[[int], None]) -> list[Rows]:
        """One for each grid, coarsest first. It returns once the last batch is queued.

        `advance` hears of each finished batch's size.
        """
        while True:
            size = self._embedder.batch
            try:
                with self._checking:
                    self._check_arithmetic(survey)
                return self._encode(survey, sets, advance)
            except RuntimeError as error:  # memory that the encoder lacks is mended where it runs
                if not (is_out_of_memory(error) and self._embedder.shrink(size)):
                    raise _device_error(error) from error

    def _encode(
        self, survey: Survey, sets: list[str], advance: Callable[[int], None]
    ) -> list[Rows]:
        grids, parents = [], survey.centers
        for split, cutter in self._cutters.items():
            if widths := {
                name: self._space.sets[name].dim for name in sets if name in cutter.views
            }:
                grids.append(Rows(children(parents, survey.stride_um, split), split, widths))
                self._fill(grids[-1], survey, advance)
                if split == 1:
                    parents = parents[grids[-1].kept]
        return grids

    def _fill(self, result: Rows, survey: Survey, advance: Callable[[int], None]) -> None:
        result.arithmetic = {name: self._embedder.arithmetic(name) for name in result.features}
        dense = [name for name in result.features if self._space.sets[name].dense]
        if patchwise := [name for name in result.features if name not in dense]:
            self._fill_patches(result, patchwise, survey, advance)
        else:
            result.kept[:] = True
        if dense:
            self._fill_tiles(result, dense, survey, advance)

    def _fill_tiles(
        self, result: Rows, sets: list[str], survey: Survey, advance: Callable[[int], None]
    ) -> None:
        cutter, embedder = self._cutters[result.split], self._embedder
        side = GPU_TILE if embedder.device.is_gpu else CPU_TILE
        clipped = {name: np.zeros(len(result.centers), bool) for name in sets}

        def keep(name: str, rows: np.ndarray, means: list[np.ndarray]) -> None:
            if len(rows):  # in some tiles no window ends
                clipped[name][rows] = means[1][:, 0] > 1 if means[1:] else False
                sound = ~clipped[name][rows]
                result.keep(name, rows[sound], advance, means[0][sound])

        def queue(stages: dict[str, list[Stage]], chosen: np.ndarray, kept: np.ndarray) -> None:
            with closing(
                sweep(stages, cutter, survey, result.centers[chosen], side, kept)
            ) as tiles:
                for (name, rows, tile), pixels in tiles:
                    work = partial(tile.run, pixels), partial(keep, name, chosen[rows])
                    self._queue(result, partial(embedder.submit_tile, *work))

        everywhere = np.arange(len(result.centers))
        queue({name: embedder.stages(name) for name in sets}, everywhere, result.kept)
        if any(result.arithmetic[name] == MIXED.name for name in sets):
            wait(result.batches)
            for name in sets:
                if len(again := everywhere[clipped[name] & result.kept]):
                    whole = np.ones(len(again), bool)
                    queue({name: embedder.stages(name, exact=True)}, again, whole)
                    result.kept[again] = whole

    def _fill_patches(
        self, result: Rows, sets: list[str], survey: Survey, advance: Callable[[int], None]
    ) -> None:
        cutter, rows = self._cutters[result.split], np.empty(0, np.int64)
        sharing: dict[View, list[str]] = {}
        for name in sets:
            sharing.setdefault(cutter.views[name], []).append(name)
        waiting: dict[View, list[torch.Tensor]] = {view: [] for view in sharing}

        def flush(count: int, size: int) -> np.ndarray:
            for view, parts in waiting.items():
                pixels = parts[0] if len(parts) == 1 else torch.cat(parts)
                waiting[view] = [pixels[count:]] if count < len(pixels) else []
                for start in range(0, count, size):
                    batch = slice(start, min(start + size, count))
                    for name in sharing[view]:
                        keep = partial(result.keep, name, rows[batch], advance)
                        self._queue(
                            result, partial(self._embedder.submit, name, pixels[batch], keep)
                        )
            return rows[count:]

        with closing(cutter.cut(survey, result.centers)) as steps:
            for step in steps:
                result.kept[step.rows] = True
                rows = np.concatenate([rows, step.rows])
                for view, parts in waiting.items():
                    parts.append(step.pixels[sharing[view][0]])
                if len(rows) >= (size := self._embedder.batch):
                    rows = flush(len(rows) - len(rows) % size, size)
        if len(rows):
            flush(len(rows), self._embedder.batch)

    def _check_arithmetic(self, survey: Survey) -> None:
        if wanted := self._embedder.unchecked():
            sample = survey.centers[spread_order(survey.centers)[:wanted]]
            patches: dict[str, torch.Tensor] = {}
            for cutter in self._cutters.values():
                patches |= joined(cutter.cut(survey, sample, rough=True))
            if patches:
                self._embedder.check(patches)

    def _queue(self, result: Rows, submit: Callable[[], Future[None]]) -> None:
        if self._stop.is_set():
            raise Stopped
        self._room.acquire()
        try:
            batch = submit()
        except BaseException:
            self._room.release()
            raise
        batch.add_done_callback(lambda _: self._room.release())
        result.batches.append(batch)
        while result.batches and result.batches[0].done():
            result.batches.popleft().result()
