"""Stored rows and cut patches against independent computations."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openslide
import pytest
import torch
from PIL import Image

import featstore
from featstore.encoders.device import pick_device
from featstore.encoders.resnet50.network import Backbone
from featstore.extract import extract
from featstore.pixels import patches
from featstore.pixels.canvas import Canvas
from featstore.pixels.settings import choose_stain
from featstore.pixels.survey import survey
from featstore.slides.slide import open_slide
from tests import oracles, synthetic

MPPS = {"2.5x": 4, "5x": 2, "10x": 1}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def cut(path, centers=None, stain="none", device=None):
    """The centres in level-0 pixels, and per scale the (N, 224, 224, 3) patches."""
    choice = choose_stain(stain, None)
    with open_slide(path) as slide, ThreadPoolExecutor(2) as readers:
        found = survey(slide, 224, choice)
        centers = found.centers if centers is None else np.array(centers)
        cutter = patches.PatchCutter(
            patches.views_at(list(MPPS), choice), device or pick_device("cpu"), readers
        )
        steps = list(cutter.cut(found, centers))
    rows = np.concatenate([step.rows for step in steps])
    pixels = {s: torch.cat([step.pixels[s] for step in steps]).permute(0, 2, 3, 1) for s in MPPS}
    return centers[rows] / slide.geometry.mpp, pixels


def test_a_rough_cut_reads_no_more_of_the_slide_than_it_covers(tmp_path, monkeypatch):
    rgb, boxes = synthetic.tissue(1200, 1200), []
    choice, read = choose_stain("none", None), Canvas.read
    with open_slide(synthetic.write_svs(tmp_path / "s.svs", rgb, 1.0, compression="zlib")) as slide:
        found = survey(slide, 224, choice)
        monkeypatch.setattr(Canvas, "read", lambda c, box: boxes.append(box) or read(c, box))
        with ThreadPoolExecutor(2) as readers:
            cutter = patches.PatchCutter(
                patches.views_at(["10x"], choice), pick_device("cpu"), readers
            )
            pixels = patches.joined(cutter.cut(found, np.array([[900, 860]]), rough=True))["10x"]
    assert sum(np.prod(box.shape) for box in boxes) == 224 * 224
    np.testing.assert_array_equal(pixels[0].permute(1, 2, 0), rgb[748:972, 788:1012])


def test_a_patch_is_the_same_alone_and_among_others_where_openslide_blurs(tmp_path, monkeypatch):
    rgb = synthetic.tissue(1301, 2501)
    path = synthetic.write_svs(tmp_path / "odd.svs", rgb, 0.5, downsamples=(1, 2))
    monkeypatch.setattr("featstore.slides.aperio.open_directly", lambda *_: None)
    centers, together = cut(path)
    for row in (3, len(centers) - 1):
        _, alone = cut(path, (centers[[row]] / 2).round().astype(int))
        assert all(torch.equal(alone[scale][0], together[scale][row]) for scale in MPPS)


def stored(path, slide):
    return featstore.open_store(path)[slide]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weights", ["timm/resnet50.tv_in1k", "timm/resnet50.a1_in1k"])
def test_rows_of_real_tissue_match_float32_torchvision(samples, tmp_path, weights, device):
    with openslide.OpenSlide(samples / "slides/CMU-1-Small-Region.svs") as scan:
        rgb = np.asarray(scan.read_region((0, 0), 0, scan.dimensions).convert("RGB"))
    path = synthetic.write_svs(tmp_path / "skin.svs", rgb, 0.5)
    assert extract(path, tmp_path / "s", stain="none", encoder=weights, device=device).ok
    slide = stored(tmp_path / "s", "skin")
    assert len(slide) > 12
    for scale, mpp in MPPS.items():
        pixels = [oracles.level0_patch(path, center, mpp, 0.5) for center in slide.centers]
        expected = oracles.torchvision_embeddings(pixels, oracles.hub_tensors(weights))
        assert oracles.cosines(slide.features(scale), expected).min() >= 0.997


@pytest.mark.parametrize("device", DEVICES)
def test_each_scale_can_have_its_own_encoder(slides, tmp_path, device):
    names = {"5x": "timm/resnet50.a1_in1k", "10x": "timm/resnet50.tv_in1k"}
    extract(slides / "a.svs", tmp_path / "s", scales="5,10", encoder=names, device=device)
    _, pixels = cut(slides / "a.svs", stain="vahadane")
    for scale, name in names.items():
        expected = oracles.torchvision_embeddings(pixels[scale], oracles.hub_tensors(name))
        assert oracles.cosines(stored(tmp_path / "s", "a").features(scale), expected).min() > 0.997


def test_pixels_of_a_real_scan_match_an_independent_read(samples):
    path = samples / "slides/CMU-1-Small-Region.svs"
    centers, pixels = cut(path)
    for scale, mpp in MPPS.items():
        for center, patch in list(zip(centers, pixels[scale].numpy(), strict=True))[::3]:
            assert np.abs(patch - oracles.level0_patch(path, center, mpp, 0.499)).max() <= 0.51


@pytest.mark.parametrize(("mpp", "downsamples"), [(0.2527, (1, 4, 16)), (0.5021, (1, 4))])
def test_the_far_corner_of_a_long_slide_of_odd_size_is_in_place(tmp_path, mpp, downsamples):
    scene = synthetic.glass(1203, 40_003, (255, 255, 255))
    center = np.array([int(39_500 * mpp) // 4 * 4, int(700 * mpp) // 4 * 4])
    x, y = (center / mpp).round().astype(int)
    scene[y - 40 : y + 40, x - 40 : x + 40] = 0
    path = synthetic.write_svs(tmp_path / "a.svs", scene, mpp, downsamples=downsamples)
    centers, pixels = cut(path, [center])
    for scale, patch_mpp in MPPS.items():
        patch = pixels[scale][0].numpy()
        dark = 255 - patch[..., 1]
        middle = [np.average(np.arange(224) + 0.5, weights=dark.sum(axis=a)) for a in (0, 1)]
        assert middle == pytest.approx([112, 112], abs=0.3)
        assert np.abs(patch - oracles.level0_patch(path, centers[0], patch_mpp, mpp)).mean() < 0.2


def test_coarse_scales_are_means_of_the_normalised_canvas(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(1100, 1100), 1)
    _, pixels = cut(path, [[896, 896]], stain="vahadane")
    for scale, factor in (("5x", 2), ("2.5x", 4)):
        side = 224 // factor
        means = pixels["10x"][0].reshape(side, factor, side, factor, 3).mean((1, 3))
        middle = slice(112 - side // 2, 112 + side // 2)
        assert torch.equal(pixels[scale][0, middle, middle], means)


def test_patches_do_not_depend_on_tiles_or_bands(tmp_path, monkeypatch):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(900, 1500), 0.83)
    centers, pixels = cut(path, stain="vahadane")
    monkeypatch.setattr(patches, "_TILE", 300)
    monkeypatch.setattr(patches, "_BAND", 2)
    other_centers, other = cut(path, stain="vahadane")
    order, other_order = np.lexsort(centers.T), np.lexsort(other_centers.T)
    for scale in MPPS:
        assert (pixels[scale][order] - other[scale][other_order]).abs().mean() < 1e-4


def test_rows_do_not_depend_on_the_overlap_or_the_other_scales(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(450, 700), 1)
    extract(path, tmp_path / "all")
    extract(path, tmp_path / "dense", scales=[5], overlap=0.5)
    sparse, dense = stored(tmp_path / "all", "a"), stored(tmp_path / "dense", "a")
    assert (len(sparse), len(dense)) == (3 * 2, 6 * 4)
    shared = [dense.centers.tolist().index(center) for center in sparse.centers.tolist()]
    assert dense.record.stain == sparse.record.stain
    assert oracles.cosines(dense.features("5x")[shared], sparse.features("5x")).min() > 0.9999


def test_one_scene_in_different_pyramids_gives_nearly_the_same_rows(tmp_path):
    base = Image.fromarray(synthetic.tissue(448, 672))
    for mpp in (0.25, 0.5):
        rgb = np.asarray(base.resize((int(672 / mpp), int(448 / mpp)), Image.Resampling.BICUBIC))
        for steps in ((1, 2, 4), (1, 4, 16)):
            path = tmp_path / f"in/{mpp}-{steps[1]}.svs"
            synthetic.write_svs(path, rgb, mpp, downsamples=steps, compression="lzw")
    extract(tmp_path / "in", tmp_path / "s")
    store = featstore.open_store(tmp_path / "s")
    first, *others = (store[slide] for slide in store.slide_ids)
    assert len(others) == 3
    for other in others:
        microns = other.centers * other.record.geometry.mpp
        np.testing.assert_array_equal(microns, first.centers * 0.25)
        for scale in MPPS:
            assert oracles.cosines(other.features(scale), first.features(scale)).min() > 0.995


def test_locations_that_touch_a_corrupt_tile_are_dropped_and_counted(tmp_path):
    for name in ("sound", "harmed"):
        synthetic.write_svs(tmp_path / f"in/{name}.svs", synthetic.tissue(224, 1792), 1)
    synthetic.corrupt_tile(tmp_path / "in/harmed.svs", 0)
    summary = extract(tmp_path / "in", tmp_path / "s", stain="none")
    sound, harmed = stored(tmp_path / "s", "sound"), stored(tmp_path / "s", "harmed")
    assert harmed.centers[:, 0].tolist() == [784, 1008, 1232, 1456, 1680]  # 448 µm from the tile
    assert harmed.record.dropped == 3
    assert "3 location(s) dropped" in summary.notes["harmed"][0]
    for scale in MPPS:
        assert oracles.cosines(harmed.features(scale), sound.features(scale)[3:]).min() > 0.9999


def test_stain_scaling_and_encoder_stay_on_the_device(slides):
    """The meta device holds no values, but like a GPU it refuses tensors from the host."""
    device = replace(pick_device("cpu"), torch=torch.device("meta"))
    _, pixels = cut(slides / "a.svs", stain="vahadane", device=device)
    backbone = Backbone(oracles.hub_tensors(), device.torch, torch.float16)
    rows = backbone(pixels["2.5x"].permute(0, 3, 1, 2))
    assert (rows.shape, rows.dtype, rows.is_meta) == ((2, 2048), torch.float32, True)


@needs_gpu
def test_a_gpu_is_chosen_by_itself_and_adds_equal_rows_to_a_cpu_store(tmp_path):
    for name in "ab":
        synthetic.write_svs(tmp_path / f"{name}.svs", synthetic.tissue(3900, 3900), 1)
    extract(tmp_path / "a.svs", tmp_path / "s", device="cpu")
    summary = extract(tmp_path / "b.svs", tmp_path / "s")
    assert (summary.devices[0], summary.arithmetic["10x"]) == ("cuda:0", "float16")
    a, b = stored(tmp_path / "s", "a"), stored(tmp_path / "s", "b")
    np.testing.assert_array_equal(a.centers, b.centers)
    for scale in MPPS:
        assert oracles.cosines(a.features(scale), b.features(scale)).min() >= 0.996
