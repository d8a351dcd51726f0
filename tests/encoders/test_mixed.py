"""The default encoder's 8-bit convolutions against float32 torchvision."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import featstore
from benchmarks.calibration import round_up
from featstore.encoders.device import pick_device
from featstore.encoders.embedder import Embedder
from featstore.encoders.encoder import MIXED
from featstore.encoders.resnet50 import mixed
from featstore.encoders.resnet50.network import folded
from featstore.encoders.resnet50.weights import load_resnets
from featstore.extract import extract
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


def test_no_two_neighbouring_weights_can_saturate_16_bits(encoder):
    calibration = mixed.calibration_of(encoder.digest)
    for layer, source, _ in itertools.chain(*mixed.wiring()):
        if layer.conv not in mixed.FLOAT_LAYERS:
            weight, _ = folded(encoder.tensors, layer)
            whole = mixed.whole_weights(weight, calibration, layer, source).short()
            assert (whole[:, ::2] + whole[:, 1::2]).abs().max() <= 128
            meant = weight * calibration[f"{source.conv}.steps"][:, None, None]
            meant /= calibration[f"{layer.conv}.weight_steps"][:, None, None, None]
            assert (whole - meant).abs().max() < 1.001


def test_rounding_errors_that_cancel_beat_the_nearest_weights():
    seeded = torch.Generator().manual_seed(0)
    mixing, weight = torch.randn(20, 200, generator=seeded), torch.randn(30, 200, generator=seeded)
    seen, unseen = torch.randn(2, 500, 20, generator=seeded) @ mixing
    chosen = weight.floor() + round_up(weight, seen.T @ seen)
    errors = [(unseen @ (whole - weight).T).square().mean() for whole in (chosen, weight.round())]
    assert errors[0] < errors[1] / 2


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
        assert (embedder.arithmetic("10x") == "int8+float32") == sound


def test_with_amx_8_bits_come_after_bfloat16(encoder, monkeypatch):
    monkeypatch.setattr("featstore.encoders.embedder.has_amx", lambda: True)
    monkeypatch.setattr(Embedder, "_cosine", lambda *_: 0.9)
    device = replace(pick_device("cpu"), fast_types=(torch.bfloat16,))
    with Embedder({"10x": encoder}, device) as embedder:
        assert embedder.arithmetic("10x") == "bfloat16"
        embedder.check({"10x": batch(synthetic.tissue(224, 224))})
        assert (embedder.arithmetic("10x"), embedder.unchecked()) == ("int8+float32", 0)


def test_pale_blurred_tissue_that_is_clipped_a_little_keeps_the_cosine(samples, tmp_path):
    options = {"scales": 10, "device": "cpu"}
    for precision in ("float32", "mixed"):
        slide = samples / "cohort/slides/breast-31.svs"
        extract(slide, tmp_path / precision, precision=precision, **options)
    rows = [
        featstore.open_store(tmp_path / p)[slide.stem].features(10) for p in ("float32", "mixed")
    ]
    assert oracles.cosines(*rows).min() > 0.9992


def test_by_default_only_slides_with_enough_tissue_get_8_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("featstore.extract.extractor.MIXED_AREA_UM2", 1.5 * 224**2)
    monkeypatch.setattr("featstore.encoders.device.has_bfloat16", lambda: False)
    slides = [
        synthetic.write_svs(tmp_path / f"{name}.svs", synthetic.tissue(224, width), 1)
        for name, width in (("small", 224), ("large", 448))
    ]
    summary = extract(slides, tmp_path / "s", scales=10, stain="none", device="cpu")
    store = featstore.open_store(tmp_path / "s")
    used = [store[name].record.arithmetic["10x"] for name in ("small", "large")]
    assert used == ["float32", "int8+float32"]
    assert summary.arithmetic == {"10x": "float32, int8+float32"}


def test_weights_without_a_calibration_stay_in_floats():
    other = load_resnets("timm/resnet50.a1_in1k", ["10x"])["10x"]
    assert MIXED not in other.faster(pick_device("cpu"))
