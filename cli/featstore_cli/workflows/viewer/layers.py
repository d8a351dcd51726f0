"""What a heatmap can show: a model's scores, the similarity to one location, or quality."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from featstore.explore.codes import unit
from featstore.explore.searching import cosines
from featstore.store import StoredSlide
from featstore.store.records import CENTERS
from featstore.store.set_names import set_title
from featstore.text import capitalised
from featstore_heads.report.heatmap import colours
from featstore_heads.scoring.heatmaps import Heatmaps, ScoredRows

_QUALITY = {"sharpness": "Sharpness", "ink": "Share of ink", "tissue": "Share of tissue"}
_STEPS = np.linspace(0, 1, 256)


@dataclass(frozen=True)
class Layer:
    """(N,) values for the rows of `set`, NaN where there are none, and their colour scale."""

    name: str
    title: str
    set: str
    values: np.ndarray
    low: float
    high: float
    colours: np.ndarray
    mark: tuple[str, float] | None = None
    is_score: bool = False

    @property
    def digits(self) -> int:
        """The decimals that tell values on its scale apart."""
        return max(0, 2 - round(math.log10(self.high - self.low))) if self.high > self.low else 2

    def to_json(self) -> dict[str, Any]:
        described = {name: value for name, value in vars(self).items() if name != "values"}
        return described | {"colours": self.colours.ravel().tolist(), "digits": self.digits}


def slide_layers(slide: StoredSlide, heatmaps: Heatmaps | None) -> list[Layer]:
    return [*(_scores(slide, heatmaps) if heatmaps else ()), *_quality(slide)]


def similarity(slide: StoredSlide, name: str, row: int) -> Layer:
    """The less similar half of the slide has one colour, which leaves the scale to the rest."""
    rows = slide.array(name)
    values = cosines(rows, unit(rows[row : row + 1])[0])
    low, high = np.percentile(np.delete(values, row) if len(rows) > 1 else values, [50, 100])
    title = f"Cosine with the chosen location, at {set_title(name)}"
    return Layer("Similarity", title, name, values, float(low), float(high), _viridis())


def _scores(slide: StoredSlide, heatmaps: Heatmaps) -> Iterator[Layer]:
    scale = heatmaps.scale
    ramp = colours(_STEPS, scale.fraction(scale.centre))
    mark = (scale.centre_name, scale.centre) if scale.centre_name else None
    for name, layer in heatmaps.layers.items():
        shown = set_title(name) if name in layer.sets else capitalised(name)
        values, ends = _all_rows(slide, layer), (scale.low, scale.high)
        yield Layer(shown, heatmaps.title, layer.set, values, *ends, ramp, mark, True)
    for name, layer in heatmaps.attention.items():
        shown, high = f"Attention, {set_title(name)}", float(np.percentile(layer.values, 99))
        title = "Attention, where 1 is an equal share"
        yield Layer(shown, title, name, _all_rows(slide, layer), 0, high, _viridis())


def _all_rows(slide: StoredSlide, layer: ScoredRows) -> np.ndarray:
    values = np.full(len(slide.on_grid_of(layer.set)), np.nan, np.float32)
    values[layer.rows] = layer.values
    return values


def _quality(slide: StoredSlide) -> Iterator[Layer]:
    sets = [name for name in slide.feature_sets if slide.record.grid_of(name) == CENTERS]
    if not (sets and (quality := slide.quality)):
        return
    for name, title in _QUALITY.items():
        if np.isfinite(values := quality[name]).any():
            low, high = float(np.nanmin(values)), float(np.nanmax(values))
            own = "10x" if "10x" in sets else sets[-1]
            yield Layer(capitalised(name), title, own, values, low, high, _viridis())


def _viridis() -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["viridis"](_STEPS, bytes=True)[:, :3]
