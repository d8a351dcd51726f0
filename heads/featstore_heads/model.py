"""A model's folder. docs/model-format.md describes what is in it."""

import os
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import AliasChoices, BaseModel, Field, model_validator

from featstore.identity.roster import FoldName, Roster, read_roster
from featstore.storage.files import MANIFEST
from featstore.store import models
from featstore.store.models import Contents, ModelFiles
from featstore.store.set_names import SetName
from featstore_heads.evaluation.decision import Decision
from featstore_heads.settings import Settings
from featstore_heads.tasks import TASKS, Classification, Task
from featstore_heads.trainers.interface import Tensors

Document = TypeVar("Document", bound=BaseModel)


class Manifest(Contents):
    """All that scoring needs besides the weights. It names no slide or patient."""

    written_by: str
    head: str
    settings: Settings
    task_name: str = Field(default=Classification.name, alias="task")
    classes: list[str]
    members: dict[str, int] = Field(default_factory=dict)
    """Each label's class, where a class is made of several."""
    positive: str | None
    sets: list[SetName] = Field(min_length=1, validation_alias=AliasChoices("sets", "scales"))
    """Version 1 calls them scales."""
    region: str
    folds: list[FoldName] = Field(min_length=1)
    detector: bool
    decisions: dict[str, Decision]
    """By region rule: the trained one, and with a detector also `auto` and `tissue`."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.task_name not in TASKS:
            raise ValueError("its task is unknown")
        fits = self.region in self.decisions and all(map(self.task.fits, self.decisions.values()))
        fits &= all(0 <= place < len(self.classes) for place in self.members.values())
        if not fits or set(self.sets) != set(self.space.sets):
            raise ValueError("its feature sets, classes and thresholds do not fit together")
        return self

    @property
    def task(self) -> Task:
        return TASKS[self.task_name](self.settings.target, tuple(self.classes), self.members)


def weights_name(kind: str, set_name: str, fold: str) -> str:
    return f"{kind}/{set_name}-{fold}.safetensors"


def pack_tensors(tensors: Tensors) -> bytes:
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in tensors.items()})


def seal(document: BaseModel) -> bytes:
    return models.seal(document.model_dump(mode="json", by_alias=True))


def unseal(data: bytes, kind: type[Document]) -> Document:
    """Raises `ValueError` for anything but an unaltered document of this kind."""
    return kind.model_validate(models.unseal(data))


class Model(ModelFiles):
    """A model in a folder or in a zip."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__(location)
        try:
            self.manifest = Manifest.model_validate(self.document)
        except ValueError as error:
            raise self.damaged(MANIFEST) from error

    @cached_property
    def roster(self) -> Roster:
        return read_roster(self)

    def fold_decision(self, rule: str, fold: str) -> Decision:
        """The threshold and calibration that were fitted without the fold's test slides."""
        try:
            return Decision.model_validate(self.roster.decisions[rule][fold])
        except (KeyError, ValueError) as error:
            raise self.damaged("the list of its training slides") from error
