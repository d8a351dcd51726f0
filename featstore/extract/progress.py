"""What a job tells its caller, while it runs and at its end."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["extracted", "skipped", "empty", "failed"]


@dataclass(frozen=True)
class Outcome:
    """How one slide ended. `error` may also tell of unusable outlines on an extracted slide."""

    slide: str
    status: Status
    rows: int = 0
    error: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Progress:
    """`seconds_left` is an estimate. `finished` is set when a slide has just ended."""

    slides_done: int
    slides: int
    embeddings: int
    rate: float
    fraction: float
    seconds_left: float | None
    finished: Outcome | None = None


@dataclass
class Summary:
    """The four lists hold slide ids, and each slide is in one. `errors` maps ids to messages."""

    extracted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    unmatched_annotations: list[str] = field(default_factory=list)
    embeddings: int = 0
    seconds: float = 0.0
    device: str = ""
    arithmetic: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every slide, and every annotation file that belongs to one, is in the store."""
        return not self.errors


class Tally:
    """Counts a job's work, from any thread. File sizes stand in for slides not yet surveyed."""

    def __init__(
        self, sizes: Mapping[str, int], scales: int, listener: Callable[[Progress], None] | None
    ) -> None:
        self.summary = Summary()
        self._slides, self._slides_done, self._scales = len(sizes), 0, scales
        self._unseen = dict(sizes)
        self._unseen_bytes, self._seen_bytes = sum(sizes.values()), 0
        self._queued: dict[str, int] = {}
        self._expected = self._encoded = 0
        self._listener = listener
        self._started: float | None = None
        self._lock = threading.Lock()

    def expect(self, slide: str, locations: int) -> None:
        with self._lock:
            self._started = self._started or time.monotonic()
            self._seen_bytes += self._see(slide)
            self._expected += locations * self._scales
            self._queued[slide] = locations * self._scales

    def advance(self, slide: str, embeddings: int) -> None:
        with self._lock:
            self._encoded += embeddings
            if slide in self._queued:
                self._queued[slide] -= embeddings
            self._tell(None)

    def finish(self, outcome: Outcome) -> None:
        with self._lock:
            self._see(outcome.slide)
            self._queued.pop(outcome.slide, None)
            self._slides_done += 1
            getattr(self.summary, outcome.status).append(outcome.slide)
            if outcome.status == "extracted":
                self.summary.embeddings += outcome.rows * self._scales
            if outcome.error:
                self.summary.errors[outcome.slide] = outcome.error
            if outcome.notes:
                self.summary.notes[outcome.slide] = list(outcome.notes)
            self._tell(outcome)

    def _see(self, slide: str) -> int:
        size = self._unseen.pop(slide, 0)
        self._unseen_bytes -= size
        return size

    def _tell(self, finished: Outcome | None) -> None:
        if self._listener is None:
            return
        guessed = self._unseen_bytes * self._expected / max(self._seen_bytes, 1)
        left = sum(self._queued.values()) + guessed
        rate = self._encoded / max(time.monotonic() - (self._started or 0), 1e-9)
        self._listener(
            Progress(
                slides_done=self._slides_done,
                slides=self._slides,
                embeddings=self._encoded,
                rate=rate,
                fraction=self._encoded / max(self._encoded + left, 1),
                seconds_left=left / rate if rate else None,
                finished=finished,
            )
        )
