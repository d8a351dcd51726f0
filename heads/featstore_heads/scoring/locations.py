"""Per-location scores as table rows, as a picture and as GeoJSON for QuPath."""

import json
from typing import Any

import numpy as np
from PIL import Image

from featstore.storage.outputs import text_kind
from featstore.store import StoredSlide
from featstore.text import capitalised
from featstore_heads import tables
from featstore_heads.data.selection import SetGroup
from featstore_heads.outcomes import Outcome, mean
from featstore_heads.report import heatmap
from featstore_heads.scoring.ensemble import Scored
from featstore_heads.scoring.heatmaps import warning
from featstore_heads.settings import ENSEMBLE
from featstore_heads.tasks import Task

GEOJSON = text_kind(
    "a heatmap that `score` wrote",
    # QuPath's own exports differ: they give each object an id.
    r'\A\{"type":"FeatureCollection","features":\[\{"type":"Feature","geometry":\{[^}]*\},'
    r'"properties":\{"objectType":"detection","color":[^{]*"measurements":\{'
    r'"(probability of |predicted |risk")',
)

_PANEL_PX = 640


def _columns(outcome: Outcome, sets: SetGroup, task: Task) -> dict[str, np.ndarray]:
    """The (N,) scores under each heading, for the sets of one grid and their mean."""
    shown = task.shown(outcome.pooled[ENSEMBLE])
    together = outcome.grid_mean(sets)
    columns = {task.column: together[:, shown]}
    columns |= {name: outcome.locations[name][:, shown] for name in sets}
    columns |= task.location_columns(together)
    largest = float(np.abs(columns[task.column]).max())  # a measurement's unit may be any size
    digits = 6 if task.outputs > 1 or not largest else 6 - min(0, int(np.log10(largest)))
    columns = {name: values.astype(float).round(digits) for name, values in columns.items()}
    if outcome.attention:  # a large slide's weights are small, so they need more decimals
        columns["attention"] = _attention(outcome, sets).astype(float).round(9)
    return columns


def _attention(outcome: Outcome, sets: SetGroup) -> np.ndarray:
    return mean(outcome.attention[name] for name in sets)


def location_rows(slide: StoredSlide, outcome: Outcome, task: Task) -> list[tables.Row]:
    """`row` is the location's place in its grid, and `x`, `y` its centre in level-0 pixels.

    The cells of a set that lies on another grid are empty, and so are unknown positions.
    """
    shared = task.location_cells(outcome.pooled[ENSEMBLE])
    blank = dict.fromkeys(["slide", "row", "x", "y", task.column, *outcome.rows.sets])
    found = []
    for sets, rows in outcome.rows.grids.items():
        x, y = np.where(slide.has_positions, slide.centers_of(sets[0])[rows].T, np.array(None))
        columns = {"row": rows, "x": x, "y": y} | _columns(outcome, sets, task)
        found += [
            {**blank, "slide": slide.id, **dict(zip(columns, cells, strict=True)), **shared}
            for cells in zip(*(values.tolist() for values in columns.values()), strict=True)
        ]
    return found


def picture(slide: StoredSlide, scored: Scored, task: Task) -> Image.Image:
    """The tissue, and a panel for each feature set and for the ensemble."""
    outcome, scale = scored.outcome, task.colour_scale(scored.decision)
    shown = task.shown(outcome.pooled[ENSEMBLE])
    values = {name: scale.fraction(found[:, shown]) for name, found in outcome.locations.items()}
    captions = {
        name: f"{name}: {scale.text(found[shown])}" for name, found in outcome.pooled.items()
    }
    centre, title = scale.fraction(scale.centre), task.title(shown)
    panels = heatmap.panels(slide, outcome.rows, values, _PANEL_PX, centre)
    for sets in outcome.rows.grids if outcome.attention else ():
        weights = _attention(outcome, sets)
        shade = {sets[0]: weights / (weights + 1 / len(weights))}
        caption = "attention" if len(outcome.rows.grids) == 1 else f"attention, {sets[0]}"
        panels[caption] = heatmap.panels(slide, outcome.rows, shade, _PANEL_PX)[sets[0]]
    key = f"{capitalised(title)} in {slide.id}"
    if scale.centre_name:
        key += f". White is {scale.centre_name}, {scale.text(scale.centre)}"
    if outcome.attention:
        key += ". Attention is red above an equal share"
    return heatmap.sheet(panels, captions, key, centre, warning(scored, task), scale.ends)


def geojson(slide: StoredSlide, scored: Scored, task: Task) -> bytes:
    """One square per location, with those of the densest grid on top."""
    grids = scored.outcome.rows.grids
    features = [square for sets in grids for square in _squares(slide, scored, sets, task)]
    collection = {"type": "FeatureCollection", "features": features}
    return json.dumps(collection, separators=(",", ":")).encode()


def _squares(
    slide: StoredSlide, scored: Scored, sets: SetGroup, task: Task
) -> list[dict[str, Any]]:
    """QuPath measures from the corner of the scanned area."""
    outcome, slide = scored.outcome, slide.on_grid_of(sets[0])
    shown, columns = task.shown(outcome.pooled[ENSEMBLE]), _columns(outcome, sets, task)
    scale, scores = task.colour_scale(scored.decision), columns.pop(task.column)
    colours = heatmap.colours(scale.fraction(scores), scale.fraction(scale.centre)).tolist()
    columns = {task.title(shown): scores} | columns
    if scored.distance > 1:
        columns["unlike_training"] = np.ones(len(colours), int)
    measurements = zip(*(values.tolist() for values in columns.values()), strict=True)
    centers = slide.centers
    ring = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]) / 2
    geometry = slide.record.geometry
    places = centers[outcome.rows.grids[sets]] - (geometry.bounds_origin if geometry else 0)
    squares = (places[:, None] + ring * heatmap.cell_size(slide, centers)).round(1).tolist()
    return [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [square]},
            "properties": {
                "objectType": "detection",
                "color": colour,
                "measurements": dict(zip(columns, values, strict=True)),
            },
        }
        for square, colour, values in zip(squares, colours, measurements, strict=True)
    ]
