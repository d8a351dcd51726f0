"""What every slide format has to provide."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

WHITE = 255


class Box(NamedTuple):
    """Pixels from `left`, `top` up to, and not including, `right`, `bottom`."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def __and__(self, other: "Box") -> "Box | None":
        left, top = max(self.left, other.left), max(self.top, other.top)
        right, bottom = min(self.right, other.right), min(self.bottom, other.bottom)
        return Box(left, top, right, bottom) if left < right and top < bottom else None

    def __or__(self, other: "Box") -> "Box":
        """The smallest box that holds both."""
        left, top = min(self.left, other.left), min(self.top, other.top)
        return Box(left, top, max(self.right, other.right), max(self.bottom, other.bottom))

    def inset(self, margin: int) -> "Box":
        return Box(self.left + margin, self.top + margin, self.right - margin, self.bottom - margin)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """This box's rows and columns in an array that covers `outer`."""
        return (
            slice(self.top - outer.top, self.bottom - outer.top),
            slice(self.left - outer.left, self.right - outer.left),
        )

    def cells(self, width: int, height: int) -> Iterator[tuple[int, int, "Box"]]:
        """Column, row and extent of each cell of a grid from (0, 0) that this box touches."""
        for row in range(self.top // height, -(-self.bottom // height)):
            for column in range(self.left // width, -(-self.right // width)):
                left, top = column * width, row * height
                yield column, row, Box(left, top, left + width, top + height)

    def split(self, width: int, height: int) -> Iterator["Box"]:
        """This box, cut along the lines of that grid."""
        return (part for *_, cell in self.cells(width, height) if (part := cell & self))


class Pixels(NamedTuple):
    """(H, W, 3) uint8 RGB, and the boxes that could not be decoded, which are white in it."""

    rgb: np.ndarray
    damage: list[Box]


class Reader(Protocol):
    """A pyramid of images. It must allow reads from several threads at once."""

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each level's width and height, from the finest."""

    def read(self, level: int, box: Box) -> Pixels:
        """A box inside a level, in that level's own pixels. Unscanned areas are white."""

    def close(self) -> None: ...


class Opened(NamedTuple):
    """A reader, and what its file says. `mpp` is x, y and may be absurd. See `Geometry`."""

    reader: Reader
    mpp: tuple[float, float] | None
    bounds_origin: tuple[int, int] = (0, 0)
    center_offset_nm: tuple[float, float] | None = None
    objective_power: float | None = None
    icc_profile: bool = False
    focal_planes: int = 1


class ArrayReader:
    """An (H, W, 3) uint8 image in memory, as a one-level slide."""

    def __init__(self, rgb: np.ndarray) -> None:
        self._rgb = rgb
        self.sizes = [(rgb.shape[1], rgb.shape[0])]

    def read(self, level: int, box: Box) -> Pixels:
        return Pixels(self._rgb[box.top : box.bottom, box.left : box.right], [])

    def close(self) -> None:
        pass


def on_white(image: Image.Image) -> np.ndarray:
    """(H, W, 3) uint8 from an RGBA image."""
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return np.asarray(flat)


def positive_number(text: object) -> float | None:
    """A number from a file's metadata, which may hold anything."""
    try:
        number = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def white(box: Box) -> np.ndarray:
    return np.full((*box.shape, 3), WHITE, np.uint8)
