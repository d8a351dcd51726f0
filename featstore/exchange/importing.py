"""`import`: the feature files of CLAM, TRIDENT or STAMP, or bare vectors, into a store."""

import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from featstore.errors import FeatstoreError, SettingsError
from featstore.exchange.feature_files import (
    DATASETS,
    FeatureFileError,
    Statement,
    level0_geometry,
    read_arrays,
    read_statement,
)
from featstore.exchange.selection import PathLike
from featstore.exchange.slide_adding import Imported, add_slide
from featstore.exchange.vector_import import VectorOptions, find_bags, import_bags
from featstore.store import FeatureSpace, Store, vectors
from featstore.store.creation import ensure_store, foreign_space
from featstore.store.records import Geometry
from featstore.tables.columns import PATIENT_COLUMNS, SLIDE_COLUMNS, TableError, read_table
from featstore.tables.joining import agreed, rows_by_slide
from featstore.tables.slide_ids import SlideNames, slide_id
from featstore.text import normalise, some
from featstore.units import scale_name
from featstore.validated import checked

_QUESTIONS = {
    "encoder": "--encoder NAME: the model that made the features",
    "patch_size": "--patch-size PX: a patch's side as it was cut, such as 256",
    "scale": "--scale X: the magnification that it was cut at, such as 20 for 0.5 µm/px",
    "mpp": "--mpp UM: level 0's µm/px; or --slide-table with a column `mpp`, if slides differ",
    "coords": "--coords level0|um|patch: level-0 pixels, microns, or pixels at --scale",
}
_FORMATS = (*DATASETS, "vectors")
_WRITERS = 4  # they mostly wait for the disk to sync


@dataclass(frozen=True)
class _Source:
    """A file, with every question about it answered."""

    id: str
    path: Path
    space: FeatureSpace
    mpp: tuple[float, float]
    unit: np.ndarray
    """Level-0 pixels per unit of its coordinates, along x and y."""
    side: np.ndarray
    """Of a patch in level-0 pixels, along x and y."""
    size: tuple[int, int] | None
    patient: str | None


def import_features(
    folder: PathLike,
    store: PathLike,
    *,
    format: str,
    encoder: str | None = None,
    patch_size: int | None = None,
    scale: str | float | None = None,
    mpp: float | None = None,
    coords: str | None = None,
    slide_table: PathLike | None = None,
    restore: bool = False,
) -> Imported:
    """Add another tool's feature files to a new or existing store.

    The options supply what the files do not say. A file that cannot be used is listed in `failed`,
    and the others finish.

    Parameters
    ----------
    folder
        Is searched for the files.
    store
        The folder or s3:// URL to make or add to.
    format
        `clam`, `trident`, `stamp`, or `vectors` for .pt, .npy, .npz or .h5 files of a bag each.
    encoder
        The name of the model that made the features.
    patch_size, scale
        A patch's side in pixels, and the magnification that it was cut at.
    mpp
        Microns per pixel of the slides' level 0.
    coords
        The unit in older STAMP files and in `vectors`: `level0`, `um` or `patch`.
    slide_table
        A table of each slide's `mpp` and `patient`.
    restore
        Also import slides that `remove` has withdrawn.
    """
    if format not in _FORMATS:
        raise SettingsError(f"The format must be one of {', '.join(_FORMATS)}, not {format!r}.")
    power = None if scale is None else float(scale_name(scale).removesuffix("x"))
    given = {"encoder": encoder, "patch_size": patch_size, "scale": power, "coords": coords}
    if format == "vectors":
        if not encoder:
            raise SettingsError(f"Give {_QUESTIONS['encoder']}.")
        bags = find_bags(Path(folder).expanduser())
        mpps, patients = _read_slide_table(slide_table, [*bags]) if slide_table else ({}, {})
        options = VectorOptions(encoder, patch_size, power, coords)
        known = {slide: mpps.get(slide, mpp) for slide in bags}
        return import_bags(bags, store, options, known, patients, restore)
    result, sources, files = Imported(), [], {}
    for slide, path in _find_files(Path(folder).expanduser(), format).items():
        try:
            said = read_statement(path, format)
            files[said.slide or slide] = path, said
        except FeatureFileError as error:
            result.failed[slide] = str(error)
    ids = [*files, *result.failed]
    mpps, patients = _read_slide_table(slide_table, ids) if slide_table else ({}, {})
    for slide, (path, said) in files.items():
        said = _completed(said, given | {"mpp": mpps.get(slide, mpp)}, path)
        sources.append(_source(slide, path, said, patients.get(slide)))
    if not sources:
        return result
    first = sources[0]
    for source in sources:
        if source.space != first.space:
            names, advice = (str(first.path), str(source.path)), "Import them into separate stores."
            first.space.require_same(source.space, names=names, advice=advice)
    target = ensure_store(store, first.space, probe={}, pretraining={})
    with ThreadPoolExecutor(_WRITERS) as pool:
        outcomes = list(pool.map(lambda source: _add(source, format, target, restore), sources))
    for source, outcome in zip(sources, outcomes, strict=True):
        result.note(source.id, outcome)
    return result


