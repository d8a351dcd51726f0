"""A slide's features in the layouts of CLAM, TRIDENT, STAMP and AnnData."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from featstore.storage.outputs import OutputKind
from featstore.store import StoredSlide
from featstore.store.layout import slide_key
from featstore.store.space import Recipe

if TYPE_CHECKING:
    import h5py
    import pandas

# HDF5 attributes of our own, which other tools ignore and `import` reads.
LEVEL0_MPP = "level0_mpp"
LEVEL0_MPP_XY = "level0_mpp_xy"
"""Only where pixels are not square."""
PATCH_SIZE = "patch_size_px"
"""Only where STAMP's tile is the middle of a larger patch."""
SLIDE_ID = "slide_id_json"
"""Only where the file's name is not the id."""

_CELL_UM = 224  # of the grid, at 10x and coarser
_UNFIT = re.compile(r'[/\\:*?"<>|%\x00-\x1f]|^\.')


@dataclass(frozen=True)
class Tiles:
    """A slide's rows at one scale: (N, D) float16 features, and (N, 2) level-0 centres."""

    slide: StoredSlide
    scale: Recipe
    features: np.ndarray
    centers: np.ndarray

    @property
    def mpp(self) -> np.ndarray:
        return self.slide.mpp

    @property
    def corners(self) -> np.ndarray:
        """(N, 2) top left corners in level-0 pixels. A patch may start outside the slide."""
        return self.centers - self.scale.side_um / 2 / self.mpp

    @property
    def coords(self) -> np.ndarray:
        return np.floor(self.corners + 0.5).astype(np.int64)


@dataclass(frozen=True)
class ExportFormat:
    """`write` takes the tiles and a stream for each of the slide's `paths`."""

    paths: Callable[[str, StoredSlide, Recipe], list[str]]
    write: Callable[..., None]
    needs_square_pixels: bool = False


def file_stem(slide_id: str) -> str:
    """The id, which label tables match files by, unless it cannot be a file's name."""
    unfit = _UNFIT.search(slide_id) or len(slide_id.encode(errors="replace")) > 200
    return slide_key(slide_id) if unfit else slide_id


@contextmanager
def _hdf5(tiles: Tiles, stream: io.BytesIO) -> Iterator["h5py.File"]:
    """In memory, because HDF5 crashes the process when it closes a file on a full disk."""
    import h5py

    with h5py.File(stream, "w") as file:
        yield file
        if file_stem(tiles.slide.id) != tiles.slide.id:
            file.attrs[SLIDE_ID] = json.dumps(tiles.slide.id)
        if np.ptp(tiles.mpp) > 0:
            file.attrs[LEVEL0_MPP_XY] = tiles.mpp


def _hdf5_text(text: str) -> str:
    """An HDF5 string ends at a NUL."""
    return text.replace("\0", "%00")


def _clam_paths(stem: str, slide: StoredSlide, _: Recipe) -> list[str]:
    """CLAM trains from the tensor alone, so it does without positions."""
    return [f"pt_files/{stem}.pt", *[f"h5_files/{stem}.h5"] * slide.has_positions]


def _write_clam(tiles: Tiles, pt_stream: io.BytesIO, h5_stream: io.BytesIO | None = None) -> None:
    import torch

    features = torch.from_numpy(tiles.features).float()
    if h5_stream is not None:
        with _hdf5(tiles, h5_stream) as file:
            file["features"], file["coords"] = features.numpy(), tiles.coords
    torch.save(features, pt_stream)


def _overlap_px(slide: StoredSlide, scale: Recipe) -> int:
    sampling = slide.sampling
    return max(0, round(scale.patch_px - sampling.stride_um / scale.mpp)) if sampling else 0


def _trident_paths(stem: str, slide: StoredSlide, scale: Recipe) -> list[str]:
    grid = f"{10 / scale.mpp:g}x_{scale.patch_px}px_{_overlap_px(slide, scale)}px_overlap"
    encoder = re.sub(r"[^\w.-]", "_", scale.encoder.rpartition("/")[2])[:100]
    return [f"{grid}/features_{encoder}/{stem}.h5"]


