"""What a job tells its caller, while it runs and at its end."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from featstore.extract.bottleneck import advice
from featstore.pixels.stopwatch import Stopwatch

Status = Literal["extracted", "skipped", "empty", "failed", "removed"]


@dataclass(frozen=True)
class SlideOutcome:
    """How one slide ended. `error` may also tell of one that was extracted.

    Such a slide has unusable outlines, or is too coarse for some of the feature sets.
    """

    slide: str
    status: Status
    rows: int = 0
    error: str | None = None
    notes: tuple[str, ...] = ()
    arithmetic: Mapping[str, str] = field(default_factory=dict)
    """For each feature set that was written."""
    embeddings: int = 0


@dataclass(frozen=True)
class Progress:
    """`seconds_left` is an estimate. `finished` is set when a slide has just ended."""

    slides_done: int
    slides: int
    embeddings: int
    rate: float
    fraction: float
    seconds_left: float | None
    finished: SlideOutcome | None = None
    message: str | None = None


@dataclass
class Summary:
    """Each slide's id is in one of the first six lists.

    `unfinished` ones were cut off by a stop, and `removed` ones were left out after a `remove`.

    `errors` and `notes` are by slide id. `stages` has seconds, added up over threads.
    """

    extracted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    unmatched_annotations: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    """PNG and JPEG pictures that lie beside slides, and were not read."""
    feature_sets: list[str] = field(default_factory=list)
    missing: dict[str, list[str]] = field(default_factory=dict)
    """For each set of the store that only some slides have, those that lack it."""
    embeddings: int = 0
    seconds: float = 0.0
    devices: list[str] = field(default_factory=list)
    arithmetic: dict[str, str] = field(default_factory=dict)
    """By feature set. Where slides differ in it, each kind is listed."""
    stages: dict[str, float] = field(default_factory=dict)
    advice: str | None = None

    @property
    def ok(self) -> bool:
        """Whether every slide, and every annotation file that belongs to one, is in the store."""
        return not (self.errors or self.unfinished)

    def followed_by(self, later: "Summary") -> "Summary":
        """Of two passes over the same slides. A slide counts under its weightiest outcome."""
        merged: dict[str, Any] = {}
        counted: set[str] = set()
        for status in ("failed", "unfinished", "extracted", "empty", "skipped", "removed"):
            merged[status] = sorted({*getattr(self, status), *getattr(later, status)} - counted)
            counted.update(merged[status])
        for name in ("errors", "notes", "arithmetic"):
            merged[name] = getattr(later, name) | getattr(self, name)
        for name in ("feature_sets", "embeddings", "seconds"):
            merged[name] = getattr(self, name) + getattr(later, name)
        stages = {name: spent + self.stages[name] for name, spent in later.stages.items()}
        return replace(later, stages=stages, **merged)


class Tally:
    """Counts a job's work, from any thread. File sizes stand in for slides not yet surveyed."""

    def __init__(self, listener: Callable[[Progress], None] | None = None) -> None:
        self.outcomes: dict[str, SlideOutcome] = {}
        self.stopwatch = Stopwatch()
        self.workers: dict[str, tuple[str, int]] = {}
        """Each worker's device and encoding threads."""
        self._listener = listener
        self._open: dict[str, int] = {}  # bytes, of slides that are not surveyed yet
        self._queued: dict[str, int] = {}  # embeddings to come, of slides that are
        self._open_bytes = self._seen_bytes = self._expected = self._encoded = 0
        self._worked = 0.0
        self._since: float | None = None
        self._lock = threading.RLock()

    def add(self, sizes: Mapping[str, int]) -> None:
        """Slides to work on, with their sizes. One that had ended before starts afresh."""
        with self._lock:
            for slide, size in sizes.items():
                self.outcomes.pop(slide, None)
                self._see(slide)
                self._open[slide] = size
                self._open_bytes += size

    def start_clock(self) -> None:
        self._since = time.monotonic()

    def stop_clock(self) -> None:
        self._worked, self._since = self._seconds(), None

    def expect(self, slide: str, embeddings: int) -> None:
        with self._lock:
            self._seen_bytes += self._see(slide)
            self._expected += embeddings
            self._queued[slide] = embeddings

    def advance(self, slide: str, embeddings: int) -> None:
        with self._lock:
            self._encoded += embeddings
            if slide in self._queued:
                self._queued[slide] -= embeddings
            self.tell()

    def finish(self, outcome: SlideOutcome) -> None:
        with self._lock:
            self._see(outcome.slide)
            self._queued.pop(outcome.slide, None)
            self.outcomes[outcome.slide] = outcome
            self.tell(finished=outcome)

    def tell(self, message: str | None = None, finished: SlideOutcome | None = None) -> None:
        if self._listener is None:
            return
        with self._lock:
            guessed = self._open_bytes * self._expected / max(self._seen_bytes, 1)
            left = sum(self._queued.values()) + guessed
            rate = self._encoded / max(self._seconds(), 1e-9)
            now = Progress(
                slides_done=len(self.outcomes),
                slides=len(self.outcomes) + len(self._open) + len(self._queued),
                embeddings=self._encoded,
                rate=rate,
                fraction=self._encoded / max(self._encoded + left, 1),
                seconds_left=left / rate if rate else None,
                finished=finished,
                message=message,
            )
            self._listener(now)

    def summary(self) -> Summary:
        result = Summary(unfinished=sorted({*self._open, *self._queued}))
        used = {pair for outcome in self.outcomes.values() for pair in outcome.arithmetic.items()}
        for name, _ in sorted(used):
            result.arithmetic[name] = ", ".join(sorted(how for own, how in used if own == name))
        for slide, outcome in sorted(self.outcomes.items()):
            getattr(result, outcome.status).append(slide)
            if outcome.status == "extracted":
                result.embeddings += outcome.embeddings
            if outcome.error:
                result.errors[slide] = outcome.error
            if outcome.notes:
                result.notes[slide] = list(outcome.notes)
        result.devices = sorted(device for device, _ in self.workers.values())
        result.stages = self.stopwatch.take()
        streams = sum(streams for _, streams in self.workers.values())
        gpu = any(device != "cpu" for device in result.devices)
        result.advice = advice(result.stages, self._seconds(), max(streams, 1), gpu)
        return result

    def _seconds(self) -> float:
        return self._worked + (0 if self._since is None else time.monotonic() - self._since)

    def _see(self, slide: str) -> int:
        size = self._open.pop(slide, 0)
        self._open_bytes -= size
        return size