def _find_files(root: Path, format: str) -> dict[str, Path]:
    """By slide id. The tools keep other HDF5 files, of coordinates alone, beside the features."""
    paths = [root] if root.is_file() else sorted(root.rglob("[!.]*.h5"))
    usual = {"clam": "h5_files", "trident": "features_"}.get(format, "")
    paths = [path for path in paths if path.parent.name.startswith(usual)] or paths
    if not paths:
        lacking = " CLAM's pt_files have no positions: give its h5_files, or --format vectors."
        raise FeatstoreError(
            f"There are no .h5 files in {root} or below it. Check the path."
            + lacking * (format == "clam")
        )
    found = defaultdict(list)
    for path in paths:
        found[slide_id(path.stem)].append(path)
    for slide, own in found.items():
        if len(own) > 1:
            raise FeatstoreError(
                f"Slide {slide} has several files: {some(own)}. "
                "Give the folder of one encoder and one patch size."
            )
    return {slide: own[0] for slide, own in found.items()}


def _read_slide_table(path: PathLike, ids: list[str]) -> tuple[dict[str, float], dict[str, str]]:
    """Each slide's µm/px and patient, where the table has them."""
    table = read_table(path, {"slide": SLIDE_COLUMNS, "mpp": ("mpp",), "patient": PATIENT_COLUMNS})
    if "slide" not in table.columns:
        raise table.no_column(SLIDE_COLUMNS, "Give that name to the column of slide ids.")
    for row in table.rows:
        row.cells["slide"] = row.cells["slide"].removesuffix(".h5")  # as in STAMP's own tables
    mpps, patients = {}, {}
    for slide, rows in rows_by_slide(table, SlideNames(ids)).items():
        if patient := agreed(slide, rows, "patient", normalise):
            patients[slide] = patient
        if text := agreed(slide, rows, "mpp", normalise):
            try:
                mpps[slide] = float(text.replace(",", "."))
            except ValueError:
                raise TableError(f"{rows[0]}: give µm/px as a number, not {text!r}.") from None
    return mpps, patients


def _completed(said: Statement, given: Mapping[str, Any], path: Path) -> Statement:
    """The options fill the file's gaps. They may rename its encoder, and correct its µm/px."""
    given = {name: value for name, value in given.items() if value is not None}
    complete = checked(Statement, **said.model_dump() | given)
    if said.coords == "um" and said.side and complete.patch_size and not said.scale:
        said = said.model_copy(update={"scale": 10 * complete.patch_size / said.side})
        complete = complete.model_copy(update={"scale": complete.scale or said.scale})
    for name in given.keys() - {"encoder", "mpp"}:
        stated = getattr(said, name)
        near = name == "scale" and stated and math.isclose(stated, given[name], rel_tol=1e-4)
        if stated not in (None, given[name]) and not near:
            option = f"--{name.replace('_', '-')}"
            raise SettingsError(f"{path} says {stated}, not {given[name]}. Leave out {option}.")
    if missing := [text for name, text in _QUESTIONS.items() if not getattr(complete, name)]:
        raise SettingsError(
            "\n  ".join([f"{path} does not say all that is needed. Give", *missing])
        )
    return complete


def _source(slide: str, path: Path, said: Statement, patient: str | None) -> _Source:
    assert said.encoder and said.patch_size
    mpp, unit, side = level0_geometry(said)
    space = foreign_space(said.encoder, {f"{said.scale}x": said.dim}, said.patch_size)
    return _Source(slide, path, space, mpp, unit, side, said.size, patient)


def _add(source: _Source, format: str, store: Store, restore: bool) -> str | FeatstoreError:
    """The list of `Imported` that the slide belongs in, or why it failed."""
    try:
        features, corners = read_arrays(source.path, format)
        centers, rows = corners * source.unit + source.side / 2, {source.space.names[0]: features}
        record, values = vectors.checked_slide(
            source.id, source.space, centers, source.mpp[0], rows, source.patient, None, None
        )
    except (FeatureFileError, SettingsError) as error:
        return error
    geometry = Geometry(mpp=source.mpp, size=source.size)
    record = record.model_copy(update={"geometry": geometry})
    return add_slide(store, record, values, source.path, restore)
