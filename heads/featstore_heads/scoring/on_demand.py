"""A model on single slides of one store, with the results that `score` gives, and no files."""

import csv
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featstore.errors import DamagedStoreError, FeatstoreError
from featstore.store import Store, StoredSlide
from featstore.store.compatibility import require_same_features
from featstore.tables.csv_files import read_csv
from featstore.text import capitalised
from featstore_heads.data.sources import gather_slides
from featstore_heads.labels.classes import class_key
from featstore_heads.model import Model
from featstore_heads.scoring.ensemble import Ensemble
from featstore_heads.scoring.heatmaps import Heatmaps, heatmaps
from featstore_heads.scoring.overlap import compare_with_training
from featstore_heads.scoring.region_rule import choose_rule, refusal
from featstore_heads.scoring.rows import choose_rows
from featstore_heads.settings import ENSEMBLE, PathLike
from featstore_heads.tasks.regression import Regression


@dataclass(frozen=True)
class SlideScore:
    """`seen` is `slide` or `patient` if training had it: only folds that tested it then score it.

    With a label, `error` is one minus its probability or the distance from it, and `wrong` says
    whether the `call` is another class.
    """

    score: float
    score_text: str
    call: str | None
    seen: str | None
    error: float | None
    wrong: bool | None


class Scorer:
    """Threads may share it."""

    def __init__(self, model: PathLike, store: Store, region: str | None = None) -> None:
        self.model = Model(model)
        self._store, self._manifest = store, self.model.manifest
        require_same_features(self.model, store, self._manifest.sets)
        self._slides, _ = gather_slides([store], damage={})
        self._rule = choose_rule(self.model, self._slides, region)
        self._ensemble = Ensemble(self.model, None, {})

    @property
    def target(self) -> str:
        """The column of labels to show beside the scores."""
        return self._manifest.settings.event or self._manifest.settings.target

    @property
    def title(self) -> str:
        task = self._manifest.task
        many = task.outputs > 2
        return "Highest class probability" if many else capitalised(task.title(task.outputs - 1))

    def trained_labels(self) -> dict[str, str]:
        return self._predictions("event" if self._manifest.settings.event else "label")

    def trained_sites(self) -> dict[str, str]:
        return self._predictions("site")

    def _predictions(self, column: str) -> dict[str, str]:
        """A column of the model's predictions, for slides that it has under the same id."""
        members = {member.id: member.fingerprint for member in self.model.roster.slides}
        same = {s for s, own in self._slides.items() if members.get(s) == own.record.fingerprint}
        with suppress(OSError, ValueError, KeyError, csv.Error):  # a packed model has none
            rows = read_csv(Path(self.model.location) / "predictions.csv")
            return {
                row["slide"]: row[column] for row in rows if row["slide"] in same and row[column]
            }
        return {}

    def recognise(self, patients: Mapping[str, str], origins: Mapping[str, str]) -> None:
        """Find the slides and patients that training had. This comes before any `score`.

        `patients` may also name those of training slides that are not in the store.
        """
        absent = {slide: own for slide, own in patients.items() if slide not in self._slides}
        _, self._overlaps = compare_with_training(
            self.model, [self._store], self._slides, patients, origins, absent
        )

    def score(self, slide: StoredSlide, label: str | None) -> tuple[SlideScore, Heatmaps]:
        """Raises `FeatstoreError` with the reason if the slide cannot be scored."""
        manifest, task, rule = self._manifest, self._manifest.task, self._rule
        known = self._slides.get(slide.id)
        if known is None or known.record.fingerprint != slide.record.fingerprint:
            raise FeatstoreError(f"Slide {slide.id} is new in the store. Start again to score it.")
        chosen = choose_rows([slide], manifest, rule)
        if chosen.incomplete:
            raise FeatstoreError(f"Not scored, since it has {chosen.incomplete[slide.id]}.")
        if chosen.without_region:
            raise FeatstoreError(refusal(chosen.without_region, manifest, rule))
        if chosen.damaged:
            raise DamagedStoreError(chosen.damaged[slide.id])
        rows, overlap = chosen.rows[slide.id], self._overlaps[slide.id]
        scored = self._ensemble.score(slide, rule, rows, overlap.seen, overlap.folds)
        cells = task.score_cells(scored.outcome.pooled, scored.decision)
        found, call = heatmaps(scored, task), cells.get("call") or cells.get("risk_group")
        error, wrong = self._error(scored.outcome.pooled[ENSEMBLE], call, label)
        text = found.scale.text(found.score)
        return SlideScore(found.score, text, call, scored.seen, error, wrong), found

    def _error(
        self, pooled: np.ndarray, call: str | None, label: str | None
    ) -> tuple[float | None, bool | None]:
        task = self._manifest.task
        if label and isinstance(task, Regression):
            with suppress(ValueError):
                error = abs(float(pooled[0]) - float(label))
                return (error if math.isfinite(error) else None), None
        places = {name: place for place, name in enumerate(task.classes)} | dict(task.members)
        place = {class_key(name): at for name, at in places.items()}.get(class_key(label or ""))
        if task.outputs == 1 or place is None:
            return None, None
        return 1 - float(pooled[place]), task.classes[place] != call
