"""Cuts co-centred patches from canvas tiles, each decoded and normalised once for all views."""

from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.encoders.device import Device
from featstore.pixels.canvas import Canvas
from featstore.pixels.device_resample import read_on_device, resamples_well
from featstore.pixels.grid import footprint, touching
from featstore.pixels.settings import NO_STAIN, StainChoice
from featstore.pixels.stopwatch import Stopwatch
from featstore.pixels.survey import Survey
from featstore.slides.reader import WHITE, Box
from featstore.stain.apply import Repainter
from featstore.stain.reference import StainToolsNormaliser
from featstore.units import (
    PATCH_PX,
    CanvasPixels,
    MicronsPerPixel,
    PatchPixels,
    scale_mpp,
    split_at,
)

_TILE = CanvasPixels(896)
_BAND = 16  # tiles: a slide is swept in bands this wide, so the tiles held do not grow with it
_CPU_STEP_ROWS = 32


class View(NamedTuple):
    """What an encoder is shown of a location."""

    mpp: MicronsPerPixel
    side: PatchPixels
    stain: StainChoice

    @property
    def split(self) -> int:
        return split_at(self.mpp)

    @property
    def reduction(self) -> int:
        """Canvas pixels along the side of one of its pixels."""
        return round(self.mpp * self.split)

    @property
    def even_side(self) -> int:
        return self.side + self.side % 2


def views_at(
    scales: Iterable[str], stain: StainChoice, side: PatchPixels = PATCH_PX
) -> dict[str, View]:
    return {scale: View(scale_mpp(scale), side, stain) for scale in scales}


class Patches(NamedTuple):
    """Per view, (N, 3, H, W) float32 from 0 to 255, for these rows of the centres."""

    rows: np.ndarray
    pixels: dict[str, Tensor]


def joined(parts: Iterable[Patches]) -> dict[str, Tensor]:
    """Per view, the pixels of all the parts in turn. Without any, there are no views."""
    cut = [part.pixels for part in parts]
    return {name: torch.cat([own[name] for own in cut]) for name in cut[0]} if cut else {}


class Region(NamedTuple):
    """A box of a view's pixels."""

    view: View
    box: Box


class _Tile(NamedTuple):
    box: Box
    images: dict[View, Tensor]
    """(3, H, W) sums of canvas pixels."""
    damage: list[Box]


_Place = tuple[int, int, int]
"""A band, a column and a row. A tile that two bands need is read twice rather than kept."""


class _Step(NamedTuple):
    rows: np.ndarray
    tiles: dict[_Place, Box]
    """What these rows need read of each tile."""


