"""Pictures from a store's thumbnails, for when the slide files are not at hand."""

import numpy as np
from PIL import Image

from featstore.store import StoredSlide


def thumbnail_area(
    thumbnail: Image.Image, mpp: float, box_um: np.ndarray, size: tuple[int, int]
) -> Image.Image:
    """The microns left, top, right, bottom of a thumbnail at `mpp`. Beyond its edge is white."""
    box = box_um / mpp
    shrink = max(1, int((box[2] - box[0]) / size[0]))  # a transform alone would alias
    extent, smooth = Image.Transform.EXTENT, Image.Resampling.BICUBIC
    return thumbnail.reduce(shrink).transform(
        size, extent, (box / shrink).tolist(), smooth, fillcolor="white"
    )


def thumbnail_patch(
    slide: StoredSlide, center: np.ndarray, side_um: float, pixels: int
) -> Image.Image | None:
    """The square around a level-0 `center`. `None` if the slide has no thumbnail."""
    thumbnail, mpp = slide.thumbnail, slide.record.thumbnail_mpp
    if thumbnail is None or not mpp:
        return None
    box = np.tile(center * slide.mpp, 2) + np.array([-1, -1, 1, 1]) * side_um / 2
    return thumbnail_area(Image.fromarray(thumbnail), mpp, box, (pixels, pixels))
