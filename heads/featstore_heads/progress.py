"""Says how long a run will take."""

import time

from featstore.text import duration
from featstore_heads.settings import Log

_FIRST_AFTER = 5.0
_THEN_EVERY = 30.0


class Clock:
    """Follows `total` like pieces of work. A short run says nothing."""

    def __init__(self, total: int, noun: str, log: Log) -> None:
        self._total = total
        self._noun = noun
        self._log = log
        self._start = time.monotonic()
        self._next = _FIRST_AFTER
        self._done = 0

    def within(self, fraction: float) -> None:
        """This much of the current piece is done."""
        elapsed, done = time.monotonic() - self._start, self._done + fraction
        if elapsed >= self._next and 0 < done < self._total:
            left = duration(elapsed * (self._total - done) / done)
            self._log(f"{self._done:,} of {self._total:,} {self._noun} done, about {left} left.")
            self._next = elapsed + _THEN_EVERY

    def advance(self) -> None:
        self._done += 1
        self.within(0)