class PatchCutter:
    """For views of one canvas (up to 10×, 20× or 40×), with at most one stain target."""

    def __init__(
        self,
        views: Mapping[str, View],
        device: Device,
        readers: Executor,
        clock: Stopwatch | None = None,
    ) -> None:
        self.views = views
        self._distinct = list(dict.fromkeys(views.values()))
        (self._split,) = {view.split for view in self._distinct}
        self._reach = CanvasPixels(max(view.even_side * view.reduction for view in self._distinct))
        stain = next((view.stain for view in self._distinct if view.stain.target), NO_STAIN)
        self._target = stain.target
        self._clock = clock or Stopwatch()
        self._device = device
        self._device_resamples = resamples_well(device)
        self._readers = readers
        per_patch = stain.method == "staintools"
        self._per_patch = StainToolsNormaliser(stain.target) if per_patch and stain.target else None

    def cut(
        self, survey: Survey, centers: np.ndarray, *, rough: bool = False
    ) -> Generator[Patches, None, None]:
        """The patches around (N, 2) grid centres in microns, less those that touch damaged pixels.

        Tiles are read whole, since OpenSlide's blur of a coarse level depends on where a read
        starts. `rough` reads only what the patches cover, for a sample that is not stored.
        """
        canvas = self._canvas(survey)
        centers = centers * self._split  # canvas pixels from here on
        steps = list(self._plan(centers, canvas.extent, rough))
        with closing(self._read(survey, [step.tiles for step in steps])) as read:
            for step, ready in zip(steps, read, strict=True):
                damage = (box for tile in ready for box in tile.damage)
                rows = step.rows[~touching(centers[step.rows], self._reach, damage)]
                if len(rows):
                    cut = {v: self._gather(ready, centers[rows], v) for v in self._distinct}
                    yield Patches(rows, {name: cut[view] for name, view in self.views.items()})

    def regions(
        self, survey: Survey, regions: Sequence[Region]
    ) -> Generator[tuple[Tensor, list[Box]], None, None]:
        """Each as (3, H, W) float32 from 0 to 255, with the damage near it in canvas pixels."""
        whole, steps = _whole_pixels(self._canvas(survey).extent), []
        for view, box in regions:
            cells = Box(*(edge * view.reduction for edge in box)).cells(_TILE, _TILE)
            steps.append({(0, x, y): part for x, y, cell in cells if (part := cell & whole)})
        with closing(self._read(survey, steps)) as read:
            for (view, box), ready in zip(regions, read, strict=True):
                pixels = self._window(ready, box, view).float().div_(view.reduction**2)
                yield pixels, [box for tile in ready for box in tile.damage]

    def _canvas(self, survey: Survey) -> Canvas:
        return Canvas(survey.canvas.slide, 1 / self._split) if self._split > 1 else survey.canvas

    def _read(
        self, survey: Survey, steps: Sequence[Mapping[_Place, Box]]
    ) -> Generator[list[_Tile], None, None]:
        """The tiles of each step. They are read ahead, and kept until their last use."""
        repaint = None
        if survey.stain and self._target:
            repaint = Repainter(survey.stain, self._target, self._device.torch)
        survey = replace(survey, canvas=self._canvas(survey))
        uses = Counter(key for step in steps for key in step)
        needed: dict[_Place, Box] = {}
        for key, part in (item for step in steps for item in step.items()):
            needed[key] = needed.get(key, part) | part
        unread = deque(uses)  # in the order of first use
        tiles: dict[_Place, Future[_Tile]] = {}
        seen: set[_Place] = set()
        try:
            for step in steps:
                seen.update(step)
                while unread and len(uses) - len(unread) < len(seen) + 2 * self._device.readers:
                    key = unread.popleft()
                    tiles[key] = self._readers.submit(self._load, survey, needed[key], repaint)
                ready = [tiles[key].result() for key in step]
                for key in step:
                    uses[key] -= 1
                    if not uses[key]:
                        del tiles[key]
                yield ready
        finally:
            # The caller closes the slide next, so no read may still be under way.
            for future in [future for future in tiles.values() if not future.cancel()]:
                future.exception()

    def _plan(self, centers: np.ndarray, extent: Box, rough: bool) -> Iterator[_Step]:
        columns, rows = (centers // _TILE).T
        order = np.lexsort((columns, rows, columns // _BAND))
        # A CPU takes a tile at a time, which stays in its cache. A GPU wants few, large calls.
        across, most = (_BAND, self._device.batch) if self._device.is_gpu else (1, _CPU_STEP_ROWS)
        cells = centers[order] // (across * _TILE, _TILE)
        breaks = np.flatnonzero(np.diff(cells, axis=0).any(axis=1)) + 1
        whole = _whole_pixels(extent)
        for group in np.split(order, breaks):
            for start in range(0, len(group), most):
                part = group[start : start + most]
                boxes = self._tiles_under(centers[part], whole, rough)
                band = int(columns[part[0]]) // _BAND
                yield _Step(part, {(band, b.left // _TILE, b.top // _TILE): b for b in boxes})

    def _tiles_under(self, centers: np.ndarray, whole: Box, rough: bool) -> Iterator[Box]:
        area = footprint(centers, self._reach)
        limit = (area & whole if rough else None) or whole
        edges = (centers[:, :1] + (-self._reach // 2, self._reach // 2 - 1)) // _TILE
        columns = {
            c for first, last in set(map(tuple, edges.tolist())) for c in range(first, last + 1)
        }
        cells = (cell for column, _, cell in area.cells(_TILE, _TILE) if column in columns)
        return filter(None, (cell & limit for cell in cells))

    def _load(self, survey: Survey, box: Box, repaint: Repainter | None) -> _Tile:
        with self._clock("reading"):
            if self._device_resamples:
                image, damage = read_on_device(survey.canvas, box, self._device)
            else:
                rgb, damage = survey.canvas.read(box)
                image = self._device.upload(np.moveaxis(rgb, 2, 0).copy())
            survey.sharpness.note(box, image, self._split)
        with self._clock("stain"):
            plain = {1: image}
            stained = {1: repaint(image)} if repaint else plain
            images = {
                view: _reduced(stained if view.stain.target else plain, view.reduction)
                for view in self._distinct
            }
        return _Tile(box, images, damage)

    def _window(self, tiles: Sequence[_Tile], area: Box, view: View) -> Tensor:
        """(3, H, W) sums of canvas pixels, for a box of the view's pixels."""
        factor = view.reduction
        sums = torch.uint8 if factor == 1 else torch.int16
        window = torch.full(
            (3, *area.shape), WHITE * factor**2, dtype=sums, device=self._device.torch
        )
        for tile in tiles:
            box = Box(*(edge // factor for edge in tile.box))
            if part := box & area:
                window[:, *part.within(area)] = tile.images[view][:, *part.within(box)]
        return window

    def _gather(self, tiles: Sequence[_Tile], centers: np.ndarray, view: View) -> Tensor:
        factor, side = view.reduction, view.side
        area = footprint(centers // factor, view.even_side)
        window = self._window(tiles, area, view)
        corners = centers // factor - side // 2 - area[:2]
        if window.is_cpu:
            cut = [window[:, y : y + side, x : x + side] for x, y in corners.tolist()]
            patches = torch.stack(cut).float().div_(factor**2)
        else:
            x, y = self._device.upload(corners).T
            every = window.unfold(1, side, 1).unfold(2, side, 1).permute(1, 2, 0, 3, 4)
            patches = every[y, x].contiguous() / factor**2
        with self._clock("stain"):
            return self._per_patch(patches) if self._per_patch and view.stain.target else patches


def cutters_for(
    views: Mapping[str, View], device: Device, readers: Executor, clock: Stopwatch | None = None
) -> dict[int, PatchCutter]:
    """One for each canvas that the views need, by its `split`, coarsest first."""
    return {
        split: PatchCutter(
            {name: view for name, view in views.items() if view.split == split},
            device,
            readers,
            clock,
        )
        for split in sorted({view.split for view in views.values()})
    }


def _whole_pixels(extent: Box) -> Box:
    """At 2.5× too."""
    return Box(0, 0, *(-(-side // 4) * 4 for side in extent[2:]))


def _reduced(levels: dict[int, Tensor], factor: int) -> Tensor:
    """Sums of `factor` × `factor` pixels of `levels[1]`. They are kept in `levels`."""
    if factor not in levels:
        levels[factor] = _halved(_reduced(levels, factor // 2))
    return levels[factor]


def _halved(image: Tensor) -> Tensor:
    """The 2 × 2 sums of (3, H, W), which are exact and half the size of float means."""
    rows = image[:, ::2].short() + image[:, 1::2].short()
    return rows[..., ::2] + rows[..., 1::2]
