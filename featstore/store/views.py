"""A store as a Dask array and as a pandas table, with matching rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from featstore.store.documents import digest
from featstore.store.records import QUALITY_COLUMNS
from featstore.store.slide import StoredSlide
from featstore.text import normalise

if TYPE_CHECKING:
    import dask.array
    import pandas


def lazy_features(
    slides: Sequence[StoredSlide], feature_set: str, width: int, dtype: DTypeLike
) -> "dask.array.Array":
    import dask.array

    dtype = np.dtype(dtype)
    if not slides:
        return dask.array.empty((0, width), dtype=dtype)
    name = (
        f"features-{digest([dtype.name, [s.record.arrays[feature_set].checksum for s in slides]])}"
    )
    tasks = {(name, at, 0): (slide.features, feature_set, dtype) for at, slide in enumerate(slides)}
    return dask.array.Array(tasks, name, (tuple(map(len, slides)), (width,)), dtype=dtype)


def location_table(slides: Sequence[StoredSlide]) -> "pandas.DataFrame":
    import pandas

    from featstore.store.regions import region_names, rows_in_region

    counts = [len(slide) for slide in slides]
    owner = np.repeat(np.arange(len(slides)), counts)
    starts = np.cumsum([0, *counts])
    centers = np.concatenate([np.empty((0, 2)), *(slide.centers for slide in slides)])
    microns = centers * np.reshape([slide.mpp for slide in slides], (-1, 2))[owner]
    columns = {
        "slide": pandas.Categorical([slide.id for slide in slides])[owner],
        "row": np.arange(len(owner)) - starts[owner],
        "x": centers[:, 0],
        "y": centers[:, 1],
        "x_um": microns[:, 0],
        "y_um": microns[:, 1],
        "patient": pandas.Categorical([slide.record.patient for slide in slides])[owner],
        "origin": pandas.Categorical([slide.record.origin for slide in slides])[owner],
    }
    quality = {name: np.full(len(owner), np.nan, np.float32) for name in QUALITY_COLUMNS}
    for slide, start in zip(slides, starts, strict=False):
        for name, values in (slide.quality or {}).items():
            quality[name][start : start + len(slide)] = values
    regions: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    spellings: dict[str, str] = {}
    for slide, start in zip(slides, starts, strict=False):
        for name in region_names(slide):
            if (column := spellings.setdefault(normalise(name), f"in_{name}")) not in regions:
                regions[column] = np.zeros(len(owner), bool), np.ones(len(owner), bool)
            inside, unknown = (part[start : start + len(slide)] for part in regions[column])
            inside[:], unknown[:] = rows_in_region(slide, name), False
    outlined = {column: pandas.arrays.BooleanArray(*parts) for column, parts in regions.items()}
    return pandas.DataFrame(columns | quality | outlined, copy=False)
