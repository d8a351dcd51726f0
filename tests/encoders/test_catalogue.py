"""Each entry beside its maker's loading, transform and pooling, on shrunken random weights."""

import json
import sys
import types
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from click.testing import CliRunner
from PIL import Image
from torch import nn
from torchvision import transforms

from featstore.encoders.catalogue import catalogue, find_entry
from featstore.encoders.loading import load_encoders
from featstore.errors import FeatstoreError
from featstore_cli.commands import main
from tests import synthetic
from tests.tiny_models import IMAGENET, TINY_HF, rows, save_timm, save_transformers, shaken

HALF = (0.5,) * 3, (0.5,) * 3
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
MISLEADING = (0.1,) * 3, (0.9,) * 3

SMALL = {"embed_dim": 24, "depth": 1, "num_heads": 2}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
SCALED = {"init_values": 1e-5}
TOKENS = SCALED | {"global_pool": "", "mlp_ratio": 5.3375, "dynamic_img_size": True}
UNI2 = {"patch_size": 14, "mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True}
GIANT = "vit_giant_patch14_reg4_dinov2"


def whole(output):
    return output


def first(output):
    return output[:, 0]


def with_mean(start):
    return lambda tokens: torch.cat([tokens[:, 0], tokens[:, start:].mean(1)], -1)


# The architecture, what its config.json adds, what the maker's call adds, scaling and pooling.
VITS = {
    "uni": ("vit_large_patch16_224", {}, SCALED | {"dynamic_img_size": True}, IMAGENET, whole),
    "uni2-h": ("vit_giant_patch14_224", {}, UNI2 | SCALED | SWIGLU, IMAGENET, whole),
    "virchow": ("vit_huge_patch14_224", TOKENS, SWIGLU, IMAGENET, with_mean(1)),
    "virchow2": (
        "vit_huge_patch14_224",
        TOKENS | {"reg_tokens": 4},
        SWIGLU,
        IMAGENET,
        with_mean(5),
    ),
    "h-optimus-0": (GIANT, {"img_size": 224}, SCALED, BIOPTIMUS, whole),
    "h-optimus-1": (GIANT, {"img_size": 224}, SCALED, BIOPTIMUS, whole),
    "h0-mini": (
        "vit_base_patch14_reg4_dinov2",
        TOKENS | {"img_size": 224, "mlp_ratio": 5.33334},
        SWIGLU,
        BIOPTIMUS,
        first,
    ),
    "gigapath": (
        "vit_giant_patch14_dinov2",
        {"img_size": 224, "patch_size": 16},
        {},
        IMAGENET,
        whole,
    ),
    "kaiko-l14": ("vit_large_patch14_reg4_dinov2", {}, {"dynamic_img_size": True}, HALF, whole),
}
for patch in (8, 16):
    small, base = (f"vit_{size}_patch{patch}_224" for size in ("small", "base"))
    VITS[f"kaiko-s{patch}"] = small, {}, {}, HALF, whole
    VITS[f"kaiko-b{patch}"] = base, {}, {}, HALF, whole
    VITS[f"lunit-dino-s{patch}"] = small, {}, {}, LUNIT, whole
for size in ("small", "base", "large"):
    for ours, theirs in (("", ""), ("-reg", "reg4_")):
        architecture = f"vit_{size}_patch14_{theirs}dinov2"
        VITS[f"dinov2-{size[0]}{ours}"] = (
            architecture,
            {},
            {"dynamic_img_size": True},
            IMAGENET,
            whole,
        )

HIBOU_CONFIG = {"use_swiglu_ffn": True, "num_register_tokens": 4, "patch_size": 14}
TRANSFORMERS = {
    "phikon": ("vit", {"intermediate_size": 32}, IMAGENET, first),
    "phikon-v2": ("dinov2", {"patch_size": 16}, IMAGENET, first),
    "midnight": ("dinov2", {"image_size": 518, "use_swiglu_ffn": True}, HALF, with_mean(1)),
    "hibou-b": ("dinov2_with_registers", HIBOU_CONFIG, HIBOU, first),
    "hibou-l": ("dinov2_with_registers", HIBOU_CONFIG, HIBOU, first),
}
RESNETS = {
    **dict.fromkeys(("lunit-bt", "lunit-swav", "lunit-mocov2"), (224, 224, LUNIT, 4)),
    "retccl": (256, 256, IMAGENET, 4),
    "clam-resnet50": (256, 224, IMAGENET, 3),
}


def agree(name, folder, maker, cut, scaling, *steps, **options):
    """`steps` are the maker's transforms, for a tile of `cut` px."""
    tile = synthetic.tissue(cut, cut)
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*scaling)])
    with torch.no_grad():
        expected = maker(transform(Image.fromarray(tile))[None]).numpy()
    encoder = load_encoders(f"{name}={folder}", ["20x"], **options)["20x"]
    assert (encoder.name, encoder.settings.patch_px) == (name, cut)
    resized = encoder.settings.resize_px is not None  # Pillow rounds to whole grey levels
    tolerance = (5e-3 if resized else 1e-4) * np.abs(expected).max()
    np.testing.assert_allclose(rows(encoder, tile[None].copy()), expected, atol=tolerance)
    return encoder


