"""Tiles and patches: from the slide's file where it was found, and otherwise its thumbnail."""

import math
from functools import lru_cache

import numpy as np
import simplejpeg
from PIL import Image

from featstore.explore.thumbnails import thumbnail_area
from featstore.pixels.canvas import Canvas
from featstore.pixels.originals import PATCH_SIDE, Originals
from featstore.slides.reader import Box
from featstore.store import Store, StoredSlide
from featstore_cli.workflows.viewer.placement import unit_mpp

TILE = 512
_LONGEST_READ = 8192  # px of a slide for one tile; a slide without a pyramid could need far more
_KEPT_THUMBNAILS = 32


class Pictures:
    """Each method gives a JPEG, or `None` if there is nothing to make it from."""

    def __init__(self, store: Store, originals: Originals | None) -> None:
        self._store, self._originals = store, originals
        self._thumbnails = lru_cache(_KEPT_THUMBNAILS)(self._read_thumbnail)

    def source(self, slide: StoredSlide) -> tuple[str | None, int]:
        """`file`, `thumbnail` or `None`; and the finest level that has more to show."""
        if self._originals and self._originals.open(slide.record):
            return "file", 0
        mpp, unit = slide.record.thumbnail_mpp, unit_mpp(slide)
        if mpp and unit and "thumbnail" in slide.record.arrays:
            return "thumbnail", max(0, math.floor(math.log2(mpp / unit)))
        return None, 0

    def tile(self, slide: StoredSlide, level: int, column: int, row: int) -> bytes | None:
        """A pixel of level n is 2ⁿ units of the map."""
        if (unit := unit_mpp(slide)) is None:
            return None
        mpp, left, top = unit * 2**level, column * TILE, row * TILE
        box = Box(left, top, left + TILE, top + TILE)
        coarse = (slide.record.thumbnail_mpp or math.inf) <= mpp
        if self._originals and not coarse and (opened := self._originals.open(slide.record)):
            read = TILE * mpp / min(opened.level_mpp(opened.level_for(mpp)))
            if read <= _LONGEST_READ * 1.01 or not slide.record.thumbnail_mpp:
                return _jpeg(Canvas(opened, mpp).read(box).rgb)
        return self._from_thumbnail(slide, np.array(box) * mpp, TILE)

    def patch(self, slide: StoredSlide, center: np.ndarray, side_um: float) -> bytes | None:
        if self._originals and (picture := self._originals.patch(slide, center, side_um)):
            return _jpeg(picture)
        box = np.tile(center * slide.mpp, 2) + np.array([-1, -1, 1, 1]) * side_um / 2
        return self._from_thumbnail(slide, box, PATCH_SIDE)

    def overview(self, slide: StoredSlide, side: int) -> bytes | None:
        if (pixels := slide.thumbnail) is None:
            return None
        picture = Image.fromarray(pixels)
        picture.thumbnail((side, side))
        return _jpeg(picture)

    def _from_thumbnail(self, slide: StoredSlide, box_um: np.ndarray, side: int) -> bytes | None:
        stored, mpp = slide.record.arrays.get("thumbnail"), slide.record.thumbnail_mpp
        if not (stored and mpp):
            return None
        thumbnail = self._thumbnails(slide.id, stored.checksum)
        return _jpeg(thumbnail_area(thumbnail, mpp, box_um, (side, side)))

    def _read_thumbnail(self, slide_id: str, _checksum: str) -> Image.Image:
        return Image.fromarray(self._store[slide_id].array("thumbnail"))


def _jpeg(picture: Image.Image | np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=90, colorsubsampling="444")
