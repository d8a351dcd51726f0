"""Looks at folders again and again, and passes on each slide once its files stand still."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from featstore.errors import FeatstoreError
from featstore.extract.progress import SlideOutcome, Tally
from featstore.pixels.inputs import CLASH_ADVICE, Inputs
from featstore.slides.discovery import SlideSource

_SAMPLES, _SAMPLE_BYTES = 32, 64


@dataclass(frozen=True)
class Arrivals:
    """`resumed` slides were extracted by this watch while their writer had only paused."""

    sources: list[SlideSource]
    resumed: frozenset[str]


class Watch:
    def __init__(self, look: Callable[[], Inputs], settle: float, tally: Tally) -> None:
        self._look, self._settle, self._tally = look, settle, tally
        self._seen: dict[str, tuple[object, float]] = {}  # each slide's state, and since when
        self._handled: dict[str, object] = {}
        self._written: dict[str, tuple[str, list[tuple[Path, int, bytes]]]] = {}
        self._trouble: str | None = None

    def arrivals(self, stop: threading.Event) -> Iterator[Arrivals]:
        """Until `stop` is set. The caller extracts each batch before it asks for the next."""
        pause = 0.0
        while not stop.wait(pause):
            started = time.monotonic()
            ready = self._ready()
            pause = max(min(1, self._settle / 2), 0.05, 4 * (time.monotonic() - started))
            if ready:
                resumed = frozenset(source.id for source in ready if self._resumed(source))
                before = {source.id: _snapshot(source) for source in ready}
                yield Arrivals(ready, resumed)
                for source in ready:
                    outcome = self._tally.outcomes.get(source.id)
                    if outcome and outcome.status in ("extracted", "empty"):
                        self._written[source.id] = before[source.id]
        waiting = {slide for slide, (state, _) in self._seen.items() if self._is_new(slide, state)}
        self._tally.add(dict.fromkeys(waiting - self._tally.outcomes.keys(), 0))

    def _ready(self) -> list[SlideSource]:
        try:
            inputs, self._trouble = self._look(), None
        except (FeatstoreError, OSError) as error:  # a share that is away, or a half-saved table
            if self._trouble != str(error):
                self._tally.tell(f"Still watching, but: {error}")
            self._trouble = str(error)
            return []
        for slide, paths in inputs.clashes.items():
            if self._is_new(slide, paths):
                self._handled[slide] = paths
                reason = f"The id {slide} stands for more than one file: {paths}. {CLASH_ADVICE}"
                self._tally.finish(SlideOutcome(slide, "failed", error=reason))
        now, ready, seen = time.monotonic(), [], {}
        for source in inputs.sources:
            state = _state(source)
            earlier = self._seen.get(source.id)
            seen[source.id] = earlier if earlier and earlier[0] == state else (state, now)
            if self._is_new(source.id, state) and now - seen[source.id][1] >= self._settle:
                self._handled[source.id] = state
                ready.append(source)
        self._seen = seen
        return ready

    def _is_new(self, slide: str, state: object) -> bool:
        return self._handled.get(slide) != state

    def _resumed(self, source: SlideSource) -> bool:
        """Whether the files changed by being written further, rather than by being replaced."""
        if source.id not in self._written:
            return False
        fingerprint, samples = self._written[source.id]
        with suppress(OSError):
            # Zeros may be room that was only reserved.
            kept = all(_read(path, at).startswith(data.rstrip(b"\0")) for path, at, data in samples)
            return kept and fingerprint != source.fingerprint()
        return False


def _state(source: SlideSource) -> object:
    try:
        drawn = source.annotation.stat().st_ctime_ns if source.annotation else None
        return source, source.stamp(), drawn
    except OSError:
        return source


def _snapshot(source: SlideSource) -> tuple[str, list[tuple[Path, int, bytes]]]:
    """The fingerprint, and a little from all over each file but its start."""
    try:
        sizes = [(path, path.stat().st_size) for path in source.files]
        places = [(p, size * n // _SAMPLES) for p, size in sizes for n in range(1, _SAMPLES)]
        return source.fingerprint(), [(path, at, _read(path, at)) for path, at in places]
    except OSError:
        return "", []


def _read(path: Path, at: int) -> bytes:
    with path.open("rb") as file:
        file.seek(at)
        return file.read(_SAMPLE_BYTES)