def shrink(monkeypatch, name, arguments):
    entry = catalogue()[name]
    smaller = entry.model_copy(update={"arguments": entry.arguments | arguments})
    monkeypatch.setitem(catalogue(), name, smaller)


def test_no_entry_goes_untested():
    assert {*VITS, *TRANSFORMERS, *RESNETS, "ctranspath", "conch", "conch-v1.5"} == {*catalogue()}


@pytest.mark.parametrize("name", VITS)
def test_a_timm_vit_is_its_makers(tmp_path, monkeypatch, name):
    architecture, configured, called, scaling, pooling = VITS[name]
    create = partial(timm.create_model, architecture, num_classes=0, **configured | called)
    with torch.device("meta"):
        full = create(depth=1, **({"embed_dim": 1536, "num_heads": 24} if name == "uni2-h" else {}))
    assert catalogue()[name].dim == full.num_features * (1 if pooling in (whole, first) else 2)
    if name == "uni2-h":
        assert [catalogue()[name].arguments[key] for key in SMALL] == [1536, 24, 24]
        shrink(monkeypatch, name, SMALL)
    model = shaken(create(**SMALL))
    save_timm(tmp_path, model, architecture, configured | SMALL, MISLEADING, side=518)
    cut, steps = 224, []
    if name == "gigapath":
        cut, steps = 256, [transforms.Resize(256, Image.BICUBIC), transforms.CenterCrop(224)]
    agree(name, tmp_path, lambda x: pooling(model(x)), cut, scaling, *steps)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_vit_is_its_makers(tmp_path, name):
    kind, options, scaling, pooling = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(kind, **TINY_HF, **options)
    model = shaken(transformers.AutoModel.from_config(config))
    save_transformers(tmp_path, model)
    if name.startswith("hibou"):  # its repository names remote code, which must not be needed
        saved = json.loads((tmp_path / "config.json").read_text())
        remote = {"model_type": "dinov2", "auto_map": {"AutoModel": "absent.Model"}}
        (tmp_path / "config.json").write_text(json.dumps(saved | remote))
    agree(name, tmp_path, lambda x: pooling(model(x).last_hidden_state), 224, scaling)


@pytest.mark.parametrize("name", RESNETS)
def test_a_resnet_is_torchvisions_with_its_makers_input(tmp_path, monkeypatch, name):
    cut, side, scaling, stages = RESNETS[name]
    resnet = torchvision.models.resnet
    model = resnet.ResNet(resnet.Bottleneck, [1] * 4, width_per_group=4).eval()
    model.num_classes = 1000
    if name == "retccl":
        headless = {k: v for k, v in model.state_dict().items() if not k.startswith("fc")}
        torch.save(headless, tmp_path / "retccl.pth")
    else:
        save_timm(tmp_path, model, "resnet50", {}, MISLEADING)
    shrink(monkeypatch, name, {"layers": [1] * 4, "base_width": 4})
    trunk = nn.Sequential(*list(model.children())[: 4 + stages], model.avgpool, nn.Flatten())
    encoder = agree(name, tmp_path, trunk, cut, scaling, transforms.Resize(side))
    assert encoder.dim == catalogue()[name].dim


