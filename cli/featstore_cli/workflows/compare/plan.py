"""The TOML file that describes an experiment."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo

from featstore.encoders.resnet50.weights import DEFAULT_ENCODER
from featstore.errors import FeatstoreError, SettingsError
from featstore.pixels.settings import SCALES
from featstore.pretrain.finetune import FinetuneSettings
from featstore.pretrain.hyperparameters import Hyperparameters, Options
from featstore_heads.data.study import label_source
from featstore_heads.labels import LabelSource
from featstore_heads.settings import SplitBy, as_list, as_texts
from featstore_heads.tasks import Classification, Task, choose_task

Method = Literal["imagenet", "finetune", "start", "mocov1", "mocov2", "neighbor"]

TITLES = {
    "imagenet": "Frozen ImageNet",
    "finetune": "Finetune",
    "start": "Start of pretraining",
    "mocov1": "MoCo v1",
    "mocov2": "MoCo v2",
    "neighbor": "Neighbour MoCo",
}
PRETRAINED = ("start", "mocov1", "mocov2", "neighbor")

_RESERVED = "encoders"


def _beside_plan(path: Path, info: ValidationInfo) -> Path:
    return Path(str(info.context)) / path.expanduser()


def _weights(name: str, info: ValidationInfo) -> str:
    """A file or folder if there is one of that name, and otherwise a name such as `random`."""
    path = _beside_plan(Path(name), info)
    return str(path) if path.exists() else name


File = Annotated[Path, AfterValidator(_beside_plan)]
Files = Annotated[list[File], BeforeValidator(as_list)]
Weights = Annotated[str, AfterValidator(_weights)]
Value = Annotated[str, BeforeValidator(str)]


class Slides(Options):
    slides: Files = Field(default_factory=list)
    manifest: File | None = None
    mpp: float | None = None

    def where(self) -> dict[str, Any]:
        return {"slides": self.slides, "manifest": self.manifest, "mpp": self.mpp}


class Pretrain(Slides, Hyperparameters):
    """The options of `featstore pretrain`."""

    init: Weights | None = None
    exclude: Files = Field(default_factory=list)
    checkpoint_every: float = Field(default=300, ge=0)


class CohortPlan(Slides):
    """The options of `featstore extract` and `featstore train` that belong to one cohort."""

    annotations: File | None = None
    annotation_origin: Literal["bounds", "image"] | None = None
    overlap: float = 0.0
    regions_only: bool = False
    labels: Files = Field(min_length=1)
    target: str | None = None
    task: str | None = None
    time: str | None = None
    event: str | None = None
    sheet: Value | None = None
    slide_table: Files = Field(default_factory=list)
    slide_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    positive: Annotated[list[Value], BeforeValidator(as_list)] = Field(default_factory=list)
    ignore_label: Annotated[list[Value], BeforeValidator(as_list)] = Field(default_factory=list)
    split_by: SplitBy = "patient"
    region: str | None = None
    min_region_fraction: float = Field(default=0.0, ge=0, le=1)

    def for_extract(self) -> dict[str, Any]:
        return self.model_dump(include=_EXTRACTED)

    def for_train(self) -> dict[str, Any]:
        return self.model_dump(exclude=_EXTRACTED)

    @property
    def kind(self) -> Task:
        return choose_task(self.task, as_texts(self.target), self.time, self.event)

    @property
    def label_source(self) -> LabelSource:
        columns = self.slide_column, self.patient_column, self.site_column
        return label_source(
            self.labels,
            self.kind.target,
            self.slide_table,
            columns,
            self.positive,
            self.ignore_label,
            self.sheet,
            self.event,
        )


_EXTRACTED = {*Slides.model_fields, "annotations", "annotation_origin", "overlap", "regions_only"}


class Heads(Options):
    """The options of `featstore train` that all cohorts share."""

    head: Literal["blend", "mlp", "linear", "attention", "ridge"] | None = None
    preset: Literal["paper"] | None = None
    epochs: int | None = Field(default=None, ge=1)
    folds: int = Field(default=5, ge=3)
    repeats: int = Field(default=1, ge=1, le=100)


class Plan(Options):
    """Relative paths start at the file's folder."""

    methods: tuple[Method, ...] = ("imagenet", "finetune", "mocov1", "mocov2", "neighbor")
    scales: str | float | tuple[str | float, ...] = SCALES
    imagenet: Weights = DEFAULT_ENCODER
    stain: str | None = None
    stain_target: File | None = None
    assume_he: bool = False
    device: str = "auto"
    seed: int = Field(default=0, ge=0)
    allow_overlap: bool = False
    pretrain: Pretrain | None = None
    finetune: FinetuneSettings = FinetuneSettings()
    heads: Heads = Heads()
    cohorts: dict[str, CohortPlan] = Field(min_length=1)

    @property
    def pretrained(self) -> list[Method]:
        return [method for method in self.methods if method in PRETRAINED]


def read_plan(path: Path) -> Plan:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        plan = Plan.model_validate(content, context=path.parent)
    except OSError as error:
        raise FeatstoreError(f"Cannot read {path}: {error.strerror}. Check its path.") from error
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, found['loc']))}: "
            + ("there is no such setting" if found["type"] == "extra_forbidden" else found["msg"])
            for found in error.errors()
        )
        raise SettingsError(
            f"In {path}, {'; '.join(problems)}. docs/compare.md lists the settings."
        ) from error
    except ValueError as error:
        raise SettingsError(f"{path} is not a TOML file: {error}. Correct it.") from error
    if problem := _problem(plan):
        raise SettingsError(f"In {path}, {problem}.")
    return plan


def _problem(plan: Plan) -> str | None:
    if len(set(plan.methods)) < max(2, len(plan.methods)):
        return "methods must name two or more, each once"
    if plan.pretrained and plan.pretrain is None:
        return f"{plan.pretrained[0]} needs slides. Add a [pretrain] table with them"
    if plan.pretrain and (shared := {"method", "seed"} & plan.pretrain.model_fields_set):
        return f"[pretrain] cannot set its own {min(shared)}. Set methods and seed at the top"
    if len({name.casefold() for name in plan.cohorts}) < len(plan.cohorts):
        return "two cohorts differ only in letter case. Rename one"
    for name, cohort in plan.cohorts.items():
        if not (cohort.target or cohort.time):
            return f"the cohort {name} needs a target, or for survival a time and an event"
        if "finetune" in plan.methods and not isinstance(cohort.kind, Classification):
            return (
                f"the cohort {name} has no classes for finetune to learn. Leave it out of methods"
            )
        if not re.fullmatch(r"\w[\w -]*", name) or name.casefold() == _RESERVED:
            return (
                f"the cohort name {name!r} cannot name its folder. Use letters, digits, spaces and "
                f"dashes, and not the word {_RESERVED}"
            )
    return None
