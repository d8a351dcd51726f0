"""A model's folder. docs/model-format.md describes what is in it."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import safetensors.numpy
import xxhash
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from featstore.errors import FeatstoreError
from featstore.store import FeatureSpace
from featstore.store.documents import digest
from featstore.store.folder import Folder
from featstore.store.space import Frozen, ScaleName
from featstore_heads.evaluation.decision import Decision
from featstore_heads.settings import Settings
from featstore_heads.trainers.interface import Tensors

FORMAT = "featstore-model"
FORMAT_VERSION = 1
MANIFEST = "model.json"
REFERENCE = "reference.safetensors"
ROSTER = "cohort.json"
PROGRESS = "progress"
_OWN_NAMES = {MANIFEST, REFERENCE, ROSTER, "heads", "detectors"} | {
    *("predictions.csv", "repeats.csv", "folds.csv", "metrics.json", "report.html")
}

Document = TypeVar("Document", bound=BaseModel)
FoldName = Annotated[str, Field(pattern=r"^r[0-9]+f[0-9]+$")]


class ModelError(FeatstoreError):
    """A model cannot be read, or written where it was asked for."""


class Manifest(Frozen):
    """All that scoring needs besides the weights. It names no slide or patient."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    written_by: str
    head: str
    settings: Settings
    classes: list[str] = Field(min_length=2)
    positive: str | None
    scales: list[ScaleName] = Field(min_length=1)
    space: FeatureSpace
    region: str
    folds: list[FoldName] = Field(min_length=1)
    detector: bool
    decisions: dict[str, Decision]
    """By region rule: the trained one, and with a detector also `auto` and `tissue`."""
    files: dict[str, str]
    """The checksum of every file that scoring reads."""


class Member(Frozen):
    """A slide of the training stores, and the folds that tested it; none if it was left out."""

    id: str
    fingerprint: str
    patient: str | None
    folds: list[FoldName]


class Roster(Frozen):
    """Who the model has seen, and each fold's decisions, made without its test slides."""

    slides: list[Member]
    decisions: dict[str, dict[FoldName, Decision]]


def weights_name(kind: str, scale: str, fold: str) -> str:
    return f"{kind}/{scale}-{fold}.safetensors"


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def pack_tensors(tensors: Tensors) -> bytes:
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in tensors.items()})


def seal(document: BaseModel) -> bytes:
    """JSON that carries its own checksum."""
    content = document.model_dump(mode="json")
    return json.dumps(content | {"checksum": digest(content)}, indent=1).encode()


def unseal(data: bytes, kind: type[Document]) -> Document:
    """Raises `ValueError` for anything but an unaltered document of this kind."""
    content = json.loads(data)
    if not isinstance(content, dict) or content.pop("checksum", None) != digest(content):
        raise ValueError("the checksum does not match")
    return kind.model_validate(content)


def _claims(data: bytes | None) -> dict[str, Any] | None:
    """What a manifest says, unchecked, or `None` if the file is not one."""
    try:
        content = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("format") == FORMAT else None


class Model:
    """Reads a model's files on demand, and refuses any that fail their checksum."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._files = Folder(Path(location).expanduser())
        self.name = self._files.name
        data = self._files.read(MANIFEST)
        if data is None:
            raise ModelError(
                f"There is no model at {self.name}. Give the folder that `featstore train --out` "
                "wrote, before the stores."
            )
        version = (_claims(data) or {}).get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ModelError(
                f"{self.name} has model format version {version}, and this release reads up to "
                f"version {FORMAT_VERSION}. Upgrade featstore to use it."
            )
        try:
            self.manifest = unseal(data, Manifest)
        except (ValueError, RecursionError) as error:
            raise self._damaged(MANIFEST) from error

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self._read(name))
        except safetensors.SafetensorError as error:
            raise self._damaged(name) from error

    @cached_property
    def reference(self) -> dict[str, np.ndarray]:
        return self.tensors(REFERENCE)

    @property
    def probe(self) -> dict[str, np.ndarray]:
        named = ((scale, f"probe/{scale}") for scale in self.manifest.scales)
        return {scale: self.reference[name] for scale, name in named if name in self.reference}

    @cached_property
    def roster(self) -> Roster:
        """Empty for a model that was shared without it."""
        if ROSTER not in self.manifest.files:
            return Roster(slides=[], decisions={})
        try:
            return unseal(self._read(ROSTER), Roster)
        except (ValueError, RecursionError) as error:
            raise self._damaged(ROSTER) from error

    def _read(self, name: str) -> bytes:
        data = self._files.read(name)
        if data is None or checksum(data) != self.manifest.files.get(name):
            raise self._damaged(name)
        return data

    def _damaged(self, name: str) -> ModelError:
        return ModelError(
            f"The model {self.name} is damaged: {name} is missing or altered. Copy the model again "
            "from its source, or train it again."
        )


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
        if taken and _claims(Folder(self.out).read(MANIFEST)) is None:
            raise ModelError(
                f"{self.name} exists and is not a featstore model, so it is left as it is. "
                "Give --out a new folder."
            )

    @contextmanager
    def open(self, job: str | None) -> Iterator[None]:
        """Keeps what an earlier run of the same `job` finished. `None` never resumes."""
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._work / "lock").acquire(blocking=False)
        except Timeout:
            raise ModelError(
                f"Another run is writing {self.name}. Wait for it, or give another --out."
            ) from None
        with lock:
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
