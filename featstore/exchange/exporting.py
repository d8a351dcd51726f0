"""`export`: one scale of a store in the files that another tool reads."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from featstore.errors import DamagedStoreError, FeatstoreError, SettingsError
from featstore.exchange.selection import Names, PathLike, choose_slides
from featstore.storage.outputs import whole_file
from featstore.store import StoredSlide, StoreLike, open_store
from featstore.store.compatibility import choose_scales
from featstore.store.layout import slide_key
from featstore.store.regions import TISSUE, resolve_region, rows_in_region
from featstore.store.space import ScaleSpace

if TYPE_CHECKING:
    import pandas

LEVEL0_MPP = "level0_mpp"
"""An attribute of our own, which other tools ignore. With it, `import` has nothing to ask."""

_UNFIT = re.compile(r'[/\\:*?"<>|%\x00-\x1f]|^\.')


@dataclass
class Exported:
    """`left_out` and `failed` map slide ids to reasons, and `renamed` to their files' names."""

    folder: Path
    exported: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Tiles:
    """A slide's rows at one scale: (N, D) float16 features, and (N, 2) level-0 centres."""

    slide: StoredSlide
    scale: ScaleSpace
    features: np.ndarray
    centers: np.ndarray

    @property
    def mpp(self) -> np.ndarray:
        return np.array(self.slide.record.geometry.mpp)

    @property
    def corners(self) -> np.ndarray:
        """(N, 2) top left corners in level-0 pixels. A patch may start outside the slide."""
        return self.centers - self.scale.side_um / 2 / self.mpp

    @property
    def coords(self) -> np.ndarray:
        return np.floor(self.corners + 0.5).astype(np.int64)


def export(
    store: StoreLike,
    out: PathLike,
    *,
    format: str,
    scale: str | float | None = None,
    slides: Names | PathLike | None = None,
    region: str = TISSUE,
    overwrite: bool = False,
) -> Exported:
    """Write a file per slide for `clam`, `trident`, `stamp` or `anndata` under the folder `out`.

    The keywords are the options of `featstore export`. `scale` defaults to the finest.
    """
    opened, out = open_store(store), Path(out).expanduser()
    if format not in _FORMATS:
        raise SettingsError(f"The format must be one of {', '.join(_FORMATS)}, not {format!r}.")
    (name,) = choose_scales(opened, [opened.scales[-1] if scale is None else scale])
    space, (place, write) = opened.space.scales[name], _FORMATS[format]
    result, chosen = Exported(out), []
    for record in (
        opened.records(result.failed) if slides is None else choose_slides(opened, slides)
    ):
        try:
            chosen += opened.slides([record.id])
        except DamagedStoreError as error:
            result.failed[record.id] = str(error)
    region = resolve_region(chosen, region)
    paths = {slide.id: [out / path for path in place(slide, space)] for slide in chosen}
    taken = (path for own in paths.values() for path in own if path.exists())
    if not overwrite and (path := next(taken, None)):
        raise FeatstoreError(f"{path} exists. Give --out a new folder, or give --overwrite.")
    for slide in chosen:
        try:
            rows = slice(None) if region == TISSUE else rows_in_region(slide, region)
            if rows is None or not len(centers := slide.centers[rows]):
                result.left_out[slide.id] = f"no location in the region {region!r}"
                continue
            tiles = _Tiles(slide, space, slide.features(name, np.float16)[rows], centers)
        except DamagedStoreError as error:
            result.failed[slide.id] = str(error)
            continue
        write(tiles, *paths[slide.id])
        result.exported.append(slide.id)
        if _stem(slide) != slide.id:
            result.renamed[slide.id] = _stem(slide)
    return result


def _stem(slide: StoredSlide) -> str:
    """The id, which label tables match files by, unless it cannot be a file's name."""
    unfit = _UNFIT.search(slide.id) or len(slide.id.encode(errors="replace")) > 200
    return slide_key(slide.id) if unfit else slide.id


def _write_clam(tiles: _Tiles, h5_path: Path, pt_path: Path) -> None:
    import h5py
    import torch

    features = torch.from_numpy(tiles.features).float()
    with whole_file(h5_path) as staged, h5py.File(staged, "w") as file:
        file["features"], file["coords"] = features.numpy(), tiles.coords
    with whole_file(pt_path) as staged, staged.open("wb") as stream:
        torch.save(features, stream)


