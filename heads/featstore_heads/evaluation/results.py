"""The results of a cross-validation or an external validation, as one record."""

from typing import Any

from pydantic import Field

from featstore.validated import Frozen
from featstore_heads.evaluation.confounders import Confounder, confounders
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.intervals import Estimate
from featstore_heads.evaluation.summary import LEVELS, Metrics, Tested, summarise
from featstore_heads.labels import Cohort


class Detection(Frozen):
    """The ensemble's AUC by region rule and level, on the `slides` that have all their tissue.

    `detector_auc` and `dice` compare the detector with the outlines, as means over slides.
    """

    slides: int
    auc: dict[str, dict[str, Estimate]]
    detector_auc: float | None
    dice: float


class Results(Frozen):
    """`fold_slides` counts each test fold's slides by class. `threshold` is for new slides."""

    slides: int
    patients: int | None
    classes: list[str]
    positive: str | None
    region: str
    left_out: dict[str, str]
    fold_slides: list[list[int]]
    threshold: float | None
    metrics: Metrics
    confounders: dict[str, Confounder]
    detection: Detection | None = None
    independent: bool = False
    """Whether an external validation rests on the user's word that these are other people."""
    cautions: list[str] = Field(default_factory=list)

    @property
    def auc(self) -> dict[str, dict[str, float]]:
        """Means over the test folds, by feature set or ensemble and then by level."""
        return _values(self.metrics.auc)

    @property
    def pooled_auc(self) -> dict[str, dict[str, float]]:
        """Of all test folds ranked together. Empty for an external validation."""
        return _values(self.metrics.pooled_auc)

    @property
    def levels(self) -> tuple[str, ...]:
        """Those worth showing: by patient says nothing new if each patient has one slide."""
        return LEVELS if self.patients and self.patients < self.slides else LEVELS[:2]

    def to_json(self) -> dict[str, Any]:
        headline = {"slides": self.slides, "auc": self.auc, "pooled_auc": self.pooled_auc}
        return headline | self.model_dump(mode="json")


def _values(table: dict[str, dict[str, Estimate]]) -> dict[str, dict[str, float]]:
    return {
        column: {level: estimate.value for level, estimate in levels.items()}
        for column, levels in table.items()
    }


def evaluate(tested: Tested, cohort: Cohort, region: str, decision: Decision, seed: int) -> Results:
    subjects = {case.subject.id: case.subject for cases in tested for case in cases}.values()
    known = any(subject.patient for subject in subjects)
    labels = [[case.subject.label for case in cases] for cases in tested]
    return Results(
        slides=len(subjects),
        patients=len({subject.cluster for subject in subjects}) if known else None,
        classes=list(cohort.classes),
        positive=cohort.positive,
        region=region,
        left_out=dict(sorted(cohort.left_out.items())),
        fold_slides=[[own.count(k) for k in range(len(cohort.classes))] for own in labels],
        threshold=decision.threshold,
        metrics=summarise(tested, cohort.classes, seed),
        confounders=confounders(tested),
    )
