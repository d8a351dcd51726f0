"""Checks on vectors that were made elsewhere, before they enter a store."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from featstore.errors import SettingsError
from featstore.store import arrays, documents
from featstore.store.records import MAX_ROWS, Geometry, SlideRecord
from featstore.store.set_names import ordered_sets, parse_set_name
from featstore.store.space import FeatureSpace

_FLOAT16 = np.finfo(np.float16)


def checked_slide(
    slide_id: str,
    space: FeatureSpace,
    centers: ArrayLike | None,
    mpp: float | None,
    features: Mapping[str, ArrayLike],
    patient: str | None,
    origin: str | None,
    fingerprint: str | None,
) -> tuple[SlideRecord, dict[str, np.ndarray]]:
    """The record and the arrays to commit, or an error that says what does not fit."""
    xy = None if centers is None else np.asarray(centers, dtype=np.float64)
    if xy is not None and (xy.ndim != 2 or xy.shape[1] != 2 or not np.isfinite(xy).all()):
        raise SettingsError(
            f"Slide {slide_id}: centers must be finite x, y pairs of shape (N, 2); got {xy.shape}."
        )
    count = len(np.atleast_1d(next(iter(features.values()), ()) if xy is None else xy))
    if count > MAX_ROWS:
        raise SettingsError(f"Slide {slide_id} has over {MAX_ROWS:,} rows. Add it in parts.")
    given = {parse_set_name(name): rows for name, rows in features.items()}
    if given.keys() != space.sets.keys():
        raise SettingsError(
            f"Slide {slide_id} has features at {', '.join(ordered_sets(given)) or 'no scale'}. "
            f"Give them for each of the store's feature sets: {', '.join(space.names)}."
        )
    values = {
        name: _as_float16(rows, (count, space.sets[name].dim), f"Slide {slide_id} at {name}")
        for name, rows in given.items()
    }
    checksums = {name: arrays.checksum(rows) for name, rows in values.items() if count}
    try:
        record = SlideRecord(
            id=slide_id,
            status="done" if count else "empty",
            fingerprint=fingerprint or documents.digest(checksums or slide_id),
            geometry=None if mpp is None else Geometry(mpp=(mpp, mpp)),
            positions=xy is not None,
            patient=patient,
            origin=origin,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise SettingsError(f"Slide {slide_id}, {first['loc'][0]}: {first['msg']}.") from error
    if not count:
        return record, {}
    return record, values if xy is None else {"centers": xy, **values}


def grid_step(points: np.ndarray) -> float:
    """The usual distance from one of the (N, 2) points to the next; 0 if there is only one."""
    from scipy.spatial import KDTree

    points = np.unique(points, axis=0)
    if len(points) < 2:
        return 0.0
    return float(np.median(KDTree(points).query(points, k=[2], p=np.inf)[0]))


def _as_float16(rows: ArrayLike, shape: tuple[int, int], where: str) -> np.ndarray:
    values = np.asarray(rows)
    if values.shape != shape or values.dtype.kind not in "fiub":
        raise SettingsError(
            f"{where}: expected numbers of shape {shape}, one row per centre; "
            f"got {values.dtype} of shape {values.shape}."
        )
    largest = float(np.abs(values, dtype=np.result_type(values, np.float32)).max(initial=0))
    if not np.isfinite(largest):
        raise SettingsError(f"{where}: the features hold NaN or infinity. Leave those rows out.")
    if largest > float(_FLOAT16.max) or 0 < largest < float(_FLOAT16.smallest_normal):
        raise SettingsError(
            f"{where}: the largest value is {largest:g}, which float16 cannot hold accurately. "
            "Multiply the features of all slides by one constant that brings them near 1."
        )
    return np.ascontiguousarray(values, dtype=np.float16)
