"""A slide as a virtual image at an exact µm/px, from level 0's corner, white beyond its edge."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featstore.pixels.resample import Span, area_average
from featstore.slides.reader import Box, Pixels, white
from featstore.slides.slide import Slide

PIXEL_RULE = 1
"""Goes up whenever the same slide would give an encoder other pixels."""

_SOURCE_BLOCK = 2048  # the longest side of one read, which bounds the memory


class Block(NamedTuple):
    """The (H, W, 3) pixels of a level under `box`. That and `damage` are in canvas pixels."""

    box: Box
    source: np.ndarray
    rows: Span
    columns: Span
    damage: list[Box]


@dataclass(frozen=True)
class Canvas:
    slide: Slide
    mpp: float = 1.0

    @property
    def extent(self) -> Box:
        """The part of the canvas that the slide touches."""
        width, height = (math.ceil(round(side / self.mpp, 6)) for side in self.slide.size_um)
        return Box(0, 0, width, height)

    def read(self, box: Box, level: int | None = None) -> Pixels:
        """A box of canvas pixels. Unless OpenSlide blurs the level, none depends on the box."""
        result = Pixels(np.empty((*box.shape, 3), np.uint8), [])
        for block in self.blocks(box, level):
            rgb = area_average(block.source, block.rows, block.columns)
            if block.box == box:
                return Pixels(rgb, block.damage)
            result.rgb[block.box.within(box)] = rgb
            result.damage.extend(block.damage)
        return result

    def blocks(self, box: Box, level: int | None = None) -> Iterator[Block]:
        """What `read` resamples, decoded one block at a time."""
        level = self.slide.level_for(self.mpp) if level is None else level
        x, y = (self.mpp / mpp for mpp in self.slide.level_mpp(level))
        side = max(1, int(_SOURCE_BLOCK / max(x, y)))
        for *_, cell in Box(0, 0, *box.shape[::-1]).cells(side, side):
            left, top = box.left + cell.left, box.top + cell.top
            part = Box(left, top, min(left + side, box.right), min(top + side, box.bottom))
            yield self._read_block(part, level, x, y)

    def _read_block(self, box: Box, level: int, x: float, y: float) -> Block:
        columns, rows = Span(box.left, box.right, x), Span(box.top, box.bottom, y)
        wanted = Box(columns.first, rows.first, columns.last, rows.last)
        present = wanted & Box(0, 0, *self.slide.reader.sizes[level])
        if present is None:
            return Block(box, white(wanted), rows, columns, [])
        source, damage = self.slide.reader.read(level, present)
        if present != wanted:
            padded = white(wanted)
            padded[present.within(wanted)] = source
            source = padded
        touched = [
            Box(int(d.left / x), int(d.top / y), math.ceil(d.right / x), math.ceil(d.bottom / y))
            for d in damage
        ]
        return Block(box, source, rows, columns, touched)