def test_ctranspath_has_its_convolutional_stem(tmp_path):
    class Stem(nn.Module):
        grid_size = (56, 56)

        def __init__(self, **_):
            super().__init__()
            halve = partial(nn.Conv2d, kernel_size=3, stride=2, padding=1, bias=False)
            first, second = (
                [halve(a, b), nn.BatchNorm2d(b), nn.ReLU()] for a, b in ((3, 2), (2, 4))
            )
            self.proj = nn.Sequential(*first, *second, nn.Conv2d(4, 16, 1))
            self.norm = nn.LayerNorm(16)

        def forward(self, x):
            return self.norm(self.proj(x).movedim(1, 3))

    small = {"embed_dim": 16, "depths": [1, 1, 2, 1], "num_heads": [1, 1, 1, 1]}
    swin = "swin_tiny_patch4_window7_224"
    model = shaken(timm.create_model(swin, embed_layer=Stem, num_classes=0, **small))
    agree("ctranspath", save_timm(tmp_path, model, swin, small), model, 224, IMAGENET)


def test_conch_skips_the_projection_and_needs_its_package(tmp_path, monkeypatch):
    """The package is not on PyPI, so a stand-in has the calls that featstore makes of it."""
    visual = shaken(nn.Conv2d(3, 8, 448))
    visual.forward_no_head = lambda x, normalize: None if normalize else visual(x).flatten(1)
    file = tmp_path / "pytorch_model.bin"
    torch.save({f"visual.{k}": v for k, v in visual.state_dict().items()}, file)
    monkeypatch.setitem(sys.modules, "conch.open_clip_custom", None)
    with pytest.raises(FeatstoreError, match=r"pip install git\+https"):
        load_encoders(f"conch={tmp_path}", ["20x"])

    def create(config, path, force_image_size):
        assert (config, path, force_image_size) == ("conch_ViT-B-16", str(file), 448)
        return types.SimpleNamespace(visual=visual), None

    package = types.SimpleNamespace(create_model_from_pretrained=create)
    monkeypatch.setitem(sys.modules, "conch.open_clip_custom", package)
    agree("conch", tmp_path, lambda x: visual(x).flatten(1), 448, CLIP)


def test_conch_v1_5_is_what_titan_returns(tmp_path, monkeypatch):
    """With a stand-in for TITAN's remote code."""
    conch = shaken(nn.Sequential(nn.Conv2d(3, 8, 448), nn.Flatten()))
    titan = types.SimpleNamespace(return_conch=lambda: (conch, None))
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: (titan, {}))
    (tmp_path / "config.json").write_text('{"model_type": "titan"}')
    with pytest.raises(FeatstoreError, match="--trust-remote-code"):
        load_encoders(f"conch-v1.5={tmp_path}", ["20x"])
    resize = transforms.Resize(448)
    agree("conch-v1.5", tmp_path, conch, 512, IMAGENET, resize, trust_remote_code=True)


def test_a_hub_name_means_its_entry_unless_it_is_a_resnet50():
    assert find_entry("paige-ai/Virchow2") == find_entry("Virchow2") == catalogue()["virchow2"]
    assert find_entry("timm/resnet50.tv_in1k") is find_entry("1aurent/resnet50.lunit_bt") is None


def test_the_command_lists_width_scale_gating_and_licence():
    lines = CliRunner().invoke(main, ["encoders"]).stdout.splitlines()
    assert ["virchow2", "2560", "20x", "yes", "CC-BY-NC-ND-4.0"] in [line.split() for line in lines]
    listed = json.loads(CliRunner().invoke(main, ["encoders", "--json"]).stdout)["encoders"]
    assert [entry["name"] for entry in listed] == [*catalogue()]
