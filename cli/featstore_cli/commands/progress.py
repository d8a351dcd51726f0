"""A live bar on a terminal, and plain lines in a log."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import rich.console
import rich.progress

from featstore.text import duration, printable
from featstore_cli.commands.output import count, say

if TYPE_CHECKING:
    import numpy as np

    from featstore.extract.progress import Progress, SlideOutcome
    from featstore.pretrain import TrainingProgress

_LOG_SECONDS = 15
_BLOCKS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 6


class Bar:
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._logged = time.monotonic()

    def say(self, line: str) -> None:
        self._bar.console.out(printable(line), highlight=False)

    def show(self, fraction: float, text: str) -> None:
        self._bar.update(self._task, total=1, completed=fraction, description=text)
        if self._bar.disable and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            self.say(f"{fraction:.0%}: {text}")


@contextmanager
def progress_bar() -> Iterator[Bar]:
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(
        rich.progress.BarColumn(bar_width=24),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        yield Bar(bar)


class ExtractionLog:
    """Listens to an extraction, and shows it on a bar."""

    def __init__(self, bar: Bar, *, each_slide: bool = True) -> None:
        self._bar, self._each_slide = bar, each_slide

    def __call__(self, now: "Progress") -> None:
        text = f"{now.slides_done}/{now.slides} slides"
        if now.seconds_left is not None:
            text += f", {now.rate:,.0f} embeddings/s, {duration(now.seconds_left)} left"
        if now.message:
            self._bar.say(now.message)
        if self._each_slide and now.finished and (line := _describe(now.finished)):
            self._bar.say(line if now.finished.error else f"{line} [{text}]")
        self._bar.show(now.fraction, text)


class JsonLog:
    """Listens to an extraction, and writes one JSON object a line to stderr."""

    def __init__(self) -> None:
        self._logged = time.monotonic()

    def __call__(self, now: "Progress") -> None:
        if now.message:
            self.write("message", message=now.message)
        if now.finished:
            self.write("slide", **asdict(now.finished))
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            counts = {k: v for k, v in asdict(now).items() if k not in ("finished", "message")}
            self.write("progress", **counts)

    @staticmethod
    def write(event: str, **fields: object) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        say(json.dumps({"time": now, "event": event, **fields}))


def show_training(bar: Bar, now: "TrainingProgress") -> None:
    loss, accuracy, spread = now.history[-20:].mean(axis=0)
    curves = [_curve(values) for values in now.history.T]
    measures = (
        f"loss {curves[0]} {loss:.2f}, accuracy {curves[1]} {accuracy:.0%}, "
        f"spread {curves[2]} {spread:.2f}"
    )
    if now.step == now.steps:
        bar.say(f"{now.scale}: {measures}, at {now.queries_per_second:,.0f} queries/s.")
    else:
        bar.show(
            now.step / now.steps, f"{now.scale}, {duration(now.seconds_left)} left: {measures}"
        )


def _curve(values: "np.ndarray") -> str:
    """The run so far, in a few characters, from its lowest mean to its highest."""
    width = min(_CURVE_WIDTH, len(values))
    means = values[len(values) % width :].reshape(width, -1).mean(axis=1)
    heights = (means - means.min()) / max(means.max() - means.min(), 1e-9)
    return "".join(_BLOCKS[round(height * (len(_BLOCKS) - 1))] for height in heights.tolist())


def _describe(outcome: "SlideOutcome") -> str | None:
    if outcome.status == "failed":
        return f"Failed: {outcome.error}"
    if outcome.status in ("skipped", "removed") and not (outcome.error or outcome.notes):
        return None
    found = count(outcome.rows, "location") if outcome.rows else "no tissue"
    refused = [f"Its outlines were not stored: {outcome.error}"] if outcome.error else []
    return " ".join([f"{outcome.slide}: {found}.", *outcome.notes, *refused])
