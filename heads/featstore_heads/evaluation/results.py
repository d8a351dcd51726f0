"""The results of a cross-validation or an external validation, as one record."""

from typing import Any

from pydantic import Field, SerializeAsAny, SerializerFunctionWrapHandler, model_serializer

from featstore.validated import Frozen
from featstore_heads.evaluation.confounders import Confounder
from featstore_heads.evaluation.intervals import Difference, Estimate
from featstore_heads.evaluation.summary import Metrics, Table


class Detection(Frozen):
    """The ensemble's measure by region rule and level, on the `slides` that have all their tissue.

    `detector_auc` and `dice` compare the detector with the outlines, as means over slides.
    """

    slides: int
    measure: str
    by_rule: Table[Estimate]
    detector_auc: float | None
    dice: float

    @model_serializer(mode="wrap")
    def _named_as_its_measure(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = dump(self)
        return {fields.pop("measure"): fields.pop("by_rule")} | fields


class Clinical(Frozen):
    """The task's measure for the `image` alone, the `clinical` columns alone and `both`, by level.

    `differences` are paired, and named as `both - clinical`.
    """

    covariates: list[str]
    models: Table[Estimate]
    differences: Table[Difference]


class Results(Frozen):
    """`fold_slides` counts each test fold's slides by class. `threshold` is for new slides."""

    task: str
    measure: str
    slides: int
    patients: int | None
    classes: list[str]
    positive: str | None
    region: str
    left_out: dict[str, str]
    fold_slides: list[list[int]]
    threshold: float | None
    metrics: SerializeAsAny[Metrics]
    confounders: dict[str, Confounder]
    detection: Detection | None = None
    clinical: Clinical | None = None
    independent: bool = False
    """Whether an external validation rests on the user's word that these are other people."""
    cautions: list[str] = Field(default_factory=list)

    @property
    def estimates(self) -> Table[Estimate]:
        """The task's measure, as means over the test folds."""
        return getattr(self.metrics, self.measure)

    def values(self, name: str) -> Table[float]:
        """A table of `metrics` without its intervals. It is empty if the task has no such table."""
        return {
            column: {level: estimate.value for level, estimate in levels.items()}
            for column, levels in getattr(self.metrics, name, {}).items()
        }

    @property
    def auc(self) -> Table[float]:
        """Means over the test folds, by feature set or ensemble and then by level."""
        return self.values("auc")

    @property
    def pooled_auc(self) -> Table[float]:
        """Of all test folds ranked together. Empty for an external validation."""
        return self.values("pooled_auc")

    @property
    def levels(self) -> list[str]:
        """Those worth showing: by patient says nothing new if each patient has one slide."""
        levels = list(next(iter(self.estimates.values())))
        return levels if self.patients and self.patients < self.slides else levels[:-1]

    def to_json(self) -> dict[str, Any]:
        names = (self.measure, f"pooled_{self.measure}")
        headline = {name: self.values(name) for name in names if hasattr(self.metrics, name)}
        return {"slides": self.slides} | headline | self.model_dump(mode="json")
