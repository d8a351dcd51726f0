"""What a record may declare. A checksum shows that a record is unaltered, not that it is sane."""

import math

from featstore.store.records import (
    CENTERS,
    QUALITY,
    QUALITY_COLUMNS,
    ArrayRecord,
    Header,
    SlideRecord,
)
from featstore.store.set_names import is_set_name
from featstore.store.space import FeatureSpace

MAX_PICTURE_BYTES = 2**28
MAX_PROBE_ROWS = 1024

_PICTURES = {"mask": (), "thumbnail": (3,)}  # what follows height and width in their shapes


def slide_fault(record: SlideRecord, space: FeatureSpace) -> str | None:
    """Why the slide's arrays cannot be what the record says, if they cannot."""
    wanted: dict[str, tuple[tuple[int, int], str]] = {}
    for grid in (CENTERS, *record.grids) if record.rows else ():
        if grid not in record.arrays and (record.positions or record.grids):
            return f"its record lists no {grid} array"
        rows = record.rows if grid == CENTERS else record.arrays[grid].shape[0]
        wanted[grid] = (rows, 2), "float64"
    wanted[QUALITY] = (record.rows, len(QUALITY_COLUMNS)), "float32"
    for name in space.sets.keys() & record.sets:
        wanted[name] = (wanted[record.grid_of(name)][0][0], space.sets[name].dim), "float16"
    for name, array in record.arrays.items():
        if name in _PICTURES:
            fits = _is_picture(array, _PICTURES[name])
        elif is_set_name(name) and name not in space.sets:
            fits = array.dtype == "float16"  # just added or removed, and never read
        else:
            fits = (array.shape, array.dtype) == wanted.get(name)
        if not fits:
            return f"its record declares {name!r} as {array.dtype} of shape {array.shape}"
    return None


def header_fault(header: Header) -> str | None:
    for name, array in header.probe.items():
        recipe = header.space.sets.get(name)
        fits = recipe and array.shape[1:] == (recipe.dim,) and array.shape[0] <= MAX_PROBE_ROWS
        if not fits or array.dtype != "float32":
            return f"declares a probe at {name} as {array.dtype} of shape {array.shape}"
    return None


def _is_picture(array: ArrayRecord, channels: tuple[int, ...]) -> bool:
    small = math.prod(array.shape) <= MAX_PICTURE_BYTES
    return small and array.dtype == "uint8" and array.shape[2:] == channels
