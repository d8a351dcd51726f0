"""The files of `score`: which earlier ones it may replace, and how the new ones appear."""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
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
from featstore_heads.scoring.heatmaps import Figures, heatmaps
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
_FIGURES = ("sets/{}.png", "galleries/slides/{}.png")
_COHORT_GALLERY = "galleries/cohort.png"
_WRITERS = 4


@dataclass(frozen=True)
class ScoreFiles:
    scores: Path
    locations: Path | None = None
    heatmaps: Path | None = None
    figures: Figures | None = field(default=None, kw_only=True)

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
            keys = list(map(slide_key, slides))
            for key in keys:
                for suffix, kind in _HEATMAPS.items():
                    kind.check(self.heatmaps / f"{key}.{suffix}", "--heatmaps")
            names = list(_figure_names(keys)) if self.figures else []
            for folder in {(self.heatmaps / name).parent for name in names}:
                check_folder(folder, "--heatmaps")
            for name in names:
                heatmap.SHEET.check(self.heatmaps / name, "--heatmaps")
        elif self.figures:
            raise SettingsError("--slides is for large heatmaps, so it needs --heatmaps.")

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
                sheet = locations.picture(slide, scored, task)
                pages = {"{}.png": sheet}
                if self.figures and (drawn := self.figures.of_slide(slide, heatmaps(scored, task))):
                    pages = {"{}.png": drawn[0], _FIGURES[0]: sheet, _FIGURES[1]: drawn[1]}
                squares = locations.geojson(slide, scored, task)

                def write() -> None:
                    for name, page in pages.items():
                        batch.write(name.format(key), heatmap.png(page))
                    batch.write(f"{key}.geojson", squares)

                pending.append(pool.submit(write))
                if len(pending) > _WRITERS:
                    pending.popleft().result()

            yield add
            for writing in pending:
                writing.result()
            if self.figures and (gallery := self.figures.of_cohort()):
                batch.write(_COHORT_GALLERY, heatmap.png(gallery))
            keys = {slide_key(slide) for slide in (*slides, *self._earlier_slides())}
            batch.remove(_figure_names(keys), heatmap.SHEET)
            for suffix, kind in _HEATMAPS.items():
                batch.remove((f"{key}.{suffix}" for key in keys), kind)

    def _earlier_slides(self) -> Iterator[str]:
        with suppress(OSError, ValueError, csv.Error):
            yield from filter(str.strip, (row["slide"] for row in read_csv(self.scores)))


def _figure_names(keys: Iterable[str]) -> Iterator[str]:
    yield _COHORT_GALLERY
    yield from (name.format(key) for key in keys for name in _FIGURES)
