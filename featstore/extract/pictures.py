"""The pictures of a preview."""

from collections.abc import Sequence

import numpy as np
import shapely
import torch
from PIL import Image, ImageDraw

from featstore.pixels.grid import footprint, spread_order
from featstore.pixels.settings import StainChoice
from featstore.pixels.sharpness import measured_box
from featstore.pixels.survey import Survey
from featstore.pixels.tissue import MASK_MPP
from featstore.stain.apply import Repainter
from featstore.store import Outline
from featstore.units import CELL_UM

_SIDE = 1024
_STAIN_PATCHES = 4
_SHARPNESS_SAMPLE = 48
_COLOURS = ("#ffb000", "#00a0ff", "#ff4000", "#00e0c0", "#f0f000", "#000000")


def colour(index: int) -> str:
    """The colour of a slide's nth class of outline."""
    return _COLOURS[index % len(_COLOURS)]


def map_pictures(found: Survey, outlines: Sequence[Outline], stride: int) -> dict[str, Image.Image]:
    """The slide with its glass shaded and its ink marked, and with its grid and outlines."""
    size_um = np.array(found.canvas.slide.size_um)
    zoom = _SIDE / size_um.max()  # picture pixels per micron
    width, height = np.maximum(1, (size_um * zoom).round().astype(int)).tolist()

    def fitted(values: np.ndarray, mpp: float) -> Image.Image:
        right, bottom = np.minimum(size_um / mpp, values.shape[1::-1]).tolist()
        return Image.fromarray(values).resize((width, height), box=(0, 0, right, bottom))

    slide = fitted(found.overview.thumbnail, found.overview.thumbnail_mpp)
    shaded = Image.blend(slide, Image.new("RGB", slide.size, "#27474e"), 0.6)
    masks = found.overview.mask, found.overview.ink
    tissue, ink = (fitted(mask.view(np.uint8) * 255, MASK_MPP) for mask in masks)
    shaded.paste(Image.blend(slide, Image.new("RGB", slide.size, "#ffe600"), 0.6), mask=ink)
    pictures = {"tissue": Image.composite(slide, shaded, tissue), "grid": slide}
    draw = ImageDraw.Draw(slide)
    # Squares where there is room for them, and otherwise dots.
    roomy = stride * zoom >= 8 and stride == CELL_UM
    reach = CELL_UM * zoom / 2 if roomy else max(0.5, stride * zoom / 12)
    for x, y in (found.centers * zoom).tolist():
        square = x - reach, y - reach, x + reach, y + reach
        draw.rectangle(square, None if roomy else "#005a32", "#005a32", 2 if reach > 20 else 1)
    scale = np.array(found.canvas.slide.geometry.mpp) * zoom
    for index, outline in enumerate(outlines):
        for ring in shapely.get_rings(shapely.get_parts(shapely.geometry.shape(outline.geometry))):
            points = (shapely.get_coordinates(ring) * scale).ravel().tolist()
            draw.line(points, colour(index), width=4, joint="curve")
    return pictures


def sharpness_picture(found: Survey) -> tuple[dict[str, Image.Image], np.ndarray]:
    """The sharpness of a sample of the locations, and its least and most sharp patches in a row."""
    centers = found.centers[spread_order(found.centers)[:_SHARPNESS_SAMPLE]]
    for center in centers:
        box = measured_box(center)
        found.sharpness.note(box, torch.tensor(found.canvas.read(box).rgb).permute(2, 0, 1))
    values = found.sharpness.at(centers)
    if not len(centers):
        return {}, values
    order = np.argsort(values)
    shown = order[np.unique(np.linspace(0, len(order) - 1, _STAIN_PATCHES).round().astype(int))]
    picture = Image.fromarray(_patches(found, centers[shown]))
    for place, value in enumerate(values[shown]):
        at, draw = (place * CELL_UM + 8, 4), ImageDraw.Draw(picture)
        draw.text(at, f"{value:.2f}", "black", font_size=28, stroke_width=3, stroke_fill="white")
    return {"sharpness": picture}, values


def _patches(found: Survey, centers: np.ndarray) -> np.ndarray:
    return np.hstack([found.canvas.read(footprint(c[None], CELL_UM)).rgb for c in centers])


def stain_pictures(found: Survey, stain: StainChoice) -> dict[str, Image.Image]:
    """A few 10× patches in a row, before and after normalisation."""
    if not (found.stain and stain.target):
        return {}
    centers = found.centers[spread_order(found.centers)[:_STAIN_PATCHES]]
    before = _patches(found, centers)
    repaint = Repainter(found.stain, stain.target, torch.device("cpu"))
    after = repaint(torch.from_numpy(before).permute(2, 0, 1)).permute(1, 2, 0).numpy()
    return {"before": Image.fromarray(before), "after": Image.fromarray(after)}
