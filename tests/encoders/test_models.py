"""timm and transformers models, and modules, beside their libraries' own output."""

import json
import pickle
from dataclasses import replace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from torch import nn

from featstore.encoders.catalogue import catalogue
from featstore.encoders.device import pick_device
from featstore.encoders.embedder import Embedder
from featstore.encoders.library_model import BLUEPRINT
from featstore.encoders.loading import load_encoders, own_scale
from featstore.encoders.settings import EncoderSettings
from featstore.errors import FeatstoreError
from tests import oracles, synthetic, tiny_models
from tests.tiny_models import IMAGENET, TINY_HF, rows, scaled, shaken

PATCHES = np.stack([synthetic.tissue(224, 224, seed) for seed in range(2)])
SCALING = {"input_mean": IMAGENET[0], "input_std": IMAGENET[1]}
PROCESSOR = {"image_mean": IMAGENET[0], "image_std": IMAGENET[1]}


def load(choice, trust=False, **overrides):
    settings = EncoderSettings(**overrides)
    return load_encoders(choice, ["20x"], settings, trust_remote_code=trust)["20x"]


def same(encoder, expected, patches=PATCHES):
    np.testing.assert_allclose(rows(encoder, patches), expected.detach(), atol=1e-4)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_vit_gives_its_class_token_and_keeps_registers_out_of_the_mean(tmp_path):
    scaling = (0.6, 0.5, 0.4), (0.1, 0.2, 0.3)
    model, folder = tiny_models.timm_vit(tmp_path / "mine", scaling=scaling, depth=2)
    tokens = model.forward_features(scaled(PATCHES, scaling))
    same(load(folder), tokens[:, 0])
    same(load(folder, pooling="mean"), tokens[:, 3:].mean(1))
    same(load(folder, pooling="cls+mean"), torch.cat([tokens[:, 0], tokens[:, 3:].mean(1)], 1))
    recipe = load(folder).recipe(0.5)
    assert (recipe.encoder, recipe.pooling, recipe.dim, recipe.licence) == (
        "mine",
        "cls",
        24,
        "mit",
    )


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [8, 8, 8, 8]}),
        ("vit_small_patch32_224", tiny_models.TINY_VIT | {"global_pool": "avg"}),
        ("test_efficientnet", {}),
    ],
)
def test_other_timm_models_pool_as_they_are_configured(tmp_path, architecture, arguments):
    model = shaken(timm.create_model(architecture, **arguments))
    folder = tiny_models.save_timm(tmp_path, model, architecture, arguments)
    model.reset_classifier(0)
    expected = model(scaled(PATCHES)).detach()
    assert oracles.cosines(rows(load(folder), PATCHES), expected.numpy()).min() > 1 - 1e-6


def test_transformers_models_take_their_processors_scaling_but_not_its_crop(tmp_path):
    vit, folder = tiny_models.transformers_vit(tmp_path / "vit")
    same(load(folder), vit(scaled(PATCHES, ((0.5,) * 3, (0.25,) * 3))).last_hidden_state[:, 0])

    config = transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4)
    model = shaken(transformers.ConvNextModel(config))
    crop = {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}
    folder = tiny_models.save_transformers(tmp_path / "convnext", model, **PROCESSOR, **crop)
    same(load(folder), model(scaled(PATCHES)).pooler_output)
    with pytest.raises(FeatstoreError, match="no output for --pooling cls"):
        load(folder, pooling="cls")


def test_of_an_image_and_text_model_the_image_side_is_taken(tmp_path):
    small = TINY_HF | {"intermediate_size": 8}
    config = transformers.CLIPConfig(vision_config=small, text_config=small)
    model = shaken(transformers.CLIPModel(config))
    folder = tiny_models.save_transformers(tmp_path, model, **PROCESSOR)
    same(load(folder, pooling="model"), model.vision_model(scaled(PATCHES)).pooler_output)


