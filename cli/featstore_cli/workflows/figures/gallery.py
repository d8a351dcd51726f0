"""Patches in rows, each with a caption, and the scale bar that all figures share."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from featstore.drawing import INK, font, legible
from featstore.pixels.originals import PATCH_SIDE

_GAP, _LINE, _HEADING = 12, 18, 34
_GREY = (100, 108, 118)


class Tile(NamedTuple):
    """`picture` is `None` where the slide's file was not found."""

    picture: Image.Image | None
    side_um: float
    caption: str
    source: str


def gallery(sections: Mapping[str, Sequence[Tile]], columns: int) -> Image.Image:
    """Each section's tiles under its heading. The first tile of each has a scale bar."""
    sections = {legible(heading): tiles for heading, tiles in sections.items() if tiles}
    across, down = PATCH_SIDE + _GAP, PATCH_SIDE + 2 * _LINE + _GAP
    heights = [_HEADING + math.ceil(len(tiles) / columns) * down for tiles in sections.values()]
    widest = max(min(columns, len(tiles)) * across for tiles in sections.values())
    width = max(widest, *(int(font(18).getlength(heading)) + _GAP for heading in sections))
    page = Image.new("RGB", (width + _GAP, sum(heights) + _GAP), "white")
    draw, top = ImageDraw.Draw(page), _GAP
    for (heading, tiles), height in zip(sections.items(), heights, strict=True):
        draw.text((_GAP, top + 2), heading, INK, font(18))
        for place, tile in enumerate(tiles):
            x, y = _GAP + place % columns * across, top + _HEADING + place // columns * down
            page.paste(_framed(tile, with_bar=place == 0), (x, y))
            draw.text((x, y + PATCH_SIDE + 3), _fitted(tile.caption, 14), INK, font(14))
            draw.text((x, y + PATCH_SIDE + 3 + _LINE), _fitted(tile.source, 12), _GREY, font(12))
        top += height
    return page


def add_scale_bar(picture: Image.Image, mpp: float, text_size: int) -> None:
    """In the lower left corner: 1, 2 or 5 times a power of ten, up to a quarter of the width."""
    longest = picture.width * mpp / 4
    power = 10 ** math.floor(math.log10(longest))
    microns = max(step * power for step in (1, 2, 5) if step * power <= longest)
    text = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
    draw, length, pad = ImageDraw.Draw(picture), round(microns / mpp), text_size // 3
    left, bottom = 3 * pad, picture.height - 3 * pad
    right = left + max(length, font(text_size).getlength(text))
    draw.rectangle((left - pad, bottom - text_size - 3 * pad, right + pad, bottom + pad), "white")
    draw.rectangle((left, bottom - pad + 1, left + length - 1, bottom), INK)
    draw.text((left, bottom - 2 * pad), text, INK, font(text_size), "ls")


def _framed(tile: Tile, *, with_bar: bool) -> Image.Image:
    if tile.picture is None:
        blank = Image.new("RGB", (PATCH_SIDE, PATCH_SIDE), (235, 237, 240))
        middle = PATCH_SIDE / 2
        ImageDraw.Draw(blank).text((middle, middle), "slide file not found", _GREY, font(), "mm")
        return blank
    picture = tile.picture.copy()
    if with_bar:
        add_scale_bar(picture, tile.side_um / PATCH_SIDE, 12)
    return picture


def _fitted(text: str, size: int) -> str:
    """Shortened in the middle, since ids tend to differ at their ends."""
    text = shown = legible(text)
    kept = min(len(text), 80) // 2
    while font(size).getlength(shown) > PATCH_SIDE:
        kept -= 1
        shown = f"{text[:kept]}…{text[-kept:]}"
    return shown
