"""Vision models that the transformers library has built in."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from featstore.encoders.library_model import LibraryModel
from featstore.encoders.pooling import pool
from featstore.encoders.settings import EncoderSettings
from featstore.errors import FeatstoreError
from featstore.store.space import Pooling
from featstore.units import PATCH_PX, PatchPixels

PROCESSOR_FILE = "preprocessor_config.json"

_NO_EFFECT = ("drop", "initializer", "out_features", "out_indices", "stage_names", "model_type")
_TOWER = "vision_model."
_POOLER = "pooler.dense."  # a tanh layer after the class token, which few checkpoints train


class TransformersModel(LibraryModel):
    library = "transformers"

    @classmethod
    def from_config(
        cls, config: dict[str, Any], architecture: str | None, arguments: dict[str, Any]
    ) -> Self:
        """Of an image and text model it takes the image side.

        Only what differs from the defaults is kept, so a copy saved by another release is equal.
        """
        kind = _config_class(architecture or config["model_type"])
        if tower := kind.sub_configs.get("vision_config"):
            kind, config = tower, config.get("vision_config") or {}
        defaults = _options(kind())
        given = _options(kind(**{k: v for k, v in (config | arguments).items() if k in defaults}))
        changed = {key: value for key, value in given.items() if value != defaults.get(key)}
        return cls(kind.model_type, changed)

    def skeleton(self, side: PatchPixels) -> nn.Module:
        config = self._config()
        with torch.device("meta"):
            return _model_class(config)(config)

    def without_head(self, tensors: dict[str, Tensor], side: PatchPixels) -> dict[str, Tensor]:
        prefixes = _TOWER, f"{_model_class(self._config()).base_model_prefix}."
        prefix = next((p for p in prefixes if any(key.startswith(p) for key in tensors)), "")
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        return {key: value for key, value in own.items() if not key.startswith(_POOLER)}

    def pooled(self, side: PatchPixels, pooling: Pooling | None) -> tuple[nn.Module, Pooling]:
        config, names = self._config(), list(self.skeleton(side).state_dict())
        prefix = _TOWER if names[0].startswith(_TOWER) else ""
        options = {"add_pooling_layer": False} if f"{_POOLER}weight" in names else {}
        with quiet():
            model, report = _model_class(config).from_pretrained(
                None,
                config=config,
                state_dict={prefix + key: value for key, value in self.tensors.items()},
                dtype=torch.float32,
                output_loading_info=True,
                **options,
            )
        missing = (k for k in report["missing_keys"] if not k.endswith(("mask_token", "_tracked")))
        if unfit := sorted({*missing, *report["unexpected_keys"]}):
            raise ValueError(f"the tensor {unfit[0]} is in only one of the model and its file")
        pooled = PooledTransformers(model, side, pooling)
        return pooled, pooled.pooling

    def _config(self) -> Any:
        kind = _config_class(self.architecture)
        # Other options can fetch code, as `attn_implementation` does, or further models.
        known = _options(kind()) if not kind.sub_configs else {}
        if not known or self.arguments.keys() - known.keys() or "timm" in self.architecture:
            raise _no_vision_model(self.architecture)
        unmasked = {"mask_ratio": 0.0} if "mask_ratio" in known else {}
        return kind(**self.arguments | unmasked)


def _config_class(model_type: str) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise FeatstoreError(
            f"transformers {transformers.__version__} has no model type {model_type!r}. "
            "Upgrade transformers."
        )
    return transformers.CONFIG_MAPPING[model_type]


def _model_class(config: Any) -> Any:
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(kind, "main_input_name", None) != "pixel_values":
        raise _no_vision_model(config.model_type)
    return kind


def _no_vision_model(model_type: str) -> FeatstoreError:
    return FeatstoreError(
        f"This {model_type} model is not a plain image encoder. Choose one that is, such as "
        "facebook/dinov2-small, or pass its image side to `extract` as a torch.nn.Module."
    )


def _options(config: Any) -> dict[str, Any]:
    """The options of this kind of model that shape its output, as JSON values."""
    common = transformers.PreTrainedConfig().to_dict()
    return {
        key: value
        for key, value in json.loads(config.to_json_string(use_diff=False)).items()
        if key not in common and key[0] != "_" and not any(word in key for word in _NO_EFFECT)
    }


def transformers_settings(config: dict[str, Any], processor: dict[str, Any]) -> EncoderSettings:
    """The input size and scaling that a config.json and its image processor give."""
    size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = size or processor.get("size") or config.get("image_size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    if not isinstance(size, int) or ("dinov2" in config.get("model_type", "") and size == 518):
        size = PATCH_PX
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    white = 255 * (
        processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", 1) else 1
    )
    if mean is not None and std is not None and abs(white - 1) > 1e-6:
        shift = 1 if processor.get("rescale_offset") else 0
        mean = ((torch.tensor(mean).double() + shift) / white).tolist()
        std = (torch.tensor(std).double() / white).tolist()
    return EncoderSettings(patch_px=PatchPixels(size), input_mean=mean, input_std=std)


class PooledTransformers(nn.Module):
    def __init__(self, model: Any, side: PatchPixels, pooling: Pooling | None) -> None:
        super().__init__()
        self.model, config = model, model.config
        names = (name for name, _ in model.named_parameters())
        has_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
        extra = getattr(config, "num_register_tokens", 0) + (config.model_type == "deit")
        self._prefix = 1 + extra if has_token else 0
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        other_size = getattr(config, "image_size", side) != side
        self._options = {"interpolate_pos_encoding": True} if resizes and other_size else {}
        if pooling is None and not has_token:
            own = getattr(self._run(torch.zeros(1, 3, side, side)), "pooler_output", None)
            pooling = "mean" if own is None else "model"
        self.pooling: Pooling = pooling or "cls"

    def forward(self, images: Tensor) -> Tensor:
        output = self._run(images)
        if self.pooling == "model" and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        return pool(output.last_hidden_state, self.pooling, self._prefix)

    def _run(self, images: Tensor) -> Any:
        return self.model(pixel_values=images, **self._options)


@contextmanager
def quiet() -> Iterator[None]:
    """Without the library's progress bars and loading reports."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