def test_the_hashes_follow_the_network_and_not_the_way_it_was_saved(tmp_path):
    vit, folder = tiny_models.transformers_vit(tmp_path / "a")
    original = load(folder).recipe(0.5)
    vit.save_pretrained(tmp_path / "b", max_shard_size="100KB")  # without its classifier
    edit(tmp_path / "b/config.json", hidden_dropout_prob=0.1, transformers_version="4.0.0")
    scaling = {"input_mean": 0.5, "input_std": 0.25}
    assert original.differences(load(tmp_path / "b", **scaling).recipe(0.5)) == []

    edit(folder / "config.json", num_attention_heads=4)
    assert [what for what, _ in original.differences(load(folder).recipe(0.5))] == ["architecture"]
    other = load(tiny_models.transformers_vit(tmp_path / "c", seed=1)[1]).recipe(0.5)
    assert [what for what, _ in original.differences(other)] == ["encoder"]


@pytest.mark.parametrize("make", [tiny_models.timm_vit, tiny_models.transformers_vit])
def test_an_encoder_is_the_same_after_a_pickle_and_after_a_pack(tmp_path, make):
    encoder = load(make(tmp_path / "m")[1], pooling="cls+mean", resize_px=128, crop_px=96)
    (tmp_path / "packed.safetensors").write_bytes(encoder.to_bytes())
    for copy in (pickle.loads(pickle.dumps(encoder)), load(tmp_path / "packed.safetensors")):
        assert copy.recipe(0.5).differences(encoder.recipe(0.5)) == []
        np.testing.assert_array_equal(rows(copy, PATCHES), rows(encoder, PATCHES))


@pytest.mark.parametrize("make", [tiny_models.timm_vit, tiny_models.transformers_vit])
@pytest.mark.parametrize("fault", ["missing", "extra", "nan"])
def test_weights_that_do_not_fit_are_refused(tmp_path, make, fault):
    file = make(tmp_path)[1] / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    key = next(key for key in tensors if key.endswith("norm.weight"))
    value = tensors.pop(key)
    changes = {"extra": {key: value, f"{key}2": value.clone()}, "nan": {key: value * torch.nan}}
    save_file(tensors | changes.get(fault, {}), file)
    with pytest.raises(FeatstoreError, match=r"norm\.weight"):
        load(tmp_path)


def test_a_module_is_run_as_a_copy_and_needs_its_scaling():
    module = shaken(nn.Sequential(nn.Conv2d(3, 4, 224), nn.Flatten(), nn.Dropout(0.5))).train()
    with pytest.raises(FeatstoreError, match="--input-mean"):
        load(module)
    encoder = load(module, **SCALING)
    assert module.training and module[0].weight.requires_grad
    same(encoder, module.eval()(scaled(PATCHES)))
    assert load(module.append(nn.ReLU()), **SCALING).recipe(1).differences(encoder.recipe(1))
    with pytest.raises(FeatstoreError, match="never holds code"):
        encoder.to_bytes()


def test_modules_that_differ_only_in_their_code_keep_their_own_rows():
    class Extreme(nn.Module):
        def __init__(self, reduce):
            super().__init__()
            self.reduce = reduce

        def forward(self, images):
            return self.reduce(images, (2, 3))

    encoders = {way.__name__: load(Extreme(way), **SCALING) for way in (torch.amin, torch.amax)}
    pixels = torch.tensor(PATCHES).permute(0, 3, 1, 2).float()
    with Embedder(encoders, pick_device("cpu")) as embedder:
        found = embedder.exactly(dict.fromkeys(encoders, pixels))
    for name, values in found.items():
        np.testing.assert_allclose(values, getattr(scaled(PATCHES), name)((2, 3)), atol=1e-5)


def test_a_module_whose_rows_depend_on_the_batch_is_refused():
    layers = nn.BatchNorm2d(3, track_running_stats=False), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    with pytest.raises(FeatstoreError, match="another vector in another batch"):
        load(nn.Sequential(*layers), **SCALING)


@pytest.mark.parametrize("folder", ["kaiko-s16", catalogue()["kaiko-s16"].hub])
def test_a_folder_named_after_an_entry_is_that_entry(tmp_path, folder):
    model, path = tiny_models.timm_vit(tmp_path / folder)  # its configuration says ImageNet
    encoder = load(path)
    same(encoder, model.forward_features(scaled(PATCHES, ((0.5,) * 3,) * 2))[:, 0])
    assert (encoder.name, own_scale(path)) == ("kaiko-s16", "20x")


