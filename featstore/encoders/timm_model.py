"""Models of the timm library."""

from typing import Any, Self

import timm
import torch
from timm.layers import SwiGLU, SwiGLUPacked
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from featstore.encoders.library_model import LibraryModel
from featstore.encoders.pooling import pool
from featstore.encoders.settings import EncoderSettings
from featstore.errors import FeatstoreError
from featstore.store.space import Pooling
from featstore.units import PATCH_PX, PatchPixels

_SET_HERE = ("num_classes", "img_size", "dynamic_img_size", "weight_init")
_LOADER_OPTIONS = ("pretrained", "checkpoint", "cache_dir", "device", "dtype")
_STAGE_OPTIONS = ("features_only", "out_indices")


class ConvStem(nn.Module):
    """CTransPath's patch embedding: two strided convolutions, and a pointwise one."""

    def __init__(self, img_size: int, embed_dim: int, **_: object) -> None:
        super().__init__()
        self.grid_size = (img_size // 4,) * 2
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            layers += convolution, nn.BatchNorm2d(outputs), nn.ReLU()
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


_LAYERS = {"SwiGLU": SwiGLU, "SwiGLUPacked": SwiGLUPacked, "ConvStem": ConvStem}
"""Classes that an argument may name."""


class TimmModel(LibraryModel):
    library = "timm"

    @classmethod
    def from_config(
        cls, config: dict[str, Any], architecture: str | None, arguments: dict[str, Any]
    ) -> Self:
        merged = (config.get("model_args") or {}) | arguments
        kept = {key: value for key, value in merged.items() if key not in _SET_HERE}
        return cls(architecture or config["architecture"], kept)

    def skeleton(self, side: PatchPixels) -> nn.Module:
        return self._empty(side, self.arguments)

    def without_head(self, tensors: dict[str, Tensor], side: PatchPixels) -> dict[str, Tensor]:
        whole = {key: value for key, value in self.arguments.items() if key not in _STAGE_OPTIONS}
        headed, bare = (self._empty(side, whole, classes).state_dict() for classes in (2, 0))
        return {key: value for key, value in tensors.items() if key in bare or key not in headed}

    def pooled(self, side: PatchPixels, pooling: Pooling | None) -> tuple[nn.Module, Pooling]:
        source = {"state_dict": dict(self.tensors), "num_classes": 0, "custom_load": False}
        model = self._create(side, self.arguments, pretrained=True, pretrained_cfg_overlay=source)
        pooling = pooling or usual_pooling(model)
        plain = type(model) is VisionTransformer and type(model.blocks[-1]) is Block
        if plain and pooling == "cls":
            model.blocks[-1] = _ClassTokenBlock(model.blocks[-1])
        return PooledTimm(model, pooling), pooling

    def _empty(self, side: PatchPixels, arguments: dict[str, Any], classes: int = 0) -> nn.Module:
        try:
            with torch.device("meta"):
                return self._create(side, arguments, classes)
        except (NotImplementedError, RuntimeError):  # some constructors read a tensor's values
            return self._create(side, arguments, classes)

    def _create(
        self, side: PatchPixels, arguments: dict[str, Any], classes: int = 0, **loading: Any
    ) -> Any:
        if self.architecture not in timm.list_models():
            raise FeatstoreError(
                f"timm {timm.__version__} has no architecture {self.architecture!r}. Upgrade timm."
            )
        if refused := [key for key in arguments if key.startswith(_LOADER_OPTIONS)]:
            raise FeatstoreError(f"A model's configuration may not set {refused[0]}. Remove it.")
        options = {
            key: _LAYERS.get(value, value) if isinstance(value, str) else value
            for key, value in arguments.items()
            if value is not None
        }
        if timm.get_pretrained_cfg_value(self.architecture, "fixed_input_size"):
            options["img_size"] = side
        return timm.models.model_entrypoint(self.architecture)(
            **options | loading | {"num_classes": classes}
        )


def timm_settings(config: dict[str, Any]) -> EncoderSettings:
    """The input size and scaling that a config.json, or a model's `pretrained_cfg`, gives."""
    own = config.get("pretrained_cfg", config)
    size = (config.get("model_args") or {}).get("img_size") or own.get("input_size") or PATCH_PX
    side = size if isinstance(size, int) else size[-1]
    if "dinov2" in config.get("architecture", "") and side == 518:  # its largest, not its usual
        side = PATCH_PX
    return EncoderSettings(
        patch_px=PatchPixels(side), input_mean=own.get("mean"), input_std=own.get("std")
    )


def usual_pooling(model: nn.Module) -> Pooling:
    """The class token, unless the model is configured to pool in another way."""
    if not hasattr(model, "forward_head"):
        return "mean"
    by_token = getattr(model, "global_pool", None) in ("token", "")
    unchanged = isinstance(getattr(model, "fc_norm", None), nn.Identity | None)
    return "cls" if _prefix_tokens(model) and by_token and unchanged else "model"


def _prefix_tokens(model: nn.Module) -> int:
    return getattr(model, "num_prefix_tokens", int(getattr(model, "cls_token", None) is not None))


class PooledTimm(nn.Module):
    def __init__(self, model: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.model: Any = model
        self._pooling = pooling

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        if not hasattr(model, "forward_head"):  # made with `features_only`
            features = model(images)[-1]
        elif self._pooling == "model":
            return model.forward_head(model.forward_features(images), pre_logits=True)
        else:
            features = model.forward_features(images)
        if features.ndim == 4 and getattr(model, "output_fmt", None) == "NHWC":
            features = features.permute(0, 3, 1, 2)
        if self._pooling != "mean" and getattr(model, "cls_token", None) is None:
            return pool(features, self._pooling, 0)
        return pool(features, self._pooling, _prefix_tokens(model))


class _ClassTokenBlock(nn.Module):
    """A ViT's last block, whose MLP runs on the only token that is kept."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        first = tokens[:, :1] + block.ls1(block.attn(block.norm1(tokens))[:, :1])
        return first + block.ls2(block.mlp(block.norm2(first)))
