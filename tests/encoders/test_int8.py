import json
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import featstore
from featstore.encoders.resnet50 import int8
from featstore.encoders.resnet50 import network as resnet
from featstore.encoders.resnet50.weights import load_resnets
from featstore.errors import FeatstoreError, FeatureSpaceError
from featstore.extract import extract
from featstore.runtime import has_onednn
from featstore.stain.apply import Repainter
from featstore.stain.fit import DEFAULT_TARGET, fit_slide
from tests import oracles, synthetic

pytestmark = pytest.mark.skipif(not has_onednn(), reason="this CPU has no AVX2")


def calibration_patches(samples):
    """Each colon picture at one of three scales; every other one is stain-normalised."""
    patches = []
    for number, path in enumerate(sorted((samples / "tiles").rglob("*.jpeg"))):
        small = np.asarray(Image.open(path).reduce(2 << number % 3))
        rgb = np.tile(small, (3, 3, 1))[:224, :224]
        patch = torch.tensor(rgb).permute(2, 0, 1)
        if number % 2:
            fit = fit_slide(rgb.reshape(-1, 3), DEFAULT_TARGET)
            patch = Repainter(fit, DEFAULT_TARGET, torch.device("cpu"))(patch)
        patches.append(patch.float())
    return torch.stack(patches)


def test_the_built_in_ranges_are_those_of_real_tissue(samples):
    encoder = load_resnets("timm/resnet50.tv_in1k", ["10x"])["10x"]
    built_in = json.loads(
        files("featstore.encoders.resnet50").joinpath("int8_ranges.json").read_bytes()
    )
    measured = int8.calibrate(encoder.tensors, calibration_patches(samples))
    assert built_in[encoder.digest] == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_pooling_equals_torchs_own(dtype):
    x = (60 * torch.randn(2, 5, 12, 8, generator=torch.Generator().manual_seed(0))).relu().to(dtype)
    assert torch.equal(resnet.max_pool(x), torch.max_pool2d(x.float(), 3, 2, 1).to(dtype))


@pytest.mark.parametrize("layer", [resnet.STEM, next(resnet.bottlenecks())[1]])
def test_sums_of_products_are_exact_with_or_without_vnni(layer):
    weight, bias = resnet.folded(oracles.hub_tensors(), layer)
    steps = (weight.abs().amax((1, 2, 3), keepdim=True) / 127).clamp(min=1e-10)
    seeded, zero = torch.Generator().manual_seed(0), 114 if layer == resnet.STEM else 0
    x = torch.randint(200, 256, (1, 16, 16, layer.shape[1]), generator=seeded).permute(0, 3, 1, 2)
    rounded = (weight / steps).round() * steps
    expected = torch.conv2d((x - zero) / 100, rounded, bias, layer.stride, layer.padding).relu()
    conv = int8._Conv(oracles.hub_tensors(), layer, float(expected.max()))
    found = conv(int8._Quantised(x.byte(), 0.01, zero))
    assert (found.values - expected / found.step).abs().max() < 0.51


def test_int8_is_a_feature_space_of_its_own_close_to_float(samples, tmp_path):
    slide = samples / "slides/CMU-1-Small-Region.svs"
    summary = extract(slide, tmp_path / "int8", precision="int8", scales=10)
    assert summary.arithmetic["10x"] == "int8"
    extract(slide, tmp_path / "float", scales=10)
    a, b = (featstore.open_store(tmp_path / name)[slide.stem] for name in ("int8", "float"))
    assert oracles.cosines(a.features(10), b.features(10)).min() > 0.98
    with pytest.raises(FeatureSpaceError, match="int8 against float"):
        extract(slide, tmp_path / "int8", scales=10)


def test_a_second_lab_builds_the_same_model_from_the_first_labs_store(tmp_path):
    tensors = oracles.hub_tensors()
    save_file(tensors | {"bn1.bias": tensors["bn1.bias"] * 1.01}, tmp_path / "own.safetensors")
    for lab, seed in (("a", 1), ("b", 2)):
        synthetic.write_svs(tmp_path / f"{lab}/{lab}.svs", synthetic.tissue(448, 448, seed), 1)
        synthetic.write_svs(tmp_path / f"{lab}/both.svs", synthetic.tissue(224, 448), 1)
    own = {"encoder": tmp_path / "own.safetensors", "scales": 10}
    extract(tmp_path / "a", tmp_path / "a.zarr", precision="int8", **own)
    extract(tmp_path / "b", tmp_path / "b.zarr", like=tmp_path / "a.zarr", **own)
    extract(tmp_path / "b", tmp_path / "alone.zarr", precision="int8", **own)
    a, b, alone = (featstore.open_store(tmp_path / f"{n}.zarr") for n in ("a", "b", "alone"))
    assert a.space == b.space
    np.testing.assert_array_equal(a["both"].features(10), b["both"].features(10))
    assert "int8 ranges at 10x" in a.space.differences(alone.space)[0]


def test_an_encoder_that_int8_would_ruin_is_refused(samples, tmp_path):
    slide = samples / "slides/CMU-1-Small-Region.svs"
    with pytest.raises(FeatstoreError, match="Leave out --precision int8"):
        extract(slide, tmp_path / "s", precision="int8", encoder="timm/resnet50.a1_in1k", scales=10)
    assert not (tmp_path / "s").exists()
