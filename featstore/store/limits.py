"""What a record may declare. A checksum shows that a record is unaltered, not that it is sane."""

import math

from featstore.store.records import ArrayRecord, Header, SlideRecord
from featstore.store.space import FeatureSpace

MAX_PICTURE_BYTES = 2**28
MAX_PROBE_ROWS = 1024

_PICTURES = {"mask": (), "thumbnail": (3,)}  # what follows height and width in their shapes


def slide_fault(record: SlideRecord, space: FeatureSpace) -> str | None:
    """Why the slide's arrays cannot be what the record says, if they cannot."""
    rows, wanted = record.rows, {}
    if rows:
        wanted = {name: ((rows, scale.dim), "float16") for name, scale in space.scales.items()}
        wanted["centers"] = (rows, 2), "float64"
    if missing := wanted.keys() - record.arrays.keys():
        return f"its record lists no {min(missing)} array"
    for name, array in record.arrays.items():
        if name in _PICTURES:
            fits = _is_picture(array, _PICTURES[name])
        else:
            fits = (array.shape, array.dtype) == wanted.get(name)
        if not fits:
            return f"its record declares {name!r} as {array.dtype} of shape {array.shape}"
    return None


def header_fault(header: Header) -> str | None:
    for name, array in header.probe.items():
        scale = header.space.scales.get(name)
        fits = scale and array.shape[1:] == (scale.dim,) and array.shape[0] <= MAX_PROBE_ROWS
        if not fits or array.dtype != "float32":
            return f"declares a probe at {name} as {array.dtype} of shape {array.shape}"
    return None


def _is_picture(array: ArrayRecord, channels: tuple[int, ...]) -> bool:
    small = math.prod(array.shape) <= MAX_PICTURE_BYTES
    return small and array.dtype == "uint8" and array.shape[2:] == channels
