"""The files that a store's slides were extracted from, and pictures of their tissue."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image

from featstore.errors import SlideError
from featstore.pixels.canvas import Canvas
from featstore.slides.discovery import SlideSource, find_slides
from featstore.slides.reader import Box
from featstore.slides.slide import Slide, open_slide
from featstore.store import SlideRecord, StoredSlide

SlideFolders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

PATCH_SIDE = 224
_OPEN_SLIDES = 32


class Originals:
    """Finds slides under some folders by fingerprint, so a file's name does not matter.

    Threads may share it. Only the pyramid of a slide is read, never its label or macro image.
    """

    def __init__(self, folders: SlideFolders) -> None:
        given = [folders] if isinstance(folders, str | os.PathLike) else folders
        self._sources = list(dict.fromkeys(find_slides(given)))
        self._by_id: dict[str, list[SlideSource]] = {}
        for source in self._sources:
            self._by_id.setdefault(source.id, []).append(source)
        self._unread = dict.fromkeys(self._sources)
        self._known: dict[str, SlideSource] = {}
        self._lock = threading.Lock()
        # A slide that drops out is closed by the collector, once no thread reads it any more.
        self._open = lru_cache(_OPEN_SLIDES)(open_slide)

    def find(self, record: SlideRecord) -> SlideSource | None:
        """The slide's file. Files of its name are tried first, and others only if they fail."""
        if record.sampling is None:  # vectors made elsewhere
            return None
        for source in (*self._by_id.get(record.id, ()), *self._sources):
            if record.fingerprint in self._known:
                break
            with self._lock, suppress(OSError):
                if not self._unread:
                    break
                if source in self._unread:
                    del self._unread[source]
                    self._known.setdefault(source.fingerprint(), source)
        return self._known.get(record.fingerprint)

    def open(self, record: SlideRecord) -> Slide | None:
        """At the µm/px that extraction used. `None` if no file is the slide, or it cannot open."""
        with suppress(SlideError, OSError):
            if source := self.find(record):
                mpp = record.level0.mpp[0] if record.level0.mpp_overridden else None
                return self._open(source.path, mpp=mpp)
        return None

    def patch(self, slide: StoredSlide, center: np.ndarray, side_um: float) -> Image.Image | None:
        """The square around a level-0 `center` in the colours of the scan, 224 px across."""
        if (opened := self.open(slide.record)) is None:
            return None
        canvas = Canvas(opened, side_um / PATCH_SIDE)
        corner = center * slide.mpp / canvas.mpp - PATCH_SIDE / 2
        left, top = corner.round().astype(int).tolist()
        return Image.fromarray(canvas.read(Box(left, top, left + PATCH_SIDE, top + PATCH_SIDE)).rgb)
