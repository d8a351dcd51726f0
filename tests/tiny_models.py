"""Shrunken networks with random weights, saved as timm and transformers save theirs."""

import json

import timm
import torch
import transformers
from safetensors.torch import save_file

from featstore.encoders.encoder import Arithmetic

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TINY_VIT = {"embed_dim": 24, "depth": 1, "num_heads": 2}
TINY_HF = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def shaken(model, seed=0):
    """Fresh class tokens and layer scales are near zero, which would hide a wrong layer."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.parameters():
            noise = torch.randn(tensor.shape, generator=generator)
            spread = tensor[0].numel() ** -0.5 if tensor.ndim in (2, 4) else 0.3
            tensor.copy_(spread * noise + (0.5 if tensor.ndim == 1 else 0))
    return model.eval()


def save_timm(folder, model, architecture, arguments, scaling=IMAGENET, side=224):
    folder.mkdir(parents=True, exist_ok=True)
    own = {"mean": scaling[0], "std": scaling[1], "input_size": [3, side, side], "license": "mit"}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": own}
    (folder / "config.json").write_text(json.dumps(config | {"num_classes": model.num_classes}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def timm_vit(folder, seed=0, scaling=IMAGENET, **arguments):
    """A ViT with registers and a classifier, and its folder."""
    arguments = TINY_VIT | {"reg_tokens": 2} | arguments
    model = shaken(timm.create_model("vit_small_patch32_224", num_classes=5, **arguments), seed)
    return model, save_timm(folder, model, "vit_small_patch32_224", arguments, scaling)


def save_transformers(folder, model, **processor):
    model.save_pretrained(folder)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def transformers_vit(folder, seed=0):
    config = transformers.ViTConfig(**TINY_HF, intermediate_size=32, patch_size=32)
    model = shaken(transformers.ViTForImageClassification(config), seed)
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    return model.vit, save_transformers(folder, model, size=224, **scaling)


def scaled(pixels, scaling=IMAGENET):
    """(N, H, W, 3) from 0 to 255, as a model takes them."""
    mean, std = torch.tensor(scaling)[..., None, None]
    return (torch.as_tensor(pixels).permute(0, 3, 1, 2).float() / 255 - mean) / std


def rows(encoder, pixels, dtype=torch.float32):
    network = encoder.network(torch.device("cpu"), Arithmetic(dtype))
    return network(torch.as_tensor(pixels).permute(0, 3, 1, 2).float()).numpy()
