"""Pixels straight from a TIFF's tiles or strips: faster than OpenSlide, and never blurred."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile

from featstore.errors import SlideError
from featstore.slides.reader import WHITE, Box, Pixels

MAX_SEGMENT_PIXELS = 200_000_000
"""The largest compressed tile or strip, since one is decoded whole."""

_TILE_CACHE_BYTES = 32 << 20
_STRIP_CACHE_BYTES = 384 << 20  # strips span the slide, so a whole row of reads shares them
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # "these channels are RGB"

Page = Any  # a tifffile.TiffPage or TiffFrame; a frame's layout is that of its `keyframe`


class TiffReader:
    """Each level is one RGB page, or three pages of one colour each."""

    def __init__(self, file: TiffFile, levels: Sequence[Sequence[Page]]) -> None:
        self._file = file
        self._lock = threading.Lock()
        for pages in levels:
            _check_level(pages, file.filehandle.size)
        self._levels = [_planes(pages) for pages in levels]
        layouts = [pages[0].keyframe for pages in levels]
        self.sizes = [(layout.imagewidth, layout.imagelength) for layout in layouts]
        budget = _TILE_CACHE_BYTES if layouts[0].is_tiled else _STRIP_CACHE_BYTES
        slots = max(len(self._levels[0]), budget // int(np.prod(layouts[0].chunks)))
        self._segment = functools.lru_cache(slots)(self._decode)

    def read(self, level: int, box: Box) -> Pixels:
        result = Pixels(np.empty((*box.shape, 3), np.uint8), [])
        for plane, (page, first, channels) in enumerate(self._levels[level]):
            layout = page.keyframe
            if _is_plain(layout):
                result.rgb[..., channels] = self._read_plain(page, first, box)
                continue
            width, height = _segment_size(layout)
            across = -(-layout.imagewidth // width)
            for column, row, cell in box.cells(width, height):
                part = cell & box
                assert part is not None
                segment = self._segment(level, plane, first + row * across + column)
                if segment is None:
                    result.damage.append(part)
                values = WHITE if segment is None else segment[part.within(cell)]
                result.rgb[(*part.within(box), channels)] = values
        return result

    def close(self) -> None:
        self._segment.cache_clear()
        self._file.close()

    def _bytes(self, offset: int, count: int) -> bytes:
        if hasattr(os, "pread"):  # readers that queue for a lock also queue for Python's
            return os.pread(self._file.filehandle.fileno(), count, offset)
        with self._lock:
            self._file.filehandle.seek(offset)
            return self._file.filehandle.read(count)

    def _read_plain(self, page: Page, first: int, box: Box) -> np.ndarray:
        """Uncompressed rows are read where they lie, as one strip may be the whole slide."""
        layout = page.keyframe
        samples = layout.shaped[-1]
        rows = np.empty((*box.shape, samples), np.uint8)
        for y in range(box.top, box.bottom):
            strip, line = divmod(y, layout.rowsperstrip)
            skip = (line * layout.imagewidth + box.left) * samples
            data = self._bytes(page.dataoffsets[first + strip] + skip, rows[0].size)
            rows[y - box.top] = np.frombuffer(data, np.uint8).reshape(-1, samples)
        return _opaque(rows, layout)

    def _decode(self, level: int, plane: int, index: int) -> np.ndarray | None:
        """A tile or strip as (H, W, channels), or `None` if it is damaged."""
        page = self._levels[level][plane][0]
        layout = page.keyframe
        width, height = _segment_size(layout)
        if not page.databytecounts[index]:  # never scanned
            return np.broadcast_to(np.uint8(WHITE), (height, width, 1))
        data = self._bytes(page.dataoffsets[index], page.databytecounts[index])
        try:
            if layout.compression == COMPRESSION.JPEG and layout.shaped[-1] == 3:
                return _decode_jpeg(data, page, width * height)
            segment = layout.decode(data, index, jpegtables=page.jpegtables)[0]
        except NotImplementedError as error:
            raise SlideError(
                "Its pixels are packed in a way that tifffile does not read. "
                "Save it again as a JPEG pyramid."
            ) from error
        except (ValueError, RuntimeError):  # imagecodecs' errors are RuntimeErrors
            return None
        return _opaque(segment[0], layout)


def _decode_jpeg(data: bytes, page: Page, pixels: int) -> np.ndarray:
    # tifffile's decoder ignores libjpeg's warnings, and so turns a corrupt tile into grey or noise.
    # simplejpeg raises. It needs a whole stream: shared tables, and a mark for RGB as Aperio has.
    mark = _ADOBE_RGB if page.keyframe.photometric == PHOTOMETRIC.RGB else b""
    tables = page.jpegtables[2:-2] if page.jpegtables else b""
    stream = data[:2] + mark + tables + data[2:]
    return simplejpeg.decode_jpeg(stream, buffer=np.empty(pixels * 3, np.uint8), strict=True)


def _opaque(pixels: np.ndarray, layout: Page) -> np.ndarray:
    """Without the extra samples, and on white where one of them is alpha."""
    if pixels.shape[-1] <= 3:
        return pixels
    rgb, alpha = pixels[..., :3], pixels[..., 3:4].astype(np.uint16)
    if EXTRASAMPLE.UNASSALPHA in layout.extrasamples[:1]:
        return ((rgb * alpha + 127) // 255 + (255 - alpha)).astype(np.uint8)
    if EXTRASAMPLE.ASSOCALPHA in layout.extrasamples[:1]:
        return np.minimum(rgb + (255 - alpha), 255).astype(np.uint8)
    return rgb


def _planes(pages: Sequence[Page]) -> list[tuple[Page, int, slice]]:
    """Where the colours are: a page, the index of its first segment, and the channels it fills."""
    first = pages[0].keyframe
    if len(pages) == 3:
        return [(page, 0, slice(c, c + 1)) for c, page in enumerate(pages)]
    if first.planarconfig == PLANARCONFIG.SEPARATE:
        per_plane = len(pages[0].dataoffsets) // first.samplesperpixel
        return [(pages[0], c * per_plane, slice(c, c + 1)) for c in range(3)]
    return [(pages[0], 0, slice(None))]


def _is_plain(layout: Page) -> bool:
    return not layout.is_tiled and layout.compression == COMPRESSION.NONE


def _segment_size(layout: Page) -> tuple[int, int]:
    if layout.is_tiled:
        return layout.tilewidth, layout.tilelength
    return layout.imagewidth, layout.rowsperstrip


def _check_level(pages: Sequence[Page], file_size: int) -> None:
    layout = pages[0].keyframe
    interleaved_jpeg = layout.compression == COMPRESSION.JPEG and layout.shaped[-1] == 3
    colour = (
        layout.photometric == PHOTOMETRIC.RGB
        or (layout.photometric == PHOTOMETRIC.YCBCR and interleaved_jpeg)
        if len(pages) == 1
        else len(pages) == 3 and layout.samplesperpixel == 1
    )
    if not colour or layout.dtype != np.uint8 or layout.imagedepth != 1:
        raise SlideError(
            f"It has {len(pages) * layout.samplesperpixel} channel(s) or plane(s) of "
            f"{layout.bitspersample} bits, as fluorescence, greyscale and stacked images do. "
            "Give a brightfield scan in 8-bit RGB."
        )
    if layout.compression not in TIFF.DECOMPRESSORS:
        raise SlideError("Its compression is not supported. Save it again as a JPEG pyramid.")
    width, height = _segment_size(layout)
    if not _is_plain(layout) and width * height > MAX_SEGMENT_PIXELS:
        raise SlideError(
            f"It is compressed in pieces of {width:,} × {height:,} px, and the limit is "
            f"{MAX_SEGMENT_PIXELS:,} px a piece. Save it again as a tiled TIFF."
        )
    needed = -(-layout.imagewidth // width) * -(-layout.imagelength // height) * layout.shaped[0]
    for page in pages:
        listed = min(len(page.dataoffsets), len(page.databytecounts))
        if listed < needed or np.add(page.dataoffsets, page.databytecounts).max() > file_size:
            raise truncated()


def truncated() -> SlideError:
    return SlideError("The file is truncated: part of its image is missing. Copy it again.")
