"""Pixels from any format that OpenSlide opens."""

import threading
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError

from featstore.slides.reader import Box, Pixels, on_white, white

_SMALLEST_SEARCH = 256  # px: damage is located this closely


class OpenSlideReader:
    def __init__(self, path: Path, handle: OpenSlide) -> None:
        self.sizes = list(handle.level_dimensions)
        self._path = path
        self._downsamples = handle.level_downsamples
        # One error spoils a handle for good, so each is used by one thread at a time.
        self._idle = [handle]
        self._lock = threading.Lock()

    def read(self, level: int, box: Box) -> Pixels:
        try:
            return Pixels(self._read(level, box), [])
        except OpenSlideError:
            return self._read_around_damage(level, box)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _read(self, level: int, box: Box) -> np.ndarray:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        handle = idle or OpenSlide(self._path)
        # OpenSlide divides a level-0 position by its own downsample, and blurs if a fraction is
        # left. This is the position that leaves the smallest one.
        downsample = self._downsamples[level]
        corner = round(box.left * downsample), round(box.top * downsample)
        try:
            region = handle.read_region(corner, level, box.shape[::-1])
        except OpenSlideError:
            handle.close()
            raise
        with self._lock:
            self._idle.append(handle)
        return on_white(region)

    def _read_around_damage(self, level: int, box: Box) -> Pixels:
        result = Pixels(white(box), [])
        side = max(_SMALLEST_SEARCH, 2 ** (max(box.shape).bit_length() - 2))
        parts = list(box.split(side, side))
        if len(parts) == 1:
            return Pixels(result.rgb, [box])
        for part in parts:
            pixels = self.read(level, part)
            result.rgb[part.within(box)] = pixels.rgb
            result.damage.extend(pixels.damage)
        return result
