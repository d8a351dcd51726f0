"""Picks the reader for a file, and reads what OpenSlide knows of its geometry."""

import logging
from collections.abc import Mapping
from pathlib import Path

from openslide import OpenSlide, OpenSlideError
from tifffile import TiffFileError

from featstore.errors import SlideError
from featstore.slides import aperio
from featstore.slides.causes import openslide_failure
from featstore.slides.discovery import UNREADABLE_SLIDES
from featstore.slides.openslide_reader import OpenSlideReader
from featstore.slides.pictures import open_picture
from featstore.slides.reader import Opened, positive_number
from featstore.slides.tiff_files import TIFF_STARTS, open_tiff
from featstore.tables.slide_ids import PICTURE_EXTENSIONS

# tifffile logs what it finds wrong with a file. Our errors say it, once, with the file's name.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_file(path: Path) -> Opened:
    with path.open("rb") as file:
        start = file.read(4)
    suffix = path.suffix.lower()
    if suffix in UNREADABLE_SLIDES:  # a .vsi is a TIFF, but of overviews only
        raise SlideError(f"{path.suffix} slides cannot be read. Export it as an OME-TIFF.")
    if not start and suffix != ".mrxs":
        raise SlideError("The file is empty. Copy it again.")
    if suffix in PICTURE_EXTENSIONS and start not in TIFF_STARTS:
        return open_picture(path)
    vendor = OpenSlide.detect_format(path)
    try:
        if start in TIFF_STARTS and vendor in (None, "generic-tiff"):
            return open_tiff(path)
        if vendor == "aperio" and (direct := aperio.open_directly(path)):
            return direct
        if vendor is not None:
            return _open_scan(path)
    except TiffFileError as error:
        raise SlideError(
            "Its TIFF structure is broken: the file is truncated or corrupt. Copy it again."
        ) from error
    except OpenSlideError as error:
        raise openslide_failure(path, str(vendor), error) from error
    if suffix == ".mrxs":
        raise SlideError("Its data folder is missing. Keep the folder of the same name beside it.")
    raise SlideError(
        "It is not a slide in a format that OpenSlide or tifffile reads. "
        "If it is a slide, export it as a pyramidal TIFF or OME-TIFF."
    )


def _open_scan(path: Path) -> Opened:
    handle = OpenSlide(path)
    properties = dict(handle.properties)
    x, y = _pair(properties, "openslide.bounds-{}") or (0, 0)
    return Opened(
        OpenSlideReader(path, handle),
        _pair(properties, "openslide.mpp-{}"),
        (int(x), int(y)),
        _pair(properties, "hamamatsu.{}OffsetFromSlideCentre", "XY"),
        positive_number(properties.get("openslide.objective-power")),
        "openslide.icc-size" in properties,
    )


def _pair(properties: Mapping[str, str], name: str, axes: str = "xy") -> tuple[float, float] | None:
    x, y = (properties.get(name.format(axis)) for axis in axes)
    return (float(x), float(y)) if x and y else None
