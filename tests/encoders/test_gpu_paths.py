"""What a GPU runs. Where its operators allow, the same code is tried on the CPU too."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from featstore.encoders.device import pick_device
from featstore.encoders.embedder import Embedder
from featstore.encoders.resnet50.network import FusedBackbone
from featstore.encoders.resnet50.weights import load_resnets
from featstore.errors import FeatstoreError
from featstore.pixels import device_resample
from featstore.pixels.canvas import Canvas
from featstore.pixels.device_resample import read_on_device
from featstore.pixels.patches import PatchCutter, views_at
from featstore.pixels.settings import choose_stain
from featstore.pixels.survey import survey
from featstore.slides.reader import Box
from featstore.slides.slide import open_slide
from tests import oracles, synthetic

PATCHES = np.stack([synthetic.tissue(224, 224, seed) for seed in range(2)])
PIXELS = torch.tensor(PATCHES).permute(0, 3, 1, 2).float()
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_fused_backbone_computes_what_torchvision_does(monkeypatch, device):
    def add_relu(x, weight, onto, alpha, bias, *geometry):
        return (functional.conv2d(x, weight, bias, *geometry) + alpha * onto).relu()

    if device == "cpu":
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
        monkeypatch.setattr(
            torch, "cudnn_convolution_relu", lambda x, w, *a: add_relu(x, w, 0, 0, *a)
        )
    dtype = torch.float32 if device == "cpu" else torch.float16
    rows = FusedBackbone(oracles.hub_tensors(), torch.device(device), dtype)(PIXELS.to(device))
    expected = oracles.torchvision_embeddings(PATCHES)
    np.testing.assert_allclose(rows.cpu(), expected, atol=1e-3 if device == "cpu" else 0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mpp", [0.2527, 0.5, 1.0, 1.04])
def test_resampling_on_the_device_gives_the_hosts_pixels(tmp_path, device, mpp):
    path = synthetic.write_svs(
        tmp_path / "a.svs", synthetic.tissue(300, 2300), mpp, downsamples=(1,)
    )
    with open_slide(path) as slide:
        box = Box(8, 4, 904, 400)
        expected = Canvas(slide).read(box).rgb
        image, _ = read_on_device(Canvas(slide), box, pick_device(device))
    errors = np.abs(image.permute(1, 2, 0).cpu().numpy().astype(int) - expected)
    assert errors.max() <= 1 and errors.mean() < 1e-3


@pytest.mark.parametrize("trouble", [None, "strays", "fails", "loses"])
def test_a_gpu_resamples_unless_it_strays_fails_or_loses(monkeypatch, trouble):
    right = device_resample._area_average
    ways = {"strays": lambda *a: right(*a) + 1, "fails": Mock(side_effect=RuntimeError)}
    monkeypatch.setattr(device_resample, "_area_average", ways.get(trouble, right))
    monkeypatch.setattr("timeit.repeat", Mock(side_effect=[[1], [2 if trouble == "loses" else 0]]))
    card = Mock(is_gpu=True, upload=torch.from_numpy)
    assert device_resample.resamples_well(card) == (trouble is None)


@needs_gpu
def test_a_real_gpu_resamples():
    assert device_resample.resamples_well(pick_device("cuda"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpus_way_of_cutting_gives_the_cpus_patches(monkeypatch, tmp_path, device):
    def cut(device):
        with ThreadPoolExecutor(2) as readers:
            steps = list(
                PatchCutter(views_at(["2.5x", "10x"], stain), device, readers).cut(seen, centers)
            )
        order = np.concatenate([step.rows for step in steps]).argsort()
        return torch.cat([torch.cat([*s.pixels.values()], 1).cpu() for s in steps])[order]

    rgb = synthetic.tissue(500, 16_000)  # wider than a band of tiles
    rgb[:, 2000:13_000] = 245
    stain = choose_stain("vahadane", None)
    with open_slide(synthetic.write_svs(tmp_path / "a.svs", rgb, 0.97)) as slide:
        seen = survey(slide, 100, stain)
        centers = seen.centers[::3]
        expected, card = cut(pick_device("cpu")), pick_device(device)
        if device == "cpu":
            card = Mock(wraps=card, is_gpu=True, torch=card.torch, batch=16, readers=2)
            monkeypatch.setattr(torch.Tensor, "is_cpu", False)
            monkeypatch.setattr("featstore.pixels.patches.resamples_well", lambda _: True)
        assert (cut(card) - expected).abs().mean((1, 2, 3)).max() < 0.01


@needs_gpu
def test_a_gpu_without_fused_kernels_falls_back_to_plain_ones(monkeypatch):
    def refuse(*_):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    monkeypatch.setattr(torch, "cudnn_convolution_relu", refuse)
    rows = []
    with Embedder(load_resnets("timm/resnet50.tv_in1k", ["10x"]), pick_device("cuda")) as embedder:
        embedder.check({"10x": PIXELS.cuda()})
        embedder.submit("10x", PIXELS.cuda(), rows.append).result()
    assert embedder.arithmetic("10x") == "float16"
    assert oracles.cosines(rows[0], oracles.torchvision_embeddings(PATCHES)).min() > 0.999


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", "cu126"),
        ("CUDA error: no kernel image is available for execution on the device\nMore.", "cu126"),
        ("CUDA error: out of memory", "nvidia-smi"),
    ],
)
def test_an_unusable_card_is_refused_with_the_way_out(monkeypatch, name, failure, advice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(failure)))
    with pytest.raises(FeatstoreError, match=rf"{failure[:20]}.*{advice}.*--device cpu"):
        pick_device(name)
