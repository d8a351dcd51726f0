"""A model that timm or transformers builds from data alone, so that it is safe to receive."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from featstore.encoders.checkpoints import require_finite, weights_digest
from featstore.encoders.settings import EncoderSettings
from featstore.encoders.torch_encoder import Built, Model, json_digest
from featstore.errors import FeatstoreError
from featstore.store.space import Pooling
from featstore.units import PatchPixels
from featstore.validated import Frozen

BLUEPRINT = "featstore_model"
"""The key of a packed weights file's metadata that holds its `Blueprint`."""

Library = Literal["timm", "transformers"]


class Blueprint(Frozen):
    """All that is needed besides the tensors."""

    library: Library
    architecture: str
    arguments: dict[str, Any]
    settings: EncoderSettings


@dataclass(frozen=True)
class LibraryModel(Model):
    """`tensors` have the names and values of the model's file, which no library release changes."""

    library: ClassVar[Library]
    architecture: str
    arguments: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    @abstractmethod
    def from_config(
        cls, config: dict[str, Any], architecture: str | None, arguments: dict[str, Any]
    ) -> Self:
        """From a repository's config.json, with the catalogue's corrections."""

    @abstractmethod
    def skeleton(self, side: PatchPixels) -> nn.Module:
        """The library's model on the meta device. It proves the configuration, without weights."""

    @abstractmethod
    def without_head(self, tensors: dict[str, Tensor], side: PatchPixels) -> dict[str, Tensor]:
        """Those of a file's tensors that the features depend on."""

    @abstractmethod
    def pooled(self, side: PatchPixels, pooling: Pooling | None) -> tuple[nn.Module, Pooling]:
        """The model with its weights, ending in this pooling or in its usual one."""

    def with_tensors(self, tensors: dict[str, Tensor], side: PatchPixels, name: str) -> Self:
        own = self.without_head(tensors, side)
        require_finite(own, name)
        # A received configuration must not make us allocate far more than its file holds.
        declared = sum(parameter.numel() for parameter in self.skeleton(side).parameters())
        if declared > 2 * sum(map(torch.numel, own.values())) + 2**25:
            raise FeatstoreError(
                f"The encoder {name} has far fewer weights than its configuration needs. "
                "Fetch both again."
            )
        return type(self)(self.architecture, self.arguments, own)

    def build(self, side: PatchPixels, pooling: Pooling | None) -> Built:
        architecture = json_digest([self.library, self.architecture, self.arguments])
        weights = {key: value for key, value in self.tensors.items() if value.is_floating_point()}
        return Built(*self.pooled(side, pooling), architecture, weights_digest(weights))

    def to_bytes(self, name: str, settings: EncoderSettings) -> bytes:
        blueprint = Blueprint(
            library=self.library,
            architecture=self.architecture,
            arguments=self.arguments,
            settings=settings,
        )
        return self._saved({BLUEPRINT: blueprint.model_dump_json()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (type(self), self.architecture, self.arguments, self._saved())

    def _saved(self, metadata: dict[str, str] | None = None) -> bytes:
        # The tensors of a pickled checkpoint may share memory, which safetensors refuses.
        apart = {key: value.contiguous().clone() for key, value in self.tensors.items()}
        return safetensors.torch.save(apart, metadata)


def _received(
    kind: type[LibraryModel], architecture: str, arguments: dict[str, Any], data: bytes
) -> LibraryModel:
    return kind(architecture, arguments, safetensors.torch.load(data))
