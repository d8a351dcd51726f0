"""Picks the reader for a file, and reads what the file says of its own geometry."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from defusedxml import ElementTree
from openslide import OpenSlide, OpenSlideError
from tifffile import COMPRESSION, RESUNIT, TiffFile, TiffFileError

from featstore.errors import SlideError
from featstore.slides.discovery import UNREADABLE_SLIDES
from featstore.slides.openslide_reader import OpenSlideReader
from featstore.slides.reader import Reader
from featstore.slides.tiff_reader import Page, TiffReader, truncated

# tifffile logs what it finds wrong with a file. Our errors say it, once, with the file's name.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_UNITS = {RESUNIT.INCH: 25_400.0, RESUNIT.CENTIMETER: 10_000.0}
_OME_UNITS = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}


class Opened(NamedTuple):
    """`mpp` is the file's claim, as x, y, and may be absurd. See `Geometry` for the others."""

    reader: Reader
    mpp: tuple[float, float] | None
    bounds_origin: tuple[int, int] = (0, 0)
    center_offset_nm: tuple[float, float] | None = None


def open_file(path: Path) -> Opened:
    with path.open("rb") as file:
        start = file.read(4)
    if path.suffix.lower() in UNREADABLE_SLIDES:  # a .vsi is a TIFF, but of overviews only
        raise SlideError(f"{path.suffix} slides cannot be read. Export it as an OME-TIFF.")
    vendor = OpenSlide.detect_format(path)
    try:
        if start in _TIFF_STARTS and vendor in (None, "generic-tiff"):
            return _open_tiff(path)
        if vendor is not None:
            return _open_scan(path, vendor)
    except (OpenSlideError, TiffFileError) as error:
        raise SlideError(
            "The file is truncated or corrupt, or a file that belongs to it is missing. "
            "Copy the slide again, with its folder if it has one."
        ) from error
    if not start:
        raise SlideError("The file is empty. Copy it again.")
    if path.suffix.lower() == ".mrxs":
        raise SlideError("Its data folder is missing. Keep the folder of the same name beside it.")
    raise SlideError(
        "It is not a slide in a format that OpenSlide or tifffile reads. "
        "If it is a slide, export it as a pyramidal TIFF or OME-TIFF."
    )


def _open_scan(path: Path, vendor: str) -> Opened:
    handle = OpenSlide(path)
    properties = dict(handle.properties)
    direct = _aperio_tiles(path, handle) if vendor == "aperio" else None
    if direct:
        handle.close()
    x, y = _pair(properties, "openslide.bounds-{}") or (0, 0)
    return Opened(
        direct or OpenSlideReader(path, handle),
        _pair(properties, "openslide.mpp-{}"),
        (int(x), int(y)),
        _pair(properties, "hamamatsu.{}OffsetFromSlideCentre", "XY"),
    )


def _pair(properties: Mapping[str, str], name: str, axes: str = "xy") -> tuple[float, float] | None:
    x, y = (properties.get(name.format(axis)) for axis in axes)
    return (float(x), float(y)) if x and y else None


def _aperio_tiles(path: Path, handle: OpenSlide) -> TiffReader | None:
    """A direct reader, where that gives the same pixels as OpenSlide."""
    with ExitStack() as stack:
        file = stack.enter_context(TiffFile(path))
        tiled = {(p.imagewidth, p.imagelength): p for p in _pages(file)[::-1] if p.is_tiled}
        pages = [tiled[size] for size in handle.level_dimensions]
        # OpenSlide has its own YCbCr conversion for JPEG 2000, and redraws a coarse level's
        # missing tiles from a finer one.
        if any(page.compression == COMPRESSION.APERIO_JP2000_YCBC for page in pages):
            return None
        if not all(all(page.databytecounts) for page in pages[1:]):
            return None
        reader = TiffReader(file, [[page] for page in pages])
        stack.pop_all()
        return reader


def _open_tiff(path: Path) -> Opened:
    with ExitStack() as stack:
        # Without this, an OME-TIFF could send the reader to other files that it names.
        file = stack.enter_context(TiffFile(path, _multifile=False))
        if not file.pages:
            raise truncated()
        index, series = max(enumerate(file.series), key=lambda item: item[1].keyframe.size)
        levels: list[list[Page]] = [list(level.pages) for level in series.levels]
        if any(page is None for pages in levels for page in pages):
            raise SlideError("Some of its planes are in other files. Export it as one RGB file.")
        if len(levels[0]) == 3 and "C" not in series.axes and not file.is_shaped:
            raise SlideError("It holds three separate images. Export one of them as RGB.")
        if len(levels) == 1 and not file.is_ome:
            # tifffile finds a pyramid only where each level is 2, 3 or 4 times smaller.
            levels += [[page] for page in _pages(file) if _is_reduction(page, series.keyframe)]
        levels.sort(key=lambda pages: -pages[0].keyframe.imagewidth)
        mpp = _ome_mpp(file, index) or _tag_mpp(series.keyframe)
        others = (_ome_mpp(file, n) for n in range(len(file.series)) if n != index)
        if mpp and any(other and abs(other[0] / mpp[0] - 1) < 0.01 for other in others):
            raise SlideError("It holds several scanned regions. Export each to a file of its own.")
        opened = Opened(TiffReader(file, levels), mpp)
        stack.pop_all()
        return opened


def _pages(file: TiffFile) -> list[Page]:
    return [page.aspage() for page in file.pages]


def _is_reduction(page: Page, base: Page) -> bool:
    same_shape = abs(page.imagelength - page.imagewidth * base.imagelength / base.imagewidth) < 2
    return page.is_tiled and page.is_reduced and page.imagewidth < base.imagewidth and same_shape


def _ome_mpp(file: TiffFile, image: int) -> tuple[float, float] | None:
    if not file.ome_metadata:
        return None
    pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")[image].attrib
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}", 0))
        * _OME_UNITS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return (x, y or x) if x else None


def _tag_mpp(page: Page) -> tuple[float, float] | None:
    unit = _TIFF_UNITS.get(page.resolutionunit)
    if unit is None or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]
