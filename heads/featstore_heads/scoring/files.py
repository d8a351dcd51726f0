"""The files of `score`: which earlier ones it may replace, and how the new ones appear."""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from featstore.errors import SettingsError
from featstore.storage.outputs import (
    Batch,
    OutputKind,
    check_file,
    check_folder,
    table_kind,
    text_kind,
)
from featstore.store import StoredSlide
from featstore.store.layout import slide_key
from featstore.tables.csv_files import read_csv
from featstore_heads import tables
from featstore_heads.report import heatmap
from featstore_heads.scoring import locations
from featstore_heads.scoring.ensemble import Scored
from featstore_heads.settings import PathLike
from featstore_heads.tasks import Task

AddSlide = Callable[[StoredSlide, Scored], None]

_SCORES = table_kind("a table of scores", "slide", "locations", "unlike_training", "in_training")
_LOCATION_TABLES = [
    table_kind("a table of locations", "slide", "row", "x", "y", *scores)
    for scores in (("probability", "class"), ("risk", "of"), ("prediction", "of"))
]
_LOCATIONS = OutputKind(
    "a table of locations", lambda path: any(kind.recognises(path) for kind in _LOCATION_TABLES)
)
_REPORT = text_kind("a validation report", r"default-src 'none'.*<title>External validation")
_HEATMAPS = {"png": heatmap.SHEET, "geojson": locations.GEOJSON}
_WRITERS = 4


@dataclass(frozen=True)
class ScoreFiles:
    scores: Path
    locations: Path | None = None
    heatmaps: Path | None = None

    @classmethod
    def at(cls, out: PathLike, *others: PathLike | None) -> "ScoreFiles":
        return cls(Path(out).expanduser(), *(Path(p).expanduser() if p else None for p in others))

    @property
    def report(self) -> Path:
        return self.scores.with_suffix(".report.html")

    def check(
        self, slides: Iterable[str], inputs: Iterable[PathLike | None] = (), *, report: bool = False
    ) -> None:
        """Refuses to replace an input, or anything that `score` did not write."""
        taken = {Path(path).expanduser().resolve() for path in inputs if path}
        if self.heatmaps:
            taken.add(self.heatmaps.resolve())
        outputs = [(self.scores, "--out", _SCORES)]
        if self.locations:
            outputs.append((self.locations, "--locations", _LOCATIONS))
        if report and not self.scores.is_dir():
            outputs.append((self.report, "--out", _REPORT))
        for path, option, kind in outputs:
            if path.resolve() in taken or path.is_dir():
                raise SettingsError(
                    f"{path} is a folder, or a file that this command already uses. "
                    f"Give {option} the name of a new CSV file."
                )
            taken.add(path.resolve())
            check_file(path, option, kind)
        if self.heatmaps:
            check_folder(self.heatmaps, "--heatmaps")
            for key in map(slide_key, slides):
                for suffix, kind in _HEATMAPS.items():
                    kind.check(self.heatmaps / f"{key}.{suffix}", "--heatmaps")

    @contextmanager
    def open(
        self, slides: Iterable[str], task: Task, rows: Sequence[tables.Row]
    ) -> Iterator[AddSlide]:
        """Yields the function that takes each scored slide. The block fills `rows`, the scores.

        All files appear when it ends, and none if it fails. The earlier run's report goes then, as
        do the earlier heatmaps of `slides` and of the slides in the earlier table.
        """
        with ExitStack() as files:
            scores = files.enter_context(tables.whole_file(self.scores))  # so it is put there last
            table = (
                files.enter_context(tables.whole_file(self.locations)) if self.locations else None
            )
            add_heatmap = files.enter_context(self._heatmap_writer(slides, task))

            def add(slide: StoredSlide, scored: Scored) -> None:
                add_heatmap(slide, scored)
                if table:
                    own = locations.location_rows(slide, scored.outcome, task)
                    tables.append_rows(table, own, header=not rows)

            yield add
            tables.append_rows(scores, rows, header=True)
            for file in filter(None, (table, scores)):
                file.flush()  # a full disk must show before any file is replaced
        if _REPORT.recognises(self.report):
            self.report.unlink()

    @contextmanager
    def _heatmap_writer(self, slides: Iterable[str], task: Task) -> Iterator[AddSlide]:
        """Compressing a PNG takes longer than scoring its slide, so other threads do that."""
        if self.heatmaps is None:
            yield lambda slide, scored: None
            return
        batch, pending = Batch(self.heatmaps), deque[Future[None]]()
        with batch.open(), ThreadPoolExecutor(_WRITERS) as pool:

            def add(slide: StoredSlide, scored: Scored) -> None:
                if not slide.has_positions:
                    return
                key = slide_key(slide.id)
                page = locations.picture(slide, scored, task)
                squares = locations.geojson(slide, scored, task)

                def write() -> None:
                    batch.write(f"{key}.png", heatmap.png(page))
                    batch.write(f"{key}.geojson", squares)

                pending.append(pool.submit(write))
                if len(pending) > _WRITERS:
                    pending.popleft().result()

            yield add
            for writing in pending:
                writing.result()
            keys = {slide_key(slide) for slide in (*slides, *self._earlier_slides())}
            for suffix, kind in _HEATMAPS.items():
                batch.remove((f"{key}.{suffix}" for key in keys), kind)

    def _earlier_slides(self) -> Iterator[str]:
        with suppress(OSError, ValueError, csv.Error):
            yield from filter(str.strip, (row["slide"] for row in read_csv(self.scores)))
