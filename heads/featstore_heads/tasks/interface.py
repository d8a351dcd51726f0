"""What a task has to provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from featstore_heads.data.folds import Fold
from featstore_heads.data.study import Subject, targets_of
from featstore_heads.evaluation.confounders import confounders
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.measure import Measure
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Metrics, Tested
from featstore_heads.labels import Cohort, LabelledSlide
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import LABEL
from featstore_heads.settings import ENSEMBLE, Settings
from featstore_heads.tables import Row
from featstore_heads.trainers.interface import Head
from featstore_heads.trainers.losses import Loss


@dataclass(frozen=True)
class ColourScale:
    """A heatmap is blue at `low`, white at `centre` and red at `high`."""

    low: float
    centre: float
    high: float
    centre_name: str | None = None

    def fraction(self, values: Any) -> Any:
        """From 0 at `low` to 1 at `high`."""
        return (values - self.low) / (self.high - self.low)

    def text(self, value: float) -> str:
        """With the digits that tell values on this scale apart."""
        digits = max(0, 2 - math.floor(math.log10(self.high - self.low)))
        return f"{round(value, digits) + 0.0:,.{digits}f}".replace("-", "−")

    @property
    def ends(self) -> tuple[str, str]:
        return (
            ("0", "1")
            if (self.low, self.high) == (0, 1)
            else (self.text(self.low), self.text(self.high))
        )


@dataclass(frozen=True)
class Task(ABC):
    """A head gives K outputs for each location, and pools them to K for the slide.

    The task says what they mean. `classes` and `members` are a cohort's, once one is read.
    """

    target: str
    classes: tuple[str, ...] = ()
    members: Mapping[str, int] = field(default_factory=dict)

    name: ClassVar[str]
    heads: ClassVar[tuple[str, ...]]
    """The names of its built-in heads."""
    column: ClassVar[str]
    """The heading of the ensemble's score in tables."""
    plural: ClassVar[str]
    """What the outputs are called."""
    needs: ClassVar[str]
    """What a cohort must have to be measured."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def measure(self) -> Measure: ...

    @property
    def positive(self) -> str | None:
        return None

    # The target

    @abstractmethod
    def read(self, rows: LabelRows, role: str = LABEL) -> Cohort:
        """Each slide's target, from the column with that role."""

    def of(self, cohort: Cohort) -> Self:
        return replace(self, classes=cohort.classes, members=cohort.members)

    @abstractmethod
    def make_folds(self, subjects: Sequence[Subject], ask: Settings) -> list[Fold]:
        """Stratified folds, or a refusal."""

    @abstractmethod
    def fold_problem(self, subjects: Sequence[Subject], folds: Sequence[Fold]) -> str | None:
        """Says where a fold lacks what it takes to train or to be measured."""

    # Training

    @abstractmethod
    def head(self, head: Any = None, preset: str | None = None, epochs: int | None = None) -> Head:
        """The head of that name, with this task's loss and pooling. `None` is the default one."""

    @abstractmethod
    def loss(self, targets: np.ndarray) -> Loss:
        """Of a linear model of these patients."""

    def to_linear(self, outputs: np.ndarray) -> np.ndarray:
        """From (N, K) outputs to the scale on which the loss takes them."""
        return outputs

    def from_linear(self, scores: np.ndarray) -> np.ndarray:
        return scores

    @abstractmethod
    def output_problem(self, outputs: np.ndarray) -> str | None:
        """Says what is wrong with a head's (N, K) outputs."""

    @abstractmethod
    def decide(self, targets: np.ndarray, pooled: np.ndarray) -> Decision:
        """From the targets and (N, K) outputs of validation slides."""

    @abstractmethod
    def fits(self, decision: Decision) -> bool:
        """Whether a saved model's decision is one for this task."""

    # Results

    def can_measure(self, subjects: Iterable[Subject]) -> bool:
        """Whether the patients have what the task `needs`."""
        people = {(s.person, s.label, s.value): s for s in subjects}
        return self.measure.is_defined(targets_of(people.values()))

    @abstractmethod
    def summarise(self, tested: Tested, seed: int) -> Metrics: ...

    def evaluate(
        self, tested: Tested, cohort: Cohort, region: str, decision: Decision, seed: int
    ) -> Results:
        subjects = {case.subject.id: case.subject for cases in tested for case in cases}.values()
        known = any(subject.patient for subject in subjects)
        labels = [[case.subject.label for case in cases] for cases in tested]
        return Results(
            task=self.name,
            measure=self.measure.name,
            slides=len(subjects),
            patients=len({subject.cluster for subject in subjects}) if known else None,
            classes=list(self.classes),
            positive=self.positive,
            region=region,
            left_out=dict(sorted(cohort.left_out.items())),
            fold_slides=[[own.count(k) for k in range(len(self.classes))] for own in labels],
            threshold=decision.threshold,
            metrics=self.summarise(tested, seed),
            confounders=confounders(tested, self.measure, len(self.classes)),
        )

    # Tables and heatmaps. `pooled` is a slide's (K,) outputs.

    def shown(self, pooled: np.ndarray) -> int:
        """The output that stands for the slide."""
        return 0

    @abstractmethod
    def title(self, output: int) -> str:
        """What an output is, as it is written within a sentence."""

    @abstractmethod
    def colour_scale(self, decision: Decision) -> ColourScale: ...

    def score_cells(self, pooled: Mapping[str, np.ndarray], decision: Decision) -> Row:
        """The ensemble's score, each feature set's, and what follows from the first."""
        shown = self.shown(pooled[ENSEMBLE])
        sets = {name: float(own[shown]) for name, own in pooled.items() if name != ENSEMBLE}
        cells = {self.column: float(pooled[ENSEMBLE][shown]), **sets}
        return cells | self.decision_cells(pooled[ENSEMBLE], decision)

    def read_scores(self, row: Mapping[str, str], sets: Iterable[str]) -> dict[str, np.ndarray]:
        """The outputs that `score_cells` wrote, by feature set and ensemble."""
        columns = {name: name for name in sets} | {ENSEMBLE: self.column}
        return {name: np.array([float(row[column])]) for name, column in columns.items()}

    def decision_cells(self, pooled: np.ndarray, decision: Decision) -> Row:
        return {}

    def location_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Any (N,) columns besides the scores, from the (N, K) outputs of locations."""
        return {}

    def location_cells(self, pooled: np.ndarray) -> Row:
        """The cells that all of a slide's locations share, which say what the scores are of."""
        return {"of": self.target}

    @abstractmethod
    def target_cells(self, slide: LabelledSlide | Subject | None) -> Row:
        """The cells are empty for a slide without a target."""

    @abstractmethod
    def read_target(self, row: Mapping[str, str]) -> LabelledSlide:
        """The target that `target_cells` wrote."""