def _write_trident(tiles: Tiles, stream: io.BytesIO) -> None:
    slide, scale, mpp = tiles.slide, tiles.scale, float(tiles.mpp.mean())
    side = round(scale.side_um / mpp)
    geometry = slide.record.geometry
    size = (geometry and geometry.size) or (tiles.coords.max(axis=0) + side).tolist()
    with _hdf5(tiles, stream) as file:
        file["features"], file["coords"] = tiles.features.astype(np.float32), tiles.coords
        file["features"].attrs.update(name=_hdf5_text(slide.id), encoder=scale.encoder)
        file["coords"].attrs.update(
            patch_size=scale.patch_px,
            patch_size_level0=side,
            # TRIDENT cuts patches by the ratio of these two, so neither is rounded.
            level0_magnification=_whole_if_near(10 / mpp),
            target_magnification=_whole_if_near(10 / scale.mpp),
            overlap=_overlap_px(slide, scale),
            name=_hdf5_text(slide.id),
            level0_width=size[0],
            level0_height=size[1],
        )


def _whole_if_near(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number


def _stamp_tile_um(tiles: Tiles) -> float:
    """The side of a location's own cell, where the patch is larger.

    STAMP's heatmap rounds corner ÷ stride. The corners of 5x and 2.5x patches lie half a stride
    off, so that four would share one place, and they are negative at the slide's edge.
    """
    cell = _CELL_UM * min(1, tiles.scale.mpp)
    steps = tiles.centers * tiles.mpp / cell - 0.5
    on_grid = tiles.slide.sampling or np.allclose(steps, steps.round(), rtol=0, atol=0.01)
    return min(cell, tiles.scale.side_um) if on_grid else tiles.scale.side_um


def _write_stamp(tiles: Tiles, stream: io.BytesIO) -> None:
    side, scale = _stamp_tile_um(tiles), tiles.scale
    with _hdf5(tiles, stream) as file:
        file["feats"] = tiles.features
        file["coords"] = (tiles.centers * tiles.mpp - side / 2).astype(np.float32)
        if side != scale.side_um:
            file.attrs[PATCH_SIZE] = scale.patch_px
        file.attrs.update(
            unit="um",
            tile_size_um=float(side),
            tile_size_px=round(side / scale.mpp),
            extractor=tiles.scale.encoder,
            feat_type="tile",
        )
        file.attrs[LEVEL0_MPP] = tiles.mpp.mean()


def _write_anndata(tiles: Tiles, stream: io.BytesIO) -> None:
    import anndata
    import pandas

    record, count = tiles.slide.record, len(tiles.centers)
    named = {"slide": record.id, "patient": record.patient, "origin": record.origin}
    same = np.zeros(count, np.int8)
    columns = {k: pandas.Categorical.from_codes(same, _texts([v])) for k, v in named.items() if v}
    placed = tiles.slide.has_positions
    made = tiles.scale.model_dump(exclude_none=True, exclude={"nominal", *tiles.scale.nominal})
    table = pandas.DataFrame(
        columns | ({"x": tiles.centers[:, 0], "y": tiles.centers[:, 1]} if placed else {}),
        index=_texts([f"{record.id}-{row}" for row in range(count)]),
    )
    data = anndata.AnnData(
        tiles.features.astype(np.float32),
        obs=table,
        var=pandas.DataFrame(index=_texts([str(at) for at in range(tiles.scale.dim)])),
        obsm={"spatial": tiles.centers} if placed else {},
        uns={"featstore": made | ({LEVEL0_MPP: tiles.mpp} if record.geometry else {})},
    )
    with _hdf5(tiles, stream) as file:
        anndata.io.write_elem(file, "/", data)


def _texts(values: list[str]) -> "pandas.Index":
    """As objects: not every release of anndata writes pandas' own string type."""
    import pandas

    return pandas.Index([_hdf5_text(value) for value in values], dtype=object)


def _holds_features(path: Path) -> bool:
    import h5py

    if path.suffix == ".pt" and zipfile.is_zipfile(path):  # a pickle, so only its names are read
        with zipfile.ZipFile(path) as archive:
            return [n.rpartition("/")[2] for n in archive.namelist() if "/data/" in n] == ["0"]
    with h5py.File(path, "r", locking=False) as file:
        return set(file) in ({"features", "coords"}, {"feats", "coords"}) or "uns/featstore" in file


EXPORTED = OutputKind("an exported slide", _holds_features)
FORMATS = {
    "clam": ExportFormat(_clam_paths, _write_clam, needs_square_pixels=True),
    "trident": ExportFormat(_trident_paths, _write_trident, needs_square_pixels=True),
    "stamp": ExportFormat(lambda stem, *_: [f"{stem}.h5"], _write_stamp),
    "anndata": ExportFormat(lambda stem, *_: [f"{stem}.h5ad"], _write_anndata),
}
