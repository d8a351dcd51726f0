"""The default encoder's 8-bit convolutions against float32 torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image

from featstore.encoders.device import pick_device
from featstore.encoders.embedder import Embedder
from featstore.encoders.encoder import MIXED
from featstore.encoders.resnet50 import mixed
from featstore.encoders.resnet50.weights import load_resnets
from featstore.runtime import has_onednn
from tests import oracles, synthetic

pytestmark = pytest.mark.skipif(not has_onednn(), reason="this CPU has no AVX2")


@pytest.fixture(scope="module")
def encoder():
    return load_resnets("timm/resnet50.tv_in1k", ["10x"])["10x"]


@pytest.fixture(scope="module")
def network(encoder):
    return encoder.network(torch.device("cpu"), MIXED)


def batch(*patches):
    return torch.tensor(np.stack(patches)).permute(0, 3, 1, 2).float()


def test_no_two_neighbouring_weights_can_saturate_16_bits():
    weight = torch.randn(50, 64, 3, 3, generator=torch.Generator().manual_seed(0)).clamp(-1, 1)
    whole, steps = mixed.quantise_weight(weight * torch.rand(50, 1, 1, 1))
    pairs = whole.unflatten(1, (-1, 2))
    assert 255 * pairs.clamp(min=0).sum(2).max() < 2**15
    assert 255 * pairs.clamp(max=0).sum(2).min() >= -(2**15)
    assert whole.abs().amax((1, 2, 3)).min() >= 63 and steps.shape == (50,)


def test_real_tissue_that_calibration_never_saw_keeps_the_cosine_in_8_bits(samples, network):
    files = "cohort/slides/breast-01.svs", "cohort/slides/breast-02.svs", "faults/ihc.png"
    patches = [
        np.asarray(Image.open(samples / file).convert("RGB"))[100:324, 100:324] for file in files
    ]
    rows, within = network.in_8_bits(batch(*patches))
    assert within.all()
    assert oracles.cosines(rows.numpy(), oracles.torchvision_embeddings(patches)).min() > 0.999


def test_flat_patches_and_those_beyond_the_ranges_run_in_float32(network):
    noise = 255 * np.random.default_rng(0).integers(2, size=(224, 224, 3), dtype=np.uint8)
    patches = synthetic.glass(224, 224), synthetic.tissue(224, 224), noise
    rows, expected = network(batch(*patches)), oracles.torchvision_embeddings(patches)
    assert np.isclose(rows, expected, atol=1e-3).all(axis=1).tolist() == [True, False, True]
    assert oracles.cosines(rows.numpy(), expected).min() > 0.999
    assert torch.equal(network(batch(patches[1]))[0], rows[1])


@pytest.mark.parametrize("sound", [True, False])
def test_a_machine_that_computes_it_wrongly_falls_back(encoder, monkeypatch, sound):
    if not sound:
        rounded = mixed._to_bytes
        monkeypatch.setattr(mixed, "_to_bytes", lambda x: rounded(x / 2))
    with Embedder({"10x": encoder}, pick_device("cpu"), "mixed") as embedder:
        embedder.check({"10x": batch(synthetic.tissue(224, 224))})
    assert (embedder.arithmetic("10x") == "int8+float32") == sound


def test_8_bits_are_used_only_when_asked_for(encoder):
    with Embedder({"10x": encoder}, pick_device("cpu")) as embedder:
        assert embedder.arithmetic("10x") in ("float32", "bfloat16")


def test_weights_without_a_calibration_stay_in_floats():
    other = load_resnets("timm/resnet50.a1_in1k", ["10x"])["10x"]
    assert MIXED not in other.faster(pick_device("cpu"))
