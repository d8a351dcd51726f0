"""Probabilities drawn over a slide's thumbnail, from the store alone."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from featstore.store import StoredSlide

RAMP = ((33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43))
"""Blue at probability 0, red at 1. It stays legible with the common colour blindnesses."""

_OPACITY = 0.72
_GAP = 8
_TEXT = 14
_INK = (30, 35, 42)


def colours(probabilities: np.ndarray, centre: float = 0.5) -> np.ndarray:
    """(N, 3) uint8. White is at the probability `centre`, such as a decision threshold."""
    stops = np.interp(np.linspace(0, 2, len(RAMP)), (0, 1, 2), (0, centre, 1))
    channels = [np.interp(probabilities, stops, channel) for channel in zip(*RAMP, strict=True)]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def cell_size(slide: StoredSlide, centers: np.ndarray) -> np.ndarray:
    """The x, y size in level-0 pixels that one location stands for: the step of its grid."""
    mpp, sampling = np.array(slide.record.geometry.mpp), slide.record.sampling
    if sampling:
        return sampling.stride_um / mpp
    side = min(scale.side_um for scale in slide.space.scales.values()) / mpp
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in centers.T])
    # Vectors made elsewhere may have any grid, or none.
    step = float(np.median(steps)) if len(steps) else 0
    return np.full(2, step) if side.min() / 8 <= step <= side.max() * 4 else side


def panels(
    slide: StoredSlide,
    rows: np.ndarray,
    values: Mapping[str, np.ndarray],
    side: int,
    centre: float = 0.5,
) -> dict[str, Image.Image]:
    """The tissue if there is a thumbnail, then one picture per (N,) `values` of the `rows`.

    Each shows the part of the slide that has locations, and is at most `side` pixels across.
    White is at the probability `centre`.
    """
    centers = slide.centers
    cell = cell_size(slide, centers)
    low, high = centers.min(axis=0) - cell * 0.75, centers.max(axis=0) + cell * 0.75
    zoom = side / (high - low).max()
    width, height = np.maximum(((high - low) * zoom).round(), 1).astype(int).tolist()

    pictures = {}
    ground = np.full((height, width, 3), 225, np.uint8)
    thumbnail, thumbnail_mpp = slide.thumbnail, slide.record.thumbnail_mpp
    if thumbnail is not None and thumbnail_mpp:
        shrink = np.array(slide.record.geometry.mpp) / thumbnail_mpp
        pictures["tissue"] = Image.fromarray(thumbnail).transform(
            (width, height),
            Image.Transform.EXTENT,
            (*(low * shrink), *(high * shrink)),
            Image.Resampling.BILINEAR,
            fillcolor="white",
        )
        ground = np.asarray(pictures["tissue"].convert("L").convert("RGB"))

    starts = ((centers[rows] - cell / 2 - low) * zoom).round().astype(int)
    ends = np.maximum(((centers[rows] + cell / 2 - low) * zoom).round().astype(int), starts + 1)
    owner = np.full((height, width), -1)
    for row, (left, top, right, bottom) in enumerate(np.hstack([starts, ends]).tolist()):
        owner[top:bottom, left:right] = row
    covered = Image.fromarray(np.where(owner >= 0, round(255 * _OPACITY), 0).astype(np.uint8))
    for name, probabilities in values.items():
        painted = Image.fromarray(colours(probabilities, centre).take(owner, axis=0))
        pictures[name] = Image.composite(painted, Image.fromarray(ground), covered)
    return pictures


def sheet(
    pictures: Mapping[str, Image.Image], captions: Mapping[str, str], key: str
) -> Image.Image:
    """The pictures side by side under their captions, and a colour bar that `key` explains."""
    font = ImageFont.load_default(_TEXT)
    width, height = next(iter(pictures.values())).size
    column, line = max(width, 10 * _TEXT) + _GAP, _TEXT + _GAP
    bar = 160
    needed = bar + int(font.getlength(f"0  1    {key}")) + 4 * _GAP
    size = max(column * len(pictures) + _GAP, needed), height + 2 * line + 3 * _GAP
    page = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(page)
    for index, (name, picture) in enumerate(pictures.items()):
        draw.text((_GAP + index * column, _GAP), captions.get(name, name), _INK, font)
        page.paste(picture, (_GAP + index * column, _GAP + line))
    top = height + line + 2 * _GAP
    draw.text((_GAP, top), "0", _INK, font)
    ramp = np.tile(colours(np.linspace(0, 1, bar)), (_TEXT, 1, 1))
    page.paste(Image.fromarray(ramp), (_GAP + _TEXT, top + 2))
    draw.text((2 * _GAP + _TEXT + bar, top), f"1    {key}", _INK, font)
    return page
