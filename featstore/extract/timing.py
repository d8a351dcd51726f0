"""Where a job's time goes, and what would shorten it."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

STAGES = ("reading", "stain", "encoding", "writing")

_FED = 0.7  # encoders that are busy for this share of the time are the limit
_TOO_SHORT = 5.0  # seconds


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


def advice(stages: Mapping[str, float], seconds: float, streams: int, gpu: bool) -> str | None:
    """`seconds` is the time spent on slides, in which `streams` threads could encode."""
    if seconds < _TOO_SHORT or not stages["encoding"]:
        return None
    busy = stages["encoding"] / (seconds * streams)
    if busy >= _FED:
        more = "More GPUs" if gpu else "A GPU, more cores or fewer --scales"
        return f"Encoding is the limit. {more} would help."
    helps = {
        "reading": "Slides on a local disk, more cores, or more --workers would help.",
        "stain": "More cores would help, and --stain vahadane is far quicker than staintools.",
        "writing": "A store on a faster disk or a nearer server would help.",
    }
    stage = max(helps, key=lambda name: stages[name])
    if stages[stage] < 0.4 * (1 - busy) * seconds:
        return "The encoders mostly waited for workers to start, for other jobs or for the CPU."
    return f"The encoders were busy {busy:.0%} of the time; {stage} took longest. {helps[stage]}"
