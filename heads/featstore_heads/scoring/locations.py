"""Per-location probabilities as table rows, as a picture and as GeoJSON for QuPath."""

import json
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from featstore.storage.outputs import whole_file
from featstore.store import StoredSlide
from featstore.store.layout import slide_key
from featstore_heads import tables
from featstore_heads.outcomes import Outcome
from featstore_heads.report import heatmap
from featstore_heads.settings import ENSEMBLE

_PANEL_PX = 640
_WRITERS = 4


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


class Heatmaps:
    """Writes a PNG and a GeoJSON file per slide, named as the slide's folder is in a store.

    Compressing a PNG takes longer than scoring its slide, so other threads do that. All files are
    there once the `with` block has ended.
    """

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self._folder, self._classes = folder, classes
        self._pool = ThreadPoolExecutor(_WRITERS)
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._pool.shutdown()
        for writing in self._pending if failure is None else ():
            writing.result()

    def add(self, slide: StoredSlide, outcome: Outcome) -> None:
        shown = tables.shown_class(outcome.pooled[ENSEMBLE])
        values = {name: found[:, shown] for name, found in outcome.locations.items()}
        captions = {name: f"{name}: {found[shown]:.2f}" for name, found in outcome.pooled.items()}
        pictures = heatmap.panels(slide, outcome.rows, values, _PANEL_PX)
        key = f"Probability of {self._classes[shown]} in {slide.id}"
        page, tiles = heatmap.sheet(pictures, captions, key), _tiles(slide, outcome, self._classes)
        self._pending.append(self._pool.submit(self._write, slide_key(slide.id), page, tiles))
        if len(self._pending) > _WRITERS:
            self._pending.popleft().result()

    def _write(self, stem: str, page: Image.Image, tiles: dict[str, Any]) -> None:
        with whole_file(self._folder / f"{stem}.png") as staged:
            page.save(staged, "png", compress_level=1)
        with tables.whole_file(self._folder / f"{stem}.geojson") as file:
            file.write(json.dumps(tiles, separators=(",", ":")))


def _tiles(slide: StoredSlide, outcome: Outcome, classes: Sequence[str]) -> dict[str, Any]:
    """One square per location. QuPath measures from the corner of the scanned area."""
    shown, columns = _columns(outcome, classes)
    colours = heatmap.colours(columns["probability"]).tolist()
    columns = {f"probability of {classes[shown]}": columns.pop("probability")} | columns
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
    return {"type": "FeatureCollection", "features": features}
