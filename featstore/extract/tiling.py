"""Runs a convolutional network once over a canvas, and pools a window for each location.

The canvas goes through in tiles. Each stage's tiles lie a little further down and right than the
next stage's, so a tile needs only the last rows and columns of the tiles above and left of it,
which those hand on. No margin is computed twice, and the result is that of one endless image.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import repeat
from operator import or_
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.encoders.encoder import Stage
from featstore.slides.reader import Box

_EARLIER = ((0, 1), (1, 0), (1, 1))  # tiles up, and tiles to the left


class _Piece(NamedTuple):
    """Part of a stage's output: (1, C, H, W) of each map."""

    box: Box
    maps: Sequence[Tensor]

    def copy_of(self, box: Box) -> "_Piece | None":
        shared = self.box & box
        return shared and _Piece(
            shared, [x[:, :, *shared.within(self.box)].clone() for x in self.maps]
        )


_Line = SimpleQueue[_Piece | BaseException | None]


class Tile:
    """One piece of work. It waits for the tiles above and left of it, so those must start first.

    `place` is its column and row, and `boxes` what each stage computes. `windows`, (N, 4) in
    fractions of the last stage's cells, are those that end in this tile, and `rows` their numbers.
    """

    def __init__(
        self,
        place: tuple[int, int],
        stages: Sequence[Stage],
        boxes: list[Box | None],
        rows: np.ndarray,
        windows: np.ndarray,
    ) -> None:
        self.place, self.rows = place, rows
        self._stages, self._boxes, self._windows = stages, boxes, windows
        inputs = [box and _input_of(box, s) for box, s in zip(boxes, stages, strict=True)]
        assert inputs[0]
        self.pixels = inputs[0]
        """The box of the canvas that `run` takes."""
        self._wanted = [*inputs[1:], _cells_under(windows) if len(rows) else None]
        self._incoming: list[_Line] = []
        self._outgoing: list[tuple[list[Box | None], _Line]] = []

    def follow(self, earlier: "Tile") -> None:
        self._incoming.append(SimpleQueue())
        earlier._outgoing.append((self._wanted, self._incoming[-1]))

    @torch.no_grad()
    def run(self, pixels: Tensor) -> list[np.ndarray]:
        """(3, H, W) float32 from 0 to 255, to each window's float32 means of each last map."""
        maps = [pixels[None]]
        try:
            for at, (stage, box) in enumerate(zip(self._stages, self._boxes, strict=True)):
                pieces = self._exchange(at, box and _Piece(box, stage.run(*maps)))
                if wanted := self._wanted[at]:
                    insets = self._stages[at + 1].insets if self._stages[at + 1 :] else repeat(0)
                    numbered = zip(range(len(pieces[0].maps)), insets, strict=False)
                    maps = [_assembled(pieces, k, wanted.inset(by)) for k, by in numbered]
        except BaseException as error:
            for _, line in self._outgoing:
                line.put(error)
            raise
        return [_pooled(x[0], self._windows - 2 * wanted[:2]) for x in maps] if wanted else []

    def _exchange(self, at: int, own: _Piece | None) -> list[_Piece]:
        """Hands on the edges of a stage's output, and returns it with those of earlier tiles."""
        for wanted, line in self._outgoing:
            line.put(own and (box := wanted[at]) and own.copy_of(box))
        pieces = [own] if own else []
        for line in self._incoming:
            if isinstance(piece := line.get(), BaseException):
                raise piece
            pieces += [piece] if piece else []
        return pieces


def plan_tiles(stages: Sequence[Stage], windows: np.ndarray, side: int) -> list[Tile]:
    """The tiles of `side` pixels that (N, 4) boxes of pixels need, row by row. No box is larger."""
    cell = math.prod(stage.stride for stage in stages)
    windows, cells = windows / cell, side // cell
    ending = defaultdict(list)
    for at, (column, row) in enumerate((np.ceil(windows[:, 2:] / cells) - 1).astype(int).tolist()):
        ending[row, column].append(at)
    grids = [(cells, 0)]  # by stage: a tile's side, and where the first one starts
    for stage in stages[:0:-1]:
        size, start = grids[0]
        grids.insert(0, (stage.stride * size, stage.stride * (start - 1) + stage.stop))

    needs = defaultdict(list)  # by tile: for each group of windows near it, a box per stage
    for rows in ending.values():
        boxes = [_cells_under(windows[rows])]
        for stage in stages[:0:-1]:
            boxes.insert(0, _input_of(boxes[0], stage))
        size, start = grids[0]
        for column, row, _ in Box(*(edge - start for edge in boxes[0])).cells(size, size):
            needs[row, column].append(boxes)

    tiles: dict[tuple[int, int], Tile] = {}
    for row, column in sorted(needs):
        edges = column, row, column + 1, row + 1
        areas = (Box(*(start + size * edge for edge in edges)) for size, start in grids)
        near = needs[row, column]
        own = [_bounds(boxes[at] & area for boxes in near) for at, area in enumerate(areas)]
        numbers = np.array(ending.get((row, column), ()), np.int64)
        tiles[row, column] = tile = Tile((column, row), stages, own, numbers, windows[numbers])
        for up, left in _EARLIER:
            if earlier := tiles.get((row - up, column - left)):
                tile.follow(earlier)
    return list(tiles.values())


def receptive_fields(stages: Sequence[Stage], windows: np.ndarray) -> np.ndarray:
    """For (N, 4) boxes of pixels, the boxes of all the pixels that play a part in their rows."""
    cell = math.prod(stage.stride for stage in stages)
    first_and_last = (windows - (0, 0, 1, 1)) // cell
    return first_and_last * cell + reduce(_input_of, stages[::-1], Box(0, 0, 1, 1))


def _input_of(box: Box, stage: Stage) -> Box:
    left, top = (stage.stride * edge + stage.start for edge in box[:2])
    return Box(left, top, *(stage.stride * (edge - 1) + stage.stop for edge in box[2:]))


def _cells_under(windows: np.ndarray) -> Box:
    return Box(*map(math.floor, windows[:, :2].min(0)), *map(math.ceil, windows[:, 2:].max(0)))


def _bounds(boxes: Iterable[Box | None]) -> Box | None:
    present = [box for box in boxes if box]
    return reduce(or_, present) if present else None


def _assembled(pieces: list[_Piece], number: int, box: Box) -> Tensor:
    """One of the maps. What no piece covers is zero, and reaches no window."""
    parts = [(piece, shared) for piece in pieces if (shared := piece.box & box)]
    like = pieces[0].maps[number]
    whole = like.new_empty(1, *box.shape, like.shape[1]).permute(0, 3, 1, 2)
    if sum(math.prod(shared.shape) for _, shared in parts) < math.prod(box.shape):
        whole.zero_()
    for piece, shared in parts:
        whole[:, :, *shared.within(box)] = piece.maps[number][:, :, *shared.within(piece.box)]
    return whole


def _pooled(cells: Tensor, windows: np.ndarray) -> np.ndarray:
    """Means of (D, H, W) in which a cell counts by its share in the window.

    In float64, the order of the sum does not show in the result.
    """

    def shares(low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
        covered = np.diff(np.clip(np.arange(count + 1), low[:, None], high[:, None]))
        return covered / (high - low)[:, None]

    left, top, right, bottom = windows.T
    across, down = shares(left, right, cells.shape[2]), shares(top, bottom, cells.shape[1])
    weights = torch.from_numpy(down[:, :, None] * across[:, None]).flatten(1).to(cells.device)
    return (weights @ cells.flatten(1).T.double()).float().cpu().numpy()
