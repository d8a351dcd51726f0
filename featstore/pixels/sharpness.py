"""How sharp each location is, measured on the canvas tiles that are read for its patches."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from featstore.slides.reader import Box
from featstore.units import CELL_UM

_SQUARE = 32  # µm
_LINES = 8  # µm between the rows, and between the columns, that are looked at
_NOISE = 9.0  # a squared second difference, in grey levels, that is still noise


def _first_squares(centers: np.ndarray) -> np.ndarray:
    return (centers - (CELL_UM - _SQUARE) // 2) // _SQUARE


def measured_box(center: np.ndarray) -> Box:
    """The canvas pixels that a location's sharpness is measured on."""
    left, top = (_first_squares(center) * _SQUARE).tolist()
    return Box(left, top, left + CELL_UM, top + CELL_UM)


class SharpnessMeter:
    """Sharpness is the green channel's RMS second difference over 1 µm, divided by that over 3 µm.

    The ratio does not depend on the strength of the stain. Blur takes it towards 1/9.
    """

    def __init__(self) -> None:
        self._energies: dict[Box, Tensor] = {}

    def note(self, box: Box, image: Tensor, split: int = 1) -> None:
        """Take in the (3, H, W) uint8 pixels of `box`, as scanned, at `split` pixels a micron."""
        side = _SQUARE * split
        squares = Box(*(-(-edge // side) for edge in box[:2]), *(edge // side for edge in box[2:]))
        if min(squares.shape) < 1:
            return
        green = image[1][Box(*(edge * side for edge in squares)).within(box)]
        if split > 1:
            green = avg_pool2d(green[None].float(), split)[0]
        green = green.unflatten(1, (-1, _SQUARE)).unflatten(0, (-1, _SQUARE)).transpose(1, 2)
        lines = torch.cat([green[:, :, ::_LINES], green[..., ::_LINES].transpose(2, 3)], 2).float()
        bends = (
            lines[..., 2 * step :] + lines[..., : -2 * step] - 2 * lines[..., step:-step]
            for step in (1, 3)
        )
        self._energies[squares] = torch.stack([bend.square().mean((2, 3)) for bend in bends], 2)

    def at(self, centers: np.ndarray) -> np.ndarray:
        """(N,) for the 10× patches around (N, 2) centres in microns. NaN where none was noted."""
        if not (self._energies and len(centers)):
            return np.full(len(centers), np.nan)
        side, corners = CELL_UM // _SQUARE, _first_squares(centers)
        whole = Box(0, 0, *(corners.max(axis=0) + side).tolist())
        sums = np.zeros((*whole.shape, 3), np.float32)  # both energies, and a count
        # Whole tiles come last, and replace what was read for a sample.
        for squares in sorted(self._energies, key=lambda box: math.prod(box.shape)):
            if part := squares & whole:
                energies = self._energies[squares].cpu().numpy()[part.within(squares)]
                sums[part.within(whole)] = np.pad(
                    energies, ((0, 0), (0, 0), (0, 1)), constant_values=1
                )
        x, y = corners.T
        fine, coarse, count = np.sum([sums[y + j, x + i] for j, i in np.ndindex(side, side)], 0).T
        return np.sqrt(fine / np.where(count > 0, coarse + _NOISE * count, np.nan))
