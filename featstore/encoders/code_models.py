"""Models that come with code: the caller's own module, a maker's package, or remote code."""

import copy
import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from featstore.encoders.checkpoints import require_finite, weights_digest
from featstore.encoders.hub import Repository
from featstore.encoders.pooling import pool
from featstore.encoders.torch_encoder import Built, Model, json_digest
from featstore.errors import FeatstoreError
from featstore.store.space import Pooling
from featstore.units import PatchPixels


class _CodeModel(Model):
    """Its hashes are of the module as it stands. The probe checks what its code does."""

    brings_code = True

    @abstractmethod
    def load(self, side: PatchPixels) -> nn.Module: ...

    def build(self, side: PatchPixels, pooling: Pooling | None) -> Built:
        module = self.load(side).float().cpu().eval()
        tensors = {k: v for k, v in module.state_dict().items() if isinstance(v, Tensor)}
        require_finite(tensors, type(module).__name__)
        layers = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(module))
        architecture = json_digest([layers, {key: [*v.shape] for key, v in tensors.items()}])
        return Built(*_pooled(module, side, pooling), architecture, weights_digest(tensors))


@dataclass(frozen=True)
class OwnModule(_CodeModel):
    """The caller's module. A copy is run, so that its mode, device and types stay as they are."""

    module: nn.Module

    def load(self, side: PatchPixels) -> nn.Module:
        return copy.deepcopy(self.module)


@dataclass(frozen=True)
class RemoteModel(_CodeModel):
    """Runs the code of a transformers repository. Only `--trust-remote-code` leads here."""

    place: str
    titan: bool = False
    """TITAN is a slide encoder, and holds CONCH v1.5 as its patch encoder."""

    def load(self, side: PatchPixels) -> nn.Module:
        from transformers import AutoModel

        from featstore.encoders.transformers_model import quiet

        with quiet():
            model, report = AutoModel.from_pretrained(
                self.place, trust_remote_code=True, output_loading_info=True
            )
        if self.titan:
            return model.return_conch()[0]
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise ValueError(f"its file lacks the tensor {min(missing)}")
        return model


@dataclass(frozen=True)
class Conch(_CodeModel):
    repository: Repository
    file: str

    def load(self, side: PatchPixels) -> nn.Module:
        try:
            from conch.open_clip_custom import create_model_from_pretrained
        except ImportError as error:
            raise FeatstoreError(
                f"The encoder conch needs its maker's package ({error}). Run: "
                "pip install git+https://github.com/Mahmoodlab/CONCH.git"
            ) from error
        path = str(self.repository.file(self.file))
        model, _ = create_model_from_pretrained("conch_ViT-B-16", path, force_image_size=side)
        # The package leaves a tensor random if the file lacks it.
        stored = self.repository.tensors(self.file)
        found = {key.removeprefix("state_dict.").removeprefix("module.") for key in stored}
        if missing := {f"visual.{key}" for key in model.visual.state_dict()} - found:
            raise ValueError(f"its file lacks the tensor {min(missing)}")
        return _ConchImages(model.visual)


class _ConchImages(nn.Module):
    """What `encode_image(proj_contrast=False, normalize=False)` runs, without the text side."""

    def __init__(self, visual: nn.Module) -> None:
        super().__init__()
        self.visual: Any = visual

    def forward(self, images: Tensor) -> Tensor:
        return self.visual.forward_no_head(images, normalize=False)


def is_timm(module: nn.Module) -> bool:
    return type(module).__module__.startswith("timm.") and hasattr(module, "pretrained_cfg")


def _pooled(
    module: nn.Module, side: PatchPixels, pooling: Pooling | None
) -> tuple[nn.Module, Pooling]:
    if is_timm(module):
        from featstore.encoders.timm_model import PooledTimm, usual_pooling

        pooling = pooling or usual_pooling(module)
        return PooledTimm(module, pooling), pooling
    if getattr(module, "main_input_name", None) == "pixel_values":
        from featstore.encoders.transformers_model import PooledTransformers

        pooled = PooledTransformers(module, side, pooling)
        return pooled, pooled.pooling
    return _PooledOutput(module, pooling or "model"), pooling or "model"


class _PooledOutput(nn.Module):
    """Tokens start with one class token, unless the module has a `num_prefix_tokens`."""

    def __init__(self, model: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.model, self._pooling = model, pooling

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        if self._pooling == "model":
            return output
        return pool(output, self._pooling, getattr(self.model, "num_prefix_tokens", 1))
