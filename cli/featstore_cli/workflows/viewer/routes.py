"""What the page can ask for. A request names a slide by its id in the store, and never a file."""

from typing import Any

import numpy as np
from flask import Blueprint, Response, abort, request

from featstore.store import StoredSlide
from featstore.store.set_names import scale_of, set_title
from featstore_cli.workflows.viewer import placement
from featstore_cli.workflows.viewer.cohort import Cohort
from featstore_cli.workflows.viewer.layers import Layer, similarity, slide_layers
from featstore_cli.workflows.viewer.pictures import TILE, Pictures

_HITS, _LEVELS = 24, 24
Json = dict[str, Any]


class Routes:
    """Each public method answers at its own name."""

    def __init__(self, cohort: Cohort, pictures: Pictures, *, has_folders: bool) -> None:
        self._cohort, self._pictures, self._has_folders = cohort, pictures, has_folders

    def blueprint(self) -> Blueprint:
        routes = Blueprint("api", __name__)
        for answer in (
            *(self.cohort, self.slide, self.layers, self.location, self.similar, self.similarity),
            *(self.centers, self.values, self.tile, self.patch, self.overview),
        ):
            routes.add_url_rule(f"/{answer.__name__}", view_func=answer)
        return routes

    def cohort(self) -> Json:
        return self._cohort.to_json()

    def slide(self) -> Json:
        slide, default = self._slide(), self._cohort.default_set
        (size, tissue), (source, finest) = placement.extents(slide), self._pictures.source(slide)
        names = sorted(slide.feature_sets, key=lambda name: name != default)
        return {
            "entry": self._cohort.entry(slide),
            "size": size,
            "tissue": tissue,
            "mpp": placement.unit_mpp(slide),
            "source": source,
            "finest": finest,
            "tile": TILE,
            "notice": self._notice(slide, source),
            "sets": [{"name": name, "title": set_title(name)} for name in names],
            "outlines": placement.outlines(slide),
        }

    def layers(self) -> Json:
        slide = self._slide()
        described = [layer.to_json() for layer in self._layers(slide)]
        return {"entry": self._cohort.entry(slide), "layers": described}

    def location(self) -> Json:
        slide, name, row = self._location()
        point = placement.places(slide, name)[0][row]
        layers = self._layers(slide)
        rows = {own: placement.row_at(slide, own, point) for own in {it.set for it in layers}}
        rows[name] = row
        values = [(it, it.values[at]) for it in layers if (at := rows[it.set]) is not None]
        sizes = {slide.space.sets[own].side_um: own for own in slide.feature_sets}
        return {
            "center": slide.centers_of(name)[row].tolist() if slide.has_positions else None,
            "patches": [
                {"scale": own, "title": set_title(scale_of(own)), "side": side}
                for side, own in sorted(sizes.items(), reverse=True)
            ],
            "values": [
                {
                    "name": layer.name,
                    "value": float(value),
                    "digits": layer.digits,
                    "is_score": layer.is_score,
                }
                for layer, value in values
                if np.isfinite(value)
            ],
        }

    def similar(self) -> Json:
        slide, name, row = self._location()
        others = bool(_number("others", 2))
        searcher = self._cohort.searcher(name)
        return searcher.search(slide.id, row, top=_HITS, other_slides=others).to_json()

    def similarity(self) -> Json:
        layer = similarity(*self._location())
        return layer.to_json() | {"values": layer.values.astype(float).round(4).tolist()}

    def centers(self) -> Response:
        """float32 pairs: the size of a cell, and then each centre."""
        slide = self._slide()
        centers, cell = placement.places(slide, _set_of(slide, "set"))
        return _floats(np.vstack([cell, centers]))

    def values(self) -> Response:
        layers = self._layers(self._slide())
        return _floats(layers[_number("layer", len(layers))].values)

    def tile(self) -> Response:
        slide, level = self._slide(), _number("level", _LEVELS)
        columns, rows = np.ceil(placement.slide_size(slide) / TILE / 2**level).astype(int).tolist()
        return _image(self._pictures.tile(slide, level, _number("x", columns), _number("y", rows)))

    def patch(self) -> Response:
        slide, name, row = self._location()
        side = slide.space.sets[_set_of(slide, "scale")].side_um
        return _image(self._pictures.patch(slide, slide.centers_of(name)[row], side))

    def overview(self) -> Response:
        return _image(self._pictures.overview(self._slide(), max(1, _number("side", 1025))))

    def _slide(self) -> StoredSlide:
        return self._cohort.slide(request.args["slide"])

    def _location(self) -> tuple[StoredSlide, str, int]:
        slide = self._slide()
        name = _set_of(slide, "set")
        return slide, name, _number("row", len(slide.on_grid_of(name)))

    def _layers(self, slide: StoredSlide) -> list[Layer]:
        return slide_layers(slide, self._cohort.heatmaps(slide))

    def _notice(self, slide: StoredSlide, source: str | None) -> str | None:
        if source == "file":
            return None
        if len(slide) and not slide.has_positions:
            return "These rows were imported without coordinates, and are laid out in their order."
        if slide.sampling is None:
            return "These features were imported, so the slide's picture is not known."
        shown = "This is the thumbnail" if source else "There is no picture"
        if self._has_folders:
            return f"{shown}: no file under --slides has this slide's content."
        return f"{shown}. For full resolution, start the viewer with --slides."


def _set_of(slide: StoredSlide, parameter: str) -> str:
    name = request.args[parameter]
    return name if name in slide.feature_sets else abort(404, "The slide has no such feature set.")


def _number(parameter: str, below: int) -> int:
    number = request.args.get(parameter, -1, type=int)
    return number if 0 <= number < below else abort(404, f"There is no such {parameter}.")


def _floats(values: np.ndarray) -> Response:
    return Response(values.astype("<f4").tobytes(), mimetype="application/octet-stream")


def _image(jpeg: bytes | None) -> Response:
    return Response(jpeg, mimetype="image/jpeg") if jpeg else abort(404, "There is no picture.")
