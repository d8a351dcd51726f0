"""Scores drawn over a slide's thumbnail, from the store alone."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from featstore import drawing
from featstore.storage.outputs import OutputKind
from featstore.store import StoredSlide
from featstore.store.vectors import grid_step
from featstore_heads.data.selection import Selection, grids_of
from featstore_heads.settings import ENSEMBLE

RAMP = ((33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43))
"""Blue at probability 0, red at 1. It stays legible with the common colour blindnesses."""

_OPACITY = 0.72
_GAP = 8
_TEXT = 14
_BAR = 160  # the colour bar's length
_INK, _ALERT = drawing.INK, (255, 224, 130)
_SOFTWARE = "featstore score"


def colours(probabilities: np.ndarray, centre: float = 0.5) -> np.ndarray:
    """(N, 3) uint8. White is at the probability `centre`, such as a decision threshold."""
    stops = np.interp(np.linspace(0, 2, len(RAMP)), (0, 1, 2), (0, centre, 1))
    channels = [np.interp(probabilities, stops, channel) for channel in zip(*RAMP, strict=True)]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def cell_size(slide: StoredSlide, centers: np.ndarray) -> np.ndarray:
    """The x, y size in level-0 pixels that one location stands for: the step of its grid."""
    mpp, sampling = slide.mpp, slide.sampling
    if sampling:
        return sampling.stride_um / mpp
    side = slide.finest_side_um / mpp
    if np.isnan(side).any():
        return np.full(2, grid_step(centers) or 1.0)
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in centers.T])
    # Vectors made elsewhere may have any grid, or none.
    step = float(np.median(steps)) if len(steps) else 0
    return np.full(2, step) if side.min() / 8 <= step <= side.max() * 4 else side


def owners(centers: np.ndarray, cell: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(H, W): the row whose cell covers each pixel of a picture, or -1. All are in its pixels."""
    starts = (centers - cell / 2).round().astype(int)
    ends = np.maximum((centers + cell / 2).round().astype(int), starts + 1)
    owner = np.full(size[::-1], -1, np.int32)
    for row, (left, top, right, bottom) in enumerate(np.hstack([starts, ends]).clip(0).tolist()):
        owner[top:bottom, left:right] = row
    return owner


def overlaid(
    ground: Image.Image, owner: np.ndarray, rgb: np.ndarray, opacity: float = _OPACITY
) -> Image.Image:
    """The picture under each row's colour, from (N, 3) `rgb`."""
    covered = Image.fromarray((owner >= 0) * np.uint8(round(255 * opacity)))
    return Image.composite(Image.fromarray(rgb.take(owner, axis=0)), ground, covered)


def panels(
    slide: StoredSlide,
    rows: Selection,
    values: Mapping[str, np.ndarray],
    side: int,
    centre: float = 0.5,
) -> dict[str, Image.Image]:
    """The tissue if there is a thumbnail, then one picture per (N,) `values` of the `rows`.

    Each shows the part of the slide that has locations, and is at most `side` pixels across.
    White is at the probability `centre`. A slide without positions has no pictures.
    """
    if not slide.has_positions:
        return {}
    views = grids_of(slide, rows.sets)
    centers = {sets: view.centers for sets, view in views.items()}
    cells = {sets: cell_size(view, centers[sets]) for sets, view in views.items()}
    low = np.min([centers[sets].min(axis=0) - cells[sets] * 0.75 for sets in views], axis=0)
    high = np.max([centers[sets].max(axis=0) + cells[sets] * 0.75 for sets in views], axis=0)
    zoom = side / (high - low).max()
    width, height = np.maximum(((high - low) * zoom).round(), 1).astype(int).tolist()

    pictures = {}
    ground = np.full((height, width, 3), 225, np.uint8)
    thumbnail, thumbnail_mpp = slide.thumbnail, slide.record.thumbnail_mpp
    if thumbnail is not None and thumbnail_mpp:
        shrink = slide.mpp / thumbnail_mpp
        pictures["tissue"] = Image.fromarray(thumbnail).transform(
            (width, height),
            Image.Transform.EXTENT,
            (*(low * shrink), *(high * shrink)),
            Image.Resampling.BILINEAR,
            fillcolor="white",
        )
        ground = np.asarray(pictures["tissue"].convert("L").convert("RGB"))

    heat = {}
    for sets, cell in cells.items():
        chosen = centers[sets][rows.grids[sets]]
        owner = owners((chosen - low) * zoom, cell * zoom, (width, height))
        for name in values.keys() & {*sets, ENSEMBLE}:
            heat[name] = overlaid(Image.fromarray(ground), owner, colours(values[name], centre))
    return pictures | {name: heat[name] for name in values}


def sheet(
    pictures: Mapping[str, Image.Image],
    captions: Mapping[str, str],
    key: str,
    centre: float = 0.5,
    warning: str | None = None,
    ends: tuple[str, str] = ("0", "1"),
) -> Image.Image:
    """The pictures side by side under their captions, and a colour bar that `key` explains.

    A `warning` stands in a band at the top. `ends` are the values at the ends of the bar.
    """
    font, legend = drawing.font(_TEXT), f"{ends[1]}    {drawing.legible(key)}"
    width, height = next(iter(pictures.values())).size
    column, line = max(width, 10 * _TEXT) + _GAP, _TEXT + _GAP
    bar_left = _GAP + max(_TEXT, round(font.getlength(ends[0])) + 5 * (len(ends[0]) > 1))
    band, legend_left = line + _GAP if warning else 0, bar_left + _BAR + _GAP
    text_width = max(legend_left + font.getlength(legend), _GAP + font.getlength(warning or ""))
    page_width = max(column * len(pictures), int(text_width)) + _GAP
    page = Image.new("RGB", (page_width, band + height + 2 * line + 3 * _GAP), "white")
    draw = ImageDraw.Draw(page)
    if warning:
        draw.rectangle((0, 0, page_width, band - 1), _ALERT)
        draw.text((_GAP, band // 2), warning, _INK, font, "lm")
    for index, (name, picture) in enumerate(pictures.items()):
        draw.text((_GAP + index * column, band + _GAP), captions.get(name, name), _INK, font)
        page.paste(picture, (_GAP + index * column, band + _GAP + line))
    top = band + height + line + 2 * _GAP
    draw.text((_GAP, top), ends[0], _INK, font)
    page.paste(Image.fromarray(_colour_bar(centre)), (bar_left, top + 2))
    draw.text((legend_left, top), legend, _INK, font)
    return page


def _colour_bar(centre: float) -> np.ndarray:
    return np.tile(colours(np.linspace(0, 1, _BAR), centre), (_TEXT, 1, 1))


def png(page: Image.Image) -> bytes:
    return drawing.png(page, _SOFTWARE)


def _is_sheet(path: Path) -> bool:
    """Sheets of release 0.1.0 do not name their software, and are known by their colour bar."""
    with PngImagePlugin.PngImageFile(path) as page:
        if "Software" in page.info or page.height > 1000:
            return page.info.get("Software") == _SOFTWARE
        left, top = _GAP + _TEXT, page.height - _TEXT - 2 * _GAP + 2
        bar = page.crop((left, top, left + _BAR, top + _TEXT))
    return np.array_equal(np.asarray(bar), _colour_bar(0.5))


SHEET = OutputKind("a heatmap that `score` drew", _is_sheet)
