"""A trained model's files, as far as sharing needs them. The heads give them their meaning."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import Field

from featstore.errors import ModelError
from featstore.storage.files import MANIFEST, Files
from featstore.storage.places import Location, files_at
from featstore.store.documents import checksum, digest, refuse_unknown_fields
from featstore.store.records import FileName
from featstore.store.set_names import SetName
from featstore.store.space import FeatureSpace
from featstore.store.store import Store, StoreLike
from featstore.validated import Frozen

FORMAT = "featstore-model"
FORMAT_VERSION = 2
REFERENCE = "reference.safetensors"
ROSTER = "cohort.json"
SKETCHES = "sketches.json"


class Contents(Frozen):
    """The part of a model's manifest that says what it scores and which files are its own."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    space: FeatureSpace
    self_trained: list[SetName] = Field(default_factory=list)
    """The sets whose encoder came from `featstore pretrain`."""
    files: dict[FileName, str]
    """The checksum of every file that scoring reads, and of any encoders that were packed."""


def seal(content: dict[str, Any]) -> bytes:
    """JSON that carries its own checksum."""
    return json.dumps(content | {"checksum": digest(content)}, indent=1).encode()


def unseal(data: bytes) -> dict[str, Any]:
    """Raises `ValueError` or `RecursionError` for anything but an unaltered document."""
    content = json.loads(data)
    if not isinstance(content, dict) or content.pop("checksum", None) != digest(content):
        raise ValueError("the checksum does not match")
    return content


def claims(data: bytes | None) -> dict[str, Any] | None:
    """What a manifest says, unchecked, or `None` if the file is not one."""
    try:
        content = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.get("format") == FORMAT else None


class ModelFiles:
    """Reads a model's files on demand, and refuses any that fail their checksum."""

    def __init__(self, location: Location) -> None:
        self._files: Files = files_at(location)
        self.name, self.location = self._files.name, self._files.location
        data = self._files.read(MANIFEST)
        if data is None:
            raise ModelError(
                f"There is no model at {self.name}. Give the folder that `featstore train --out` "
                "wrote, or its zip, before the stores."
            )
        version = (claims(data) or {}).get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ModelError(
                f"{self.name} has model format version {version}, and this release reads up to "
                f"version {FORMAT_VERSION}. Upgrade featstore to use it."
            )
        try:
            self.document = unseal(data)
            self.contents = Contents.model_validate(self.document)
        except (ValueError, RecursionError) as error:
            refuse_unknown_fields(error, self.name)
            raise self.damaged(MANIFEST) from error

    @property
    def space(self) -> FeatureSpace:
        return self.contents.space

    @property
    def feature_sets(self) -> list[str]:
        return self.space.names

    @property
    def attachments(self) -> list[str]:
        return list(self.contents.files)

    @cached_property
    def reference(self) -> dict[str, np.ndarray]:
        return self.tensors(REFERENCE)

    @property
    def probe(self) -> dict[str, np.ndarray]:
        keys = {name: f"probe/{name}" for name in self.space.sets}
        return {name: self.reference[key] for name, key in keys.items() if key in self.reference}

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self.read(name))
        except (safetensors.SafetensorError, KeyError) as error:  # a type that NumPy lacks
            raise self.damaged(name) from error

    def read(self, name: str) -> bytes:
        data = self._files.read(name) if name in self.contents.files else None
        if data is None or checksum(data) != self.contents.files[name]:
            raise self.damaged(name)
        return data

    def damaged(self, name: str) -> ModelError:
        return ModelError(
            f"The model {self.name} is damaged: {name} is missing or altered. Copy the model again "
            "from its source, or train it again."
        )


def open_store_or_model(location: StoreLike) -> Store | ModelFiles:
    if isinstance(location, Store):
        return location
    files = files_at(location)
    return ModelFiles(location) if files.exists(MANIFEST) else Store(files)
