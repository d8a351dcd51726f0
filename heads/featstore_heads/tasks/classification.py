"""Two classes or more. The outputs are their probabilities."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from featstore.tables.csv_files import by_cell, unescape
from featstore_heads.data.folds import Fold, make_folds, missing_class
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.classification import ClassificationMetrics, summarise
from featstore_heads.evaluation.decision import Decision, fit_decision
from featstore_heads.evaluation.discrimination import Auc
from featstore_heads.evaluation.summary import Tested
from featstore_heads.labels import Cohort, LabelledSlide
from featstore_heads.labels.matching import read_classes
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import LABEL
from featstore_heads.settings import ENSEMBLE, Settings
from featstore_heads.tables import Row
from featstore_heads.tasks.interface import ColourScale, Task
from featstore_heads.trainers import BUILT_IN, choose_head
from featstore_heads.trainers.interface import Head, softmax
from featstore_heads.trainers.losses import CrossEntropy


class Classification(Task):
    name = "classification"
    heads = BUILT_IN
    column = "probability"
    plural = "probabilities"
    needs = "slides of two classes"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def measure(self) -> Auc:
        return Auc(len(self.classes))

    @property
    def positive(self) -> str | None:
        return self.classes[1] if len(self.classes) == 2 else None

    def read(self, rows: LabelRows, role: str = LABEL) -> Cohort:
        return read_classes(rows, role, self.classes, self.members)

    def make_folds(self, subjects: Sequence[Subject], ask: Settings) -> list[Fold]:
        return make_folds(subjects, self.classes, ask)

    def fold_problem(self, subjects: Sequence[Subject], folds: Sequence[Fold]) -> str | None:
        return missing_class(subjects, self.classes, folds)

    def head(self, head: Any = None, preset: str | None = None, epochs: int | None = None) -> Head:
        return choose_head(head, preset, epochs)

    def loss(self, targets: np.ndarray) -> CrossEntropy:
        return CrossEntropy(targets, len(self.classes))

    def to_linear(self, outputs: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(outputs, 1e-12))
        return logs - logs.mean(axis=1, keepdims=True)

    def from_linear(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores)

    def output_problem(self, outputs: np.ndarray) -> str | None:
        valid = (abs(outputs.sum(axis=1) - 1) < 0.01).all()
        return None if valid else "they must be finite and sum to 1 in each row"

    def decide(self, targets: np.ndarray, pooled: np.ndarray) -> Decision:
        return fit_decision(targets, pooled)

    def fits(self, decision: Decision) -> bool:
        return len(decision.slopes) == len(decision.offsets) == len(self.classes) >= 2

    def summarise(self, tested: Tested, seed: int) -> ClassificationMetrics:
        return summarise(tested, self.classes, seed)

    def shown(self, pooled: np.ndarray) -> int:
        """The positive class, or the likeliest of many."""
        return 1 if self.positive else int(pooled.argmax())

    def title(self, output: int) -> str:
        return f"probability of {self.classes[output]}"

    def colour_scale(self, decision: Decision) -> ColourScale:
        if decision.threshold is None:
            return ColourScale(0, 0.5, 1)
        return ColourScale(0, decision.threshold, 1, "the threshold")

    def decision_cells(self, pooled: np.ndarray, decision: Decision) -> Row:
        calibrated = decision.calibrate(pooled)[self.shown(pooled)]
        cells = {"call": self.classes[decision.call(pooled)], "calibrated": float(calibrated)}
        if self.positive:
            return cells | {"threshold": decision.threshold, "positive_class": self.positive}
        return cells | dict(zip(self._class_columns, pooled.tolist(), strict=True))

    def read_scores(self, row: Mapping[str, str], sets: Iterable[str]) -> dict[str, np.ndarray]:
        if not self.positive:  # a table has every class's probability for the ensemble alone
            return {ENSEMBLE: np.array([float(row[name]) for name in self._class_columns])}
        return {name: np.r_[1 - p, p] for name, p in super().read_scores(row, sets).items()}

    def location_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {} if self.positive else dict(zip(self._class_columns, outputs.T, strict=True))

    def location_cells(self, pooled: np.ndarray) -> Row:
        return {"class": self.classes[self.shown(pooled)]}

    def target_cells(self, slide: LabelledSlide | Subject | None) -> Row:
        return {"label": self.classes[slide.label] if slide else None}

    def read_target(self, row: Mapping[str, str]) -> LabelledSlide:
        labels = by_cell({name: label for label, name in enumerate(self.classes)})
        return LabelledSlide(labels[unescape(row["label"])])

    @property
    def _class_columns(self) -> list[str]:
        return [f"probability_{name}" for name in self.classes]
