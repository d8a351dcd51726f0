"""The HDF5 files of CLAM, TRIDENT and STAMP: their arrays, and what they say about them."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from featstore.errors import FeatstoreError
from featstore.exchange.export_formats import (
    LEVEL0_MPP,
    LEVEL0_MPP_XY,
    PATCH_SIZE,
    SLIDE_ID,
    file_stem,
)
from featstore.store.records import MAX_ROWS
from featstore.store.space import MAX_DIM
from featstore.validated import Frozen

if TYPE_CHECKING:
    import h5py

DATASETS = {"clam": "features", "trident": "features", "stamp": "feats"}
Unit = Literal["level0", "um", "patch"]

_MAX_GROWTH, _ALLOWANCE = 50, 2**26  # how far an honest file's arrays outgrow the file


class FeatureFileError(FeatstoreError):
    """One feature file cannot be read; others are not affected."""


class Statement(Frozen):
    """What a file says of its features. `None` stands for what it does not say."""

    dim: PositiveInt
    coords: Unit | None
    encoder: str | None = None
    patch_size: PositiveInt | None = None
    scale: PositiveFloat | None = None
    """The patches' magnification, where 10 means 1 µm/px."""
    mpp: PositiveFloat | None = None
    side: PositiveFloat | None = None
    """Of a patch, in the unit of the coordinates."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    mpp_xy: tuple[PositiveFloat, PositiveFloat] | None = None
    """Where level 0's pixels are not square."""
    slide: str | None = None
    """The slide's id, where the file's name is its percent-encoded form."""


def read_statement(path: Path, format: str) -> Statement:
    with _opened(path, format) as (file, features, coords):
        own = _attributes(file)
        if format == "clam":
            said = Statement(dim=features.shape[-1], coords="level0")
        elif format == "trident":
            said = _trident(path, features, _attributes(coords))
        else:
            said = _stamp(features, own)
        slide = str(json.loads(own[SLIDE_ID])) if SLIDE_ID in own else None
        ours = {
            "mpp_xy": tuple(map(float, own.get(LEVEL0_MPP_XY, ()))) or None,
            "slide": slide if slide and file_stem(slide) == path.stem else None,  # or was renamed
        }
        return Statement.model_validate(said.model_dump() | ours)


def read_arrays(path: Path, format: str) -> tuple[np.ndarray, np.ndarray]:
    """(N, D) features, and (N, 2) top left corners in the file's unit."""
    with _opened(path, format) as (_, features, coords):
        rows, corners = (found[...].reshape(found.shape[-2:]) for found in (features, coords))
        return rows, corners.astype(np.float64)


def level0_geometry(said: Statement) -> tuple[tuple[float, float], np.ndarray, np.ndarray]:
    """Along x and y: µm/px, and in level-0 pixels the coordinates' unit and a patch's side."""
    assert said.patch_size and said.scale and said.mpp and said.coords
    shrink = 10 / said.scale / said.mpp  # level-0 pixels per pixel of a patch
    if said.coords != "um" and math.isclose(shrink, round(shrink), rel_tol=0.1):
        shrink = round(shrink)  # these tools cut from a pyramid level, whatever its exact µm/px
    aspect = np.divide(said.mpp_xy, np.mean(said.mpp_xy)) if said.mpp_xy else np.ones(2)
    x, y = (said.mpp * aspect).tolist()
    unit = {"level0": np.ones(2), "um": 1 / np.array([x, y]), "patch": np.full(2, shrink)}[
        said.coords
    ]
    side = said.side * unit if said.side else np.full(2, said.patch_size * shrink)
    if said.coords != "um":
        side = side / aspect
    return (x, y), unit, side


def _trident(path: Path, features: "h5py.Dataset", said: dict[str, Any]) -> Statement:
    folder = path.resolve().parent.name
    named = folder.removeprefix("features_") if folder.startswith("features_") else None
    power = said.get("level0_magnification")
    width, height = said.get("level0_width"), said.get("level0_height")
    return Statement(
        dim=features.shape[-1],
        coords="level0",
        encoder=_attributes(features).get("encoder") or named,
        patch_size=said.get("patch_size"),
        scale=said.get("target_magnification"),
        mpp=10 / power if power else None,  # TRIDENT's own rule
        side=said.get("patch_size_level0"),
        size=(width, height) if width and height else None,
    )


def _stamp(features: "h5py.Dataset", said: dict[str, Any]) -> Statement:
    if said.get("feat_type", "tile") != "tile":
        raise ValueError(f"it holds {said['feat_type']} features, not a row per tile")
    side = said.get("tile_size_um") or (said.get("tile_size") if said.get("unit") == "um" else None)
    pixels = said.get("tile_size_px")
    return Statement(
        dim=features.shape[-1],
        coords="um" if side else None,
        encoder=said.get("extractor"),
        patch_size=said.get(PATCH_SIZE, pixels),
        scale=10 * pixels / side if side and pixels else None,
        mpp=said.get(LEVEL0_MPP),
        side=side,
    )


def _attributes(node: "h5py.HLObject") -> dict[str, Any]:
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in node.attrs.items()}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


@contextmanager
def _opened(
    path: Path, format: str
) -> Iterator[tuple["h5py.File", "h5py.Dataset", "h5py.Dataset"]]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            features, coords = (
                checked_dataset(file, name) for name in (DATASETS[format], "coords")
            )
            if coords.shape[-2:] != (features.shape[-2], 2):
                raise ValueError(
                    f"its features are {features.shape}, but its coords {coords.shape}"
                )
            yield file, features, coords
    except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split("\n")[:3])
        raise FeatureFileError(
            f"Cannot read {path} as {format.upper()} features: {cause}. "
            "Check --format, or copy the file again."
        ) from error


def checked_dataset(file: "h5py.File", name: str) -> "h5py.Dataset":
    """HDF5 can point into other files, and declare any shape without holding it."""
    import h5py

    if (link := file.get(name, getlink=True)) is None:
        raise ValueError(f"it has no `{name}`, only {', '.join(list(file)[:5]) or 'attributes'}")
    found = file[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(found, h5py.Dataset) or found.is_virtual or found.external:
        raise ValueError(f"`{name}` is not an array that lies in the file itself")
    shape: tuple[int, ...] = found.shape or ()
    if len(shape) == 3 and shape[0] == 1:  # a batch of one slide, as UNI2-h's are published
        shape = shape[1:]
    if len(shape) != 2 or found.dtype.kind not in "fiu":
        raise ValueError(f"`{name}` is {found.dtype} of shape {shape}, not a row of numbers a tile")
    declared = max(math.prod(shape), math.prod(found.chunks or ())) * found.dtype.itemsize
    room = _ALLOWANCE + _MAX_GROWTH * file.id.get_filesize()
    if shape[0] > MAX_ROWS or shape[1] > MAX_DIM or declared > room:
        raise ValueError(f"`{name}` declares the shape {shape}, which it cannot hold")
    if found.size and found.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        raise ValueError(f"part of `{name}` was never written")
    return found
