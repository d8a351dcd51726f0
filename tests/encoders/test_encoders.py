import argparse
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from featstore.encoders.device import pick_device
from featstore.encoders.embedder import CHECKED_PATCHES, Embedder
from featstore.encoders.resnet50 import network as resnet
from featstore.encoders.resnet50.weights import load_resnets
from featstore.errors import FeatstoreError
from tests import oracles, synthetic

PATCHES = np.stack([synthetic.tissue(224, 224, seed) for seed in range(3)])
PIXELS = torch.tensor(PATCHES).permute(0, 3, 1, 2).float()


def load(name):
    return load_resnets(name, ["10x"])["10x"]


@pytest.mark.parametrize("fused", [True, False])
def test_the_backbone_computes_what_torchvision_does(monkeypatch, fused):
    if not fused:  # the operators that a GPU or an Arm CPU runs
        monkeypatch.setattr(resnet, "has_onednn", lambda: False)
    backbone = resnet.Backbone(oracles.hub_tensors(), torch.device("cpu"), torch.float32)
    np.testing.assert_allclose(backbone(PIXELS), oracles.torchvision_embeddings(PATCHES), atol=1e-3)


def test_the_digest_follows_the_tensors_and_not_the_file(tmp_path):
    tensors = oracles.hub_tensors()
    moco = {f"module.encoder_q.{k}": v for k, v in tensors.items() if not k.startswith("fc")}
    moco["module.encoder_k.layer4.2.conv3.weight"] = torch.zeros(1)
    torch.save({"epoch": 200, "state_dict": moco}, tmp_path / "moco.pth.tar")
    save_file(tensors | {"bn1.bias": tensors["bn1.bias"] + 1e-3}, tmp_path / "other.safetensors")
    expected = load("timm/resnet50.tv_in1k").digest
    assert load(tmp_path / "moco.pth.tar").digest == expected
    assert load(tmp_path / "moco.pth.tar").name == "moco.pth.tar"
    assert load(tmp_path / "other.safetensors").digest != expected


def test_the_transformers_copy_of_a_network_is_the_same_encoder():
    assert load("microsoft/resnet-50").digest == load("timm/resnet50.a1_in1k").digest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer3.2.bn2.running_var": None}, "lacks the tensor layer3.2.bn2.running_var"),
        ({"layer3.6.conv1.weight": torch.zeros(1)}, "extra layer"),
        ({"conv1.weight": torch.zeros(64, 1, 7, 7)}, "has shape"),
        ({"bn1.bias": torch.full((64,), torch.nan)}, "NaN"),
    ],
)
def test_weights_that_are_not_a_whole_resnet50_are_refused(tmp_path, change, message):
    tensors = {k: v for k, v in (oracles.hub_tensors() | change).items() if v is not None}
    save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(FeatstoreError, match=message):
        load(tmp_path / "w.safetensors")


def test_a_checkpoint_with_python_objects_is_not_unpickled(tmp_path):
    torch.save({"arguments": argparse.Namespace()}, tmp_path / "w.pt")
    with pytest.raises(FeatstoreError, match="never run"):
        load(tmp_path / "w.pt")


def test_a_folder_must_have_each_scale(tmp_path):
    save_file(oracles.hub_tensors(), tmp_path / "10x.safetensors")
    with pytest.raises(FeatstoreError, match="no weights for 5x"):
        load_resnets(tmp_path, ["5x", "10x"])


def test_arithmetic_is_chosen_per_scale_by_its_cosine(monkeypatch):
    monkeypatch.setattr("featstore.encoders.resnet50.encoder.calibration_of", lambda digest: {})
    names = {"5x": "timm/resnet50.a1_in1k", "10x": "timm/resnet50.tv_in1k"}
    device = replace(pick_device("cpu"), fast_types=(torch.bfloat16,))
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no bfloat16")
    with Embedder(load_resnets(names, list(names)), device) as embedder:
        embedder.check(dict.fromkeys(names, PIXELS))
    assert [embedder.arithmetic(scale) for scale in names] == ["float32", "bfloat16"]
    assert embedder.unchecked() == CHECKED_PATCHES - 3
