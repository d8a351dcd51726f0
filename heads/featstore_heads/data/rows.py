"""Reading one feature set's vectors within a memory budget."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from featstore.errors import SettingsError
from featstore.prefetch import read_ahead
from featstore.resources import allowed_memory
from featstore.store import StoredSlide

GB = 10**9
WORKING_BYTES = 2 * GB
"""The part of the budget that is set aside for the libraries, a network and the allocator."""

_MIN_BLOCK_BYTES = 64 * 2**20
_READERS = 2


def memory_budget(memory: float | str | None) -> int:
    """Bytes, from gigabytes or text such as `"500MB"`. By default, half of what is allowed."""
    if memory is None:
        return allowed_memory() // 2
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([MGT])i?B?)?", str(memory).strip(), re.I)
    if not found or not float(found[1]):
        raise SettingsError(f"--memory {memory} is not a size. Give one such as 4GB.")
    asked = int(float(found[1]) * 1000 ** "BKMGT".index((found[2] or "G").upper()))
    return min(asked, allowed_memory())


def widen(rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Finite (N, D) float16 as float32, exactly. NumPy's own cast is about 20 times slower."""
    wide = np.empty(rows.shape, np.float32) if out is None else out
    step = max(1, 2**17 // rows.shape[1])  # four passes over a piece that stays in cache
    for start in range(0, len(rows), step):
        piece = wide[start : start + step]
        bits = piece.view(np.int32)
        np.copyto(bits, rows[start : start + step].view(np.int16))
        bits <<= 13
        bits &= np.int32(~0x70000000)  # drop the copies of the sign
        piece *= np.float32(2.0**112)  # the difference between the two exponent biases
    return wide


class RowReader:
    """Keeps the slides that fit in the budget, and reads the others again whenever asked."""

    def __init__(self, set_name: str, budget: int) -> None:
        spare = max(0, budget - WORKING_BYTES)
        self.set_name = set_name
        self.block_bytes = max(_MIN_BLOCK_BYTES, spare // 4)
        self._room = spare - self.block_bytes
        self._kept: dict[str, np.ndarray] = {}
        self.summaries: dict[tuple[str, int], np.ndarray] = {}
        """See `Bag.summary`."""

    def holds(self, slide: StoredSlide) -> bool:
        return slide.id in self._kept

    def read(self, slides: Iterable[StoredSlide]) -> Iterator[np.ndarray]:
        """Each slide's (N, D) float16 rows, which must not be changed."""
        slides = list(slides)
        held = [self.holds(slide) for slide in slides]
        missing = (slide for slide, kept in zip(slides, held, strict=True) if not kept)
        fresh = read_ahead(
            lambda slide: slide.features(self.set_name, np.float16), missing, _READERS
        )
        for slide, kept in zip(slides, held, strict=True):
            rows = self._kept[slide.id] if kept else next(fresh)
            # Every pass visits all slides, so keeping the first to arrive beats any eviction.
            if not self.holds(slide) and rows.nbytes <= self._room:
                self._kept[slide.id] = rows
                self._room -= rows.nbytes
            yield rows
