"""Aperio SVS files whose tiles can be decoded without OpenSlide, focal stacks among them."""

from contextlib import ExitStack, suppress
from pathlib import Path

from tifffile import COMPRESSION, TiffFile

from featstore.errors import SlideError
from featstore.slides.reader import Opened, positive_number
from featstore.slides.tiff_files import all_pages
from featstore.slides.tiff_reader import Page, TiffReader, truncated


def open_directly(path: Path) -> Opened | None:
    """`None` where only OpenSlide gives the right pixels."""
    with ExitStack() as stack:
        file = stack.enter_context(TiffFile(path))
        tiled = [page for page in all_pages(file) if page.is_tiled]
        if not tiled or _lost_pages(file):
            raise truncated()
        planes = [page for page in tiled if page.shape == tiled[0].shape]
        pages = _focused_pyramid(tiled, planes)
        # OpenSlide has its own YCbCr conversion for JPEG 2000. It also redraws the coarse tiles
        # that are missing or lie over a missing one, which Aperio's encoder garbles.
        ycbcr = any(page.compression == COMPRESSION.APERIO_JP2000_YCBC for page in pages)
        gaps = len(pages) > 1 and not all(all(page.databytecounts) for page in pages)
        if (ycbcr or gaps) and len(planes) == 1:
            return None
        if ycbcr:
            raise SlideError(
                "It is a focal stack (z-stack) in YCbCr JPEG 2000, which cannot be read. "
                "Export one plane of it."
            )
        fields = _fields(tiled[0])
        mpp = positive_number(fields.get("MPP"))
        opened = Opened(
            TiffReader(file, [[page] for page in (pages[:1] if gaps else pages)]),
            (mpp, mpp) if mpp else None,
            objective_power=positive_number(fields.get("AppMag")),
            icc_profile=bool(tiled[0].iccprofile),
            focal_planes=len(planes),
        )
        stack.pop_all()
        return opened


def _lost_pages(file: TiffFile) -> bool:
    """tifffile stops quietly at a link to a page that it cannot read."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    return file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize)


def _focused_pyramid(tiled: list[Page], planes: list[Page]) -> list[Page]:
    """The levels of the plane that the scanner focused on, or else of the middle plane."""
    chosen = len(planes) // 2
    with suppress(KeyError, ValueError):
        offsets = [abs(float(_fields(page)["OffsetZ"])) for page in planes]
        chosen = offsets.index(min(offsets))
    sizes = sorted({page.shape for page in tiled}, reverse=True)
    levels = ([page for page in tiled if page.shape == size] for size in sizes)
    # A level that only some planes have cannot be told to be of this one.
    return [pages[chosen] for pages in levels if len(pages) >= len(planes)]


def _fields(page: Page) -> dict[str, str]:
    pairs = (field.partition("=") for field in page.description.split("|")[1:])
    return {name.strip(): value.strip() for name, _, value in pairs}
