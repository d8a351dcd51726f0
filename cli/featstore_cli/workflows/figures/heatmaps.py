"""`score --heatmaps --slides`: large heatmaps over the tissue, and galleries of patches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from featstore.drawing import INK, font, legible
from featstore.pixels.canvas import Canvas
from featstore.pixels.originals import Originals, SlideFolders
from featstore.slides.reader import Box
from featstore.slides.slide import Slide
from featstore.store import StoredSlide
from featstore.store.set_names import set_title
from featstore_cli.workflows.figures.gallery import Tile, add_scale_bar, gallery
from featstore_heads.report import heatmap
from featstore_heads.scoring.heatmaps import Heatmaps

_LONGEST, _SHORTEST = 2400, 1200  # px of a panel's long side; a small slide is enlarged
_OPACITY = 0.6
_COLUMNS, _PER_SLIDE, _PER_COHORT = 6, 12, 18
_ALERT = (255, 224, 130)


class _Patch(NamedTuple):
    value: float
    text: str
    slide: StoredSlide
    set: str
    row: int


class SlideFigures:
    """For `featstore_heads.score(..., figures=)`. `not_found` are the slides without a file."""

    def __init__(self, slides: SlideFolders) -> None:
        self._originals = Originals(slides)
        self._extremes: dict[str, list[tuple[_Patch, _Patch]]] = defaultdict(list)
        self.not_found: list[str] = []

    def of_slide(
        self, slide: StoredSlide, found: Heatmaps
    ) -> tuple[Image.Image, Image.Image] | None:
        if (opened := self._originals.open(slide.record)) is None:
            self.not_found.append(slide.id)
            return None
        layer = found.main
        order = np.argsort(-layer.values, kind="stable")

        def patches(places: np.ndarray) -> list[_Patch]:
            pairs = zip(layer.values[places].tolist(), layer.rows[places].tolist(), strict=True)
            return [_Patch(v, found.scale.text(v), slide, layer.set, row) for v, row in pairs]

        count = min(_PER_SLIDE, math.ceil(len(order) / 2))
        highest, lowest = patches(order[:count]), patches(order[count:][::-1][:count])
        self._extremes[found.title].append((highest[0], (lowest or highest)[0]))
        what = f"{_lowered(found.title)} in {slide.id}, at {set_title(layer.set)}"
        sections = {f"Highest {what}": highest, f"Lowest {what}": lowest}
        return _large_heatmap(opened, slide, found), self._gallery(sections)

    def of_cohort(self) -> Image.Image | None:
        """A slide gives one patch to each end, so that no slide fills the page."""
        sections = {}
        for title, pairs in sorted(self._extremes.items()):
            highest, lowest = (
                sorted(end, key=lambda patch: patch.value) for end in zip(*pairs, strict=True)
            )
            what = f"{_lowered(title)}, one patch per slide"
            sections[f"Highest {what}"] = highest[::-1][:_PER_COHORT]
            # With several classes a slide is shown by its likeliest, whose low end says little.
            if len(self._extremes) == 1:
                sections[f"Lowest {what}"] = lowest[:_PER_COHORT]
        return self._gallery(sections) if sections else None

    def _gallery(self, sections: dict[str, list[_Patch]]) -> Image.Image:
        def tile(patch: _Patch) -> Tile:
            slide, side = patch.slide, patch.slide.space.sets[patch.set].side_um
            picture = self._originals.patch(slide, slide.centers_of(patch.set)[patch.row], side)
            return Tile(picture, side, f"{patch.text}   row {patch.row}", slide.id)

        return gallery({heading: [*map(tile, own)] for heading, own in sections.items()}, _COLUMNS)


def _lowered(title: str) -> str:
    return title[:1].lower() + title[1:]


def _large_heatmap(opened: Slide, slide: StoredSlide, found: Heatmaps) -> Image.Image:
    """The tissue as it was scanned, and the same under its heatmap."""
    layer, scale = found.main, found.scale
    view = slide.on_grid_of(layer.set)
    centers = view.centers * slide.mpp
    cell = heatmap.cell_size(view, view.centers) * slide.mpp
    low = np.maximum(centers.min(axis=0) - cell, 0)
    high = np.minimum(centers.max(axis=0) + cell, opened.size_um)
    longest = (high - low).max()
    mpp = max(longest / _LONGEST, slide.mpp.min())
    box = Box(*(np.r_[low, high] / mpp).round().astype(int).tolist())
    tissue = Image.fromarray(Canvas(opened, mpp).read(box).rgb)
    corner, enlarged = np.array(box[:2]) * mpp, math.ceil(_SHORTEST / max(tissue.size))
    tissue = tissue.resize(
        (tissue.width * enlarged, tissue.height * enlarged), Image.Resampling.LANCZOS
    )
    mpp /= enlarged

    owner = heatmap.owners((centers[layer.rows] - corner) / mpp, cell / mpp, tissue.size)
    colours = heatmap.colours(scale.fraction(layer.values), scale.fraction(scale.centre))
    heat = heatmap.overlaid(tissue, owner, colours, _OPACITY)
    text = max(tissue.size) // 50
    for panel in (tissue, heat):
        add_scale_bar(panel, mpp, text)
    heading = f"{slide.id}:  {_lowered(found.title)} = {scale.text(found.score)}"
    return _page([tissue, heat], heading, found, text)


def _page(panels: Sequence[Image.Image], heading: str, found: Heatmaps, text: int) -> Image.Image:
    (width, height), letters, scale = panels[0].size, font(text), found.scale
    step = np.array([0, height + text] if width > 1.6 * height else [width + text, 0])
    key = f"{found.title} ({set_title(next(iter(found.layers)))})"
    if scale.centre_name:
        key += f". White is {scale.centre_name}, {scale.text(scale.centre)}"
    lines = [legible(line) for line in (heading, key, found.warning or "")]
    across = max(width + step[0], 14 * text, *(int(letters.getlength(line)) for line in lines))
    band = 2 * text if found.warning else 0
    top, bottom = band + 3 * text, band + 3 * text + height + int(step[1])
    page = Image.new("RGB", (int(across) + 2 * text, bottom + 6 * text), "white")
    draw = ImageDraw.Draw(page)
    if band:
        draw.rectangle((0, 0, page.width, band), _ALERT)
        draw.text((text, band / 2), lines[2], INK, letters, "lm")
    draw.text((text, band + text), lines[0], INK, letters)
    for place, panel in enumerate(panels):
        page.paste(panel, (text + place * int(step[0]), top + place * int(step[1])))

    right, length = page.width - text, 14 * text
    ramp = heatmap.colours(np.linspace(0, 1, length), scale.fraction(scale.centre))
    draw.text((right, bottom + text * 0.7), lines[1], INK, letters, "ra")
    bar_top = bottom + int(2.4 * text)
    page.paste(Image.fromarray(np.tile(ramp, (text, 1, 1))), (right - length, bar_top))
    for x, anchor, end in zip((right - length, right), ("la", "ra"), scale.ends, strict=True):
        draw.text((x, bar_top + 1.2 * text), end, INK, letters, anchor)
    return page