def _overlap_px(slide: StoredSlide, scale: ScaleSpace) -> int:
    sampling = slide.record.sampling
    return max(0, round(scale.patch_px - sampling.stride_um / scale.mpp)) if sampling else 0


def _trident_paths(slide: StoredSlide, scale: ScaleSpace) -> list[str]:
    grid = f"{10 / scale.mpp:g}x_{scale.patch_px}px_{_overlap_px(slide, scale)}px_overlap"
    encoder = re.sub(r"[^\w.-]", "_", scale.encoder.rpartition("/")[2])[:100]
    return [f"{grid}/features_{encoder}/{_stem(slide)}.h5"]


def _write_trident(tiles: _Tiles, path: Path) -> None:
    import h5py

    slide, scale, mpp = tiles.slide, tiles.scale, float(tiles.mpp.mean())
    side = round(scale.side_um / mpp)
    size = slide.record.geometry.size or (tiles.coords.max(axis=0) + side).tolist()
    with whole_file(path) as staged, h5py.File(staged, "w") as file:
        file["features"], file["coords"] = tiles.features.astype(np.float32), tiles.coords
        file["features"].attrs.update(name=slide.id, encoder=scale.encoder)
        file["coords"].attrs.update(
            patch_size=scale.patch_px,
            patch_size_level0=side,
            # TRIDENT cuts patches by the ratio of these two, so neither is rounded.
            level0_magnification=_whole_if_near(10 / mpp),
            target_magnification=_whole_if_near(10 / scale.mpp),
            overlap=_overlap_px(slide, scale),
            name=slide.id,
            level0_width=size[0],
            level0_height=size[1],
        )


def _whole_if_near(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number


def _write_stamp(tiles: _Tiles, path: Path) -> None:
    import h5py

    with whole_file(path) as staged, h5py.File(staged, "w") as file:
        file["feats"] = tiles.features
        file["coords"] = (tiles.corners * tiles.mpp).astype(np.float32)
        file.attrs.update(
            unit="um",
            tile_size_um=tiles.scale.side_um,
            tile_size_px=tiles.scale.patch_px,
            extractor=tiles.scale.encoder,
            feat_type="tile",
        )
        file.attrs[LEVEL0_MPP] = tiles.mpp.mean()


def _write_anndata(tiles: _Tiles, path: Path) -> None:
    import anndata
    import pandas

    record, count = tiles.slide.record, len(tiles.centers)
    named = {"slide": record.id, "patient": record.patient, "origin": record.origin}
    same = np.zeros(count, np.int8)
    columns = {k: pandas.Categorical.from_codes(same, _texts([v])) for k, v in named.items() if v}
    table = pandas.DataFrame(
        columns | {"x": tiles.centers[:, 0], "y": tiles.centers[:, 1]},
        index=_texts([f"{record.id}-{row}" for row in range(count)]),
    )
    data = anndata.AnnData(
        tiles.features.astype(np.float32),
        obs=table,
        var=pandas.DataFrame(index=_texts([str(at) for at in range(tiles.scale.dim)])),
        obsm={"spatial": tiles.centers},
        uns={"featstore": tiles.scale.model_dump(exclude_none=True) | {LEVEL0_MPP: tiles.mpp}},
    )
    with whole_file(path) as staged:
        data.write_h5ad(staged)


def _texts(values: list[str]) -> "pandas.Index":
    """As objects: not every release of anndata writes pandas' own string type."""
    import pandas

    return pandas.Index(values, dtype=object)


_FORMATS: dict[str, tuple[Callable[[StoredSlide, ScaleSpace], list[str]], Callable[..., None]]] = {
    "clam": (lambda s, _: [f"h5_files/{_stem(s)}.h5", f"pt_files/{_stem(s)}.pt"], _write_clam),
    "trident": (_trident_paths, _write_trident),
    "stamp": (lambda s, _: [f"{_stem(s)}.h5"], _write_stamp),
    "anndata": (lambda s, _: [f"{_stem(s)}.h5ad"], _write_anndata),
}
