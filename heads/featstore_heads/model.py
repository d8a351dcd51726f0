"""A model's folder. docs/model-format.md describes what is in it."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, model_validator

from featstore.errors import ModelError
from featstore.store import models
from featstore.store.folder import Folder, sole_writer
from featstore.store.layout import MANIFEST
from featstore.store.models import REFERENCE, ROSTER, Contents, ModelFiles
from featstore.store.space import Frozen, ScaleName
from featstore_heads.evaluation.decision import Decision
from featstore_heads.settings import Settings
from featstore_heads.trainers.interface import Tensors

PROGRESS = "progress"
_OWN_NAMES = {MANIFEST, REFERENCE, ROSTER, "heads", "detectors"} | {
    *("predictions.csv", "repeats.csv", "folds.csv", "metrics.json", "report.html")
}

Document = TypeVar("Document", bound=BaseModel)
FoldName = Annotated[str, Field(pattern=r"^r[0-9]+f[0-9]+$")]


class Manifest(Contents):
    """All that scoring needs besides the weights. It names no slide or patient."""

    written_by: str
    head: str
    settings: Settings
    classes: list[str] = Field(min_length=2)
    positive: str | None
    scales: list[ScaleName] = Field(min_length=1)
    region: str
    folds: list[FoldName] = Field(min_length=1)
    detector: bool
    decisions: dict[str, Decision]
    """By region rule: the trained one, and with a detector also `auto` and `tissue`."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        sizes = {len(part) for d in self.decisions.values() for part in (d.slopes, d.offsets)}
        fits = self.region in self.decisions and sizes == {len(self.classes)}
        if not fits or set(self.scales) != set(self.space.scales):
            raise ValueError("its scales, classes and thresholds do not fit together")
        return self


class Member(Frozen):
    """A slide of the training stores, and the folds that tested it; none if it was left out."""

    id: str
    fingerprint: str
    patient: str | None
    origin: str | None = None
    content: str | None = None
    """Stands for its features at the model's scales."""
    folds: list[FoldName]


class Roster(Frozen):
    """Who the model has seen, and each fold's decisions, made without its test slides."""

    slides: list[Member]
    decisions: dict[str, dict[FoldName, Decision]]


def weights_name(kind: str, scale: str, fold: str) -> str:
    return f"{kind}/{scale}-{fold}.safetensors"


def pack_tensors(tensors: Tensors) -> bytes:
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in tensors.items()})


def seal(document: BaseModel) -> bytes:
    return models.seal(document.model_dump(mode="json"))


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
        """Empty for a model that was packed."""
        if ROSTER not in self.manifest.files:
            return Roster(slides=[], decisions={})
        try:
            return unseal(self.read(ROSTER), Roster)
        except (ValueError, RecursionError) as error:
            raise self.damaged(ROSTER) from error


class Draft:
    """A model in the making, in a hidden folder beside `out`. A killed run leaves it to resume."""

    def __init__(self, out: Path) -> None:
        self.name = str(out)
        self.out = out.expanduser().resolve()
        self._work = self.out.parent / f".{self.out.name}.partial"
        self.root = self._work / "model"
        self.files = Folder(self.root)
        self._check_target()

    def _check_target(self) -> None:
        if self.out in (Path.cwd(), *Path.cwd().parents):
            raise ModelError(f"--out {self.name} holds the current folder. Give a new folder.")
        taken = self.out.exists() and not (self.out.is_dir() and not any(self.out.iterdir()))
        if taken and models.claims(Folder(self.out).read(MANIFEST)) is None:
            raise ModelError(
                f"{self.name} exists and is not a featstore model, so it is left as it is. "
                "Give --out a new folder."
            )

    @contextmanager
    def open(self, job: str | None) -> Iterator[None]:
        """Keeps what an earlier run of the same `job` finished. `None` never resumes."""
        with sole_writer(self.name, self._work / "lock", ModelError):
            self._restore()
            if job is None or self.files.read(f"{PROGRESS}/job") != job.encode():
                self.files.delete("")
                self.files.write({f"{PROGRESS}/job": (job or "").encode()})
            yield
        shutil.rmtree(self._work, ignore_errors=True)

    def commit(self, documents: Mapping[str, bytes]) -> None:
        """Add the last files, and put the model in place. The user's own files in `out` stay."""
        self.files.write(documents)
        self._check_target()
        self.files.delete(PROGRESS)
        if self.out.exists():
            self.out.rename(self._work / "previous")
        self.root.rename(self.out)
        self._restore()

    def _restore(self) -> None:
        """Finish replacing an earlier model, or undo the part of it that a killed run did."""
        previous = self._work / "previous"
        if not previous.exists():
            return
        if not self.out.exists():
            previous.rename(self.out)
            return
        for path in previous.iterdir():
            if path.name not in _OWN_NAMES:
                path.rename(self.out / path.name)
        shutil.rmtree(previous)