def test_resnet50_takes_other_patch_sizes_and_keeps_its_recipe_without_them():
    name = "timm/resnet50.tv_in1k"
    assert load(name, patch_px=224, **SCALING).recipe(1).architecture is None
    encoder, small = load(name, patch_px=65), PATCHES[:, :65, :65]
    assert encoder.normalised
    same(encoder, torch.tensor(oracles.torchvision_embeddings(small)), small)


def test_faster_arithmetic_is_kept_only_where_it_agrees(tmp_path):
    class Cancelling(nn.Module):
        def forward(self, images):
            ones = torch.ones(1, 1)
            return (images.mean((2, 3)).reshape(-1, 1) + 300).mm(ones).float().view(-1, 3) - 300

    encoders = {"vit": load(tiny_models.timm_vit(tmp_path)[1]), "x": load(Cancelling(), **SCALING)}
    device = replace(pick_device("cpu"), fast_types=(torch.bfloat16,))
    with Embedder(encoders, device) as embedder:
        embedder.check(dict.fromkeys(encoders, torch.tensor(PATCHES).permute(0, 3, 1, 2).float()))
    assert [embedder.arithmetic(name) for name in encoders] == ["bfloat16", "float32"]
    half, full = (
        rows(encoders["vit"], PATCHES, dtype) for dtype in (torch.bfloat16, torch.float32)
    )
    assert 0 < np.abs(half - full).max() < 0.1


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `tmp_path` under any name, and notes the files that were asked for."""
    download = Mock(side_effect=lambda _, file: (tmp_path / file).resolve(strict=True))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    return download


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "vit_of_tomorrow"}, "no architecture"),
        ({"architecture": "resnet18", "model_args": {"wings": 2}}, "wings"),
        ({"architecture": "resnet18", "model_args": {"pretrained": True}}, "may not set"),
        ({"model_type": "bert"}, "not a plain image encoder"),
        ({"model_type": "vit"}, "--input-mean"),
        ({"model_type": "vit", "auto_map": {"AutoModel": "own.Model"}}, "--trust-remote-code"),
    ],
)
def test_a_configuration_is_refused_before_the_weights_are_fetched(tmp_path, hub, config, message):
    scaling = {"pretrained_cfg": {"mean": IMAGENET[0], "std": IMAGENET[1]}}
    (tmp_path / "config.json").write_text(json.dumps(config | scaling))
    with pytest.raises(FeatstoreError, match=message):
        load("lab/model")
    assert all(call.args[1].endswith("config.json") for call in hub.call_args_list)


@pytest.mark.parametrize(
    ("name", "failure"),
    [("lab/model", GatedRepoError("401", response=Mock(headers={}))), ("uni", OSError())],
)
def test_a_gated_model_gets_the_steps_to_access(hub, name, failure):
    hub.side_effect = failure
    with pytest.raises(FeatstoreError, match=r"gated.*huggingface\.co/.*hf auth login"):
        load(name)


def test_a_packed_configuration_cannot_name_code_to_fetch(tmp_path):
    encoder = load(tiny_models.transformers_vit(tmp_path / "m")[1])
    blueprint = {"library": "transformers", "architecture": "vit"}
    blueprint["settings"] = SCALING | {"patch_px": 224}
    blueprint["arguments"] = encoder.model.arguments | {"attn_implementation": "lab/kernel"}
    save_file(encoder.model.tensors, tmp_path / "p.safetensors", {BLUEPRINT: json.dumps(blueprint)})
    with pytest.raises(FeatstoreError, match="not a plain image encoder"):
        load(tmp_path / "p.safetensors")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("make", [tiny_models.timm_vit, tiny_models.transformers_vit])
def test_a_gpu_gives_the_cpus_rows_in_float16(tmp_path, make):
    encoder = load(make(tmp_path)[1], pooling="cls+mean", resize_px=256, crop_px=224)
    pixels, found = torch.tensor(PATCHES).permute(0, 3, 1, 2).float().cuda(), []
    with Embedder({"vit": encoder}, pick_device("cuda")) as embedder:
        embedder.check({"vit": pixels})
        embedder.submit("vit", pixels, found.append).result()
    assert embedder.arithmetic("vit") == "float16"
    assert oracles.cosines(found[0], rows(encoder, PATCHES)).min() > 0.999
