"""OME-TIFF, ImageJ and generic TIFF files: which pages make the slide, and their metadata."""

from contextlib import ExitStack
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import ElementTree
from tifffile import RESUNIT, TiffFile

from featstore.errors import SlideError
from featstore.slides.reader import Opened, positive_number
from featstore.slides.tiff_reader import Page, TiffReader, truncated

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_TAG_UNITS = {RESUNIT.INCH: 25_400.0, RESUNIT.CENTIMETER: 10_000.0}
_UNITS = {
    # ImageJ writes µ as an escape.
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "\\u03bcm", "um", "micron", "microns"), 1.0),
    **{"micrometer": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25_400.0},
}
_PRIMARIES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}


def open_tiff(path: Path) -> Opened:
    with ExitStack() as stack:
        # Without this, an OME-TIFF could send the reader to other files that it names.
        file = stack.enter_context(TiffFile(path, _multifile=False))
        if not file.pages:
            raise truncated()
        index, series = max(enumerate(file.series), key=lambda item: item[1].keyframe.size)
        base, ome = series.keyframe, _ome(file)
        images = ome.findall(".//{*}Pixels")
        image = images.pop(index) if index < len(images) else Element("Pixels")
        levels: list[list[Page]] = [list(level.pages) for level in series.levels]
        if any(page is None for pages in levels for page in pages):
            raise SlideError("Some of its planes are in other files. Export it as one RGB file.")
        if len(levels[0]) == 3:
            # Without TiffData elements, as libvips writes it, tifffile finds no channel axis.
            channels = image.get("SizeC") == "3" and base.samplesperpixel == 1
            if not (channels or "C" in series.axes or file.is_shaped):
                raise SlideError("It holds three separate images. Export one of them as RGB.")
            order = _rgb_order(image)
            levels = [[pages[at] for at in order] for pages in levels if len(pages) == 3]
        if len(levels) == 1 and not file.is_ome:
            # tifffile finds a pyramid only where each level is 2, 3 or 4 times smaller.
            levels += [[page] for page in all_pages(file) if _is_reduction(page, base)]
        levels.sort(key=lambda pages: -pages[0].keyframe.imagewidth)
        mpp = _ome_mpp(image) or _tag_mpp(file, base)
        others = filter(None, map(_ome_mpp, images))
        if mpp and any(abs(other[0] / mpp[0] - 1) < 0.01 for other in others):
            raise SlideError("It holds several scanned regions. Export each to a file of its own.")
        lenses = {lens.get("NominalMagnification") for lens in ome.findall(".//{*}Objective")}
        opened = Opened(
            TiffReader(file, levels),
            mpp,
            # QuPath opens an OME-TIFF with Bio-Formats, which does not crop.
            (0, 0) if file.is_ome else _first_tile(base),
            objective_power=positive_number(lenses.pop()) if len(lenses) == 1 else None,
            icc_profile=bool(base.iccprofile),
        )
        stack.pop_all()
        return opened


def all_pages(file: TiffFile) -> list[Page]:
    return [page.aspage() for page in file.pages]


def _is_reduction(page: Page, base: Page) -> bool:
    same_shape = abs(page.imagelength - page.imagewidth * base.imagelength / base.imagewidth) < 2
    return page.is_tiled and page.is_reduced and page.imagewidth < base.imagewidth and same_shape


def _first_tile(page: Page) -> tuple[int, int]:
    """Where the tiles that were written begin. OpenSlide gives this as the bounds origin."""
    if not page.is_tiled or all(page.databytecounts) or not any(page.databytecounts):
        return 0, 0
    across = -(-page.imagewidth // page.tilewidth)
    rows, columns = np.divmod(np.flatnonzero(page.databytecounts), across)
    return int(columns.min()) * page.tilewidth, int(rows.min()) * page.tilelength


def _ome(file: TiffFile) -> Element:
    try:
        return ElementTree.fromstring(file.ome_metadata or "<OME/>")
    except (ParseError, ValueError) as error:
        raise SlideError("Its OME metadata is not valid XML. Convert the slide again.") from error


def _rgb_order(image: Element) -> list[int]:
    """The red, green and blue planes, by the channels' colours or else by their names."""
    channels = image.findall("{*}Channel")
    names = [_PRIMARIES.get(channel.get("Name", "").strip().lower()) for channel in channels]
    for primaries in ([_primary(channel.get("Color", "")) for channel in channels], names):
        if len(primaries) == 3 and set(primaries) == {0, 1, 2}:
            return [primaries.index(primary) for primary in range(3)]
    return [0, 1, 2]


def _primary(colour: str) -> int | None:
    """OME writes a colour as RGBA in a signed 32-bit number."""
    rgb = int(colour) >> 8 & 0xFFFFFF if colour.removeprefix("-").isdecimal() else None
    return {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}.get(rgb or 0)


def _ome_mpp(image: Element) -> tuple[float, float] | None:
    x, y = (
        (positive_number(image.get(f"PhysicalSize{axis}")) or 0)
        * _UNITS.get(image.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return (x, y or x) if x else None


def _tag_mpp(file: TiffFile, page: Page) -> tuple[float, float] | None:
    """ImageJ names the unit of the resolution tags in its description."""
    named = str((file.imagej_metadata or {}).get("unit", "")).lower()
    unit = _UNITS.get(named) or _TAG_UNITS.get(page.resolutionunit)
    if unit is None or "XResolution" not in page.tags or not all(page.resolution):
        return None
    return unit / page.resolution[0], unit / page.resolution[1]
