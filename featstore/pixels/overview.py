"""One pass over the whole slide, which gives the tissue mask and the thumbnail."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from featstore.pixels.canvas import Canvas
from featstore.pixels.colour_mask import colour_mask
from featstore.pixels.glass import glass_colour, refuse_dark_field
from featstore.pixels.tissue import MASK_MPP, TISSUE_RULE, find_tissue
from featstore.slides.reader import Box
from featstore.slides.slide import Slide
from featstore.stain.recognise import looks_like_he

THUMBNAIL_SIDE = 1024


@dataclass(frozen=True)
class Overview:
    """All pictures start at the slide's top left corner. `damage` is in microns."""

    mask: np.ndarray
    ink: np.ndarray
    colour_mask: np.ndarray
    """Where the stain is sampled."""
    is_he: bool
    thumbnail: np.ndarray
    thumbnail_mpp: float
    damage: list[Box]


def overview(
    slide: Slide, tissue_rule: int = TISSUE_RULE, mask: np.ndarray | None = None
) -> Overview:
    """With the `mask` that was stored for the slide, no tissue or ink is looked for."""
    # A small slide is read more finely than its mask needs, for the thumbnail's sake.
    longest = max(slide.size_um)
    mpp = next((m for m in (2, 4, 8) if longest / m <= THUMBNAIL_SIDE), MASK_MPP)
    canvas = Canvas(slide, mpp)
    rgb, damage = _read_mended(canvas, canvas.extent, slide.level_for(mpp))
    shrink = math.ceil(max(rgb.shape) / THUMBNAIL_SIDE)
    coarse = _reduced(rgb, MASK_MPP // mpp)
    refuse_dark_field(coarse)
    glass = glass_colour(coarse)
    by_colour = colour_mask(coarse, glass)
    if tissue_rule == 1:
        tissue, ink = by_colour, np.zeros_like(by_colour)
    elif mask is not None and mask.shape == by_colour.shape:
        tissue, ink = mask, np.zeros_like(mask)
    else:
        tissue, ink = find_tissue(coarse, glass, by_colour)
    return Overview(
        mask=tissue,
        ink=ink,
        colour_mask=by_colour,
        is_he=looks_like_he(coarse, tissue, glass),
        thumbnail=_reduced(rgb, shrink),
        thumbnail_mpp=mpp * shrink,
        damage=[Box(*(side * mpp for side in box)) for box in damage],
    )


def _read_mended(canvas: Canvas, box: Box, level: int) -> tuple[np.ndarray, list[Box]]:
    """One corrupt tile of a coarse level hides millimetres of sound tissue: go a level down."""
    rgb, damage = canvas.read(box, level)
    if not damage or level == 0:
        return rgb, damage
    rgb, left = rgb.copy(), []
    for part in filter(None, (hole & box for hole in damage)):
        rgb[part.within(box)], still = _read_mended(canvas, part, level - 1)
        left += still
    return rgb, left


def _reduced(rgb: np.ndarray, factor: int) -> np.ndarray:
    return rgb if factor == 1 else np.array(Image.fromarray(rgb).reduce(factor))
