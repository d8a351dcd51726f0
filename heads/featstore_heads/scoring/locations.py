"""Per-location probabilities as table rows, as a picture and as GeoJSON for QuPath."""

import json
from collections.abc import Sequence

import numpy as np
from PIL import Image

from featstore.storage.outputs import text_kind
from featstore.store import StoredSlide
from featstore_heads import tables
from featstore_heads.outcomes import Outcome
from featstore_heads.report import heatmap
from featstore_heads.scoring.ensemble import Scored
from featstore_heads.settings import ENSEMBLE

GEOJSON = text_kind(
    "a heatmap that `score` wrote",
    # QuPath's own exports differ: they give each object an id.
    r'\A\{"type":"FeatureCollection","features":\[\{"type":"Feature","geometry":\{[^}]*\},'
    r'"properties":\{"objectType":"detection","color":[^{]*"measurements":\{"probability of ',
)

_PANEL_PX = 640
_UNLIKE = "This slide is unlike the training slides. Its probabilities may not be reliable."


def _columns(outcome: Outcome, classes: Sequence[str]) -> tuple[int, dict[str, np.ndarray]]:
    """The class that is shown, and the (N,) probabilities under each heading."""
    shown = tables.shown_class(outcome.pooled[ENSEMBLE])
    found = {name: values[:, shown] for name, values in outcome.locations.items()}
    columns = {"probability": found.pop(ENSEMBLE), **found}
    if len(classes) > 2:
        columns |= zip(tables.class_columns(classes), outcome.locations[ENSEMBLE].T, strict=True)
    return shown, {name: values.astype(float).round(6) for name, values in columns.items()}


def location_rows(slide: StoredSlide, outcome: Outcome, classes: Sequence[str]) -> list[tables.Row]:
    """`row` is the location's place in the store, and `x`, `y` its centre in level-0 pixels."""
    shown, columns = _columns(outcome, classes)
    x, y = slide.centers[outcome.rows].T
    columns = {"row": outcome.rows, "x": x, "y": y} | columns
    return [
        {"slide": slide.id, **dict(zip(columns, cells, strict=True)), "class": classes[shown]}
        for cells in zip(*(values.tolist() for values in columns.values()), strict=True)
    ]


def _centre(scored: Scored) -> float:
    """The probability that is drawn white. With several classes there is no threshold."""
    return 0.5 if scored.decision.threshold is None else scored.decision.threshold


def picture(slide: StoredSlide, scored: Scored, classes: Sequence[str]) -> Image.Image:
    """The tissue, and a panel for each scale and for the ensemble."""
    outcome, centre = scored.outcome, _centre(scored)
    shown = tables.shown_class(outcome.pooled[ENSEMBLE])
    values = {name: found[:, shown] for name, found in outcome.locations.items()}
    captions = {name: f"{name}: {found[shown]:.2f}" for name, found in outcome.pooled.items()}
    panels = heatmap.panels(slide, outcome.rows, values, _PANEL_PX, centre)
    key = f"Probability of {classes[shown]} in {slide.id}"
    if scored.decision.threshold is not None:
        key += f". White is the threshold, {centre:.2f}"
    return heatmap.sheet(panels, captions, key, centre, _UNLIKE if scored.distance > 1 else None)


def geojson(slide: StoredSlide, scored: Scored, classes: Sequence[str]) -> bytes:
    """One square per location. QuPath measures from the corner of the scanned area."""
    outcome = scored.outcome
    shown, columns = _columns(outcome, classes)
    colours = heatmap.colours(columns["probability"], _centre(scored)).tolist()
    columns = {f"probability of {classes[shown]}": columns.pop("probability")} | columns
    if scored.distance > 1:
        columns["unlike_training"] = np.ones(len(colours), int)
    measurements = zip(*(values.tolist() for values in columns.values()), strict=True)
    centers = slide.centers
    ring = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]) / 2
    places = centers[outcome.rows] - slide.record.geometry.bounds_origin
    squares = (places[:, None] + ring * heatmap.cell_size(slide, centers)).round(1).tolist()
    features = [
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
    collection = {"type": "FeatureCollection", "features": features}
    return json.dumps(collection, separators=(",", ":")).encode()
