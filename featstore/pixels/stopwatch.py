"""How long each stage from slide to store takes."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

STAGES = ("reading", "stain", "encoding", "writing")


class Stopwatch:
    """Seconds per stage, added up over threads."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add({stage: time.perf_counter() - started})

    def add(self, seconds: Mapping[str, float]) -> None:
        with self._lock:
            self._seconds.update(seconds)

    def take(self) -> dict[str, float]:
        """The times so far; the count then starts again."""
        with self._lock:
            return {stage: float(self._seconds.pop(stage, 0)) for stage in STAGES}
