"""Dense rows against one pass of torchvision over the whole picture."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

import featstore
from featstore.encoders.embedder import Embedder
from featstore.encoders.encoder import Stage
from featstore.errors import FeatureSpaceError, SettingsError
from featstore.extract import dense, encoding, extract, job
from featstore.extract.pipeline import choose_pipeline
from featstore.extract.tiling import plan_tiles, receptive_fields
from featstore.runtime import has_onednn
from tests import oracles, synthetic

SEEDED = torch.Generator().manual_seed(0)
PICTURE = torch.rand(2, 200, 200, generator=SEEDED)
KERNEL = torch.rand(2, 2, 3, 3, generator=SEEDED) / 9
TOY = [Stage(lambda x, s=s: [torch.conv2d(x, KERNEL, stride=s)], s, -1, 2) for s in (2, 1, 2, 1, 1)]


def pixels_of(tile):
    left, top, right, bottom = tile.pixels
    return PICTURE[:, top:bottom, left:right]


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(24, 150)] * 2), min_size=1, max_size=9), st.integers(4, 9))
def test_tiles_give_the_rows_of_one_pass_whatever_their_size_and_the_other_windows(corners, cells):
    whole = PICTURE[None]
    for stage in TOY:
        whole = torch.conv2d(whole, KERNEL, stride=stage.stride, padding=1)
    whole = whole[0].repeat_interleave(4, 1).repeat_interleave(4, 2)
    expected = [whole[:, y : y + 14, x : x + 14].mean((1, 2)) for x, y in corners]
    tiles = plan_tiles(TOY, np.hstack([corners, np.add(corners, 14)]), 4 * cells)
    rows = np.zeros((len(corners), 2))
    with ThreadPoolExecutor(3) as pool:
        for tile, found in zip(tiles, pool.map(lambda t: t.run(pixels_of(t)), tiles), strict=True):
            rows[tile.rows] = np.reshape(found, (-1, 2))
    np.testing.assert_allclose(rows, expected, rtol=1e-5)


def test_a_receptive_field_is_just_the_pixels_that_count():
    x = whole = PICTURE[None].clone().requires_grad_()
    for stage in TOY:
        x = torch.conv2d(x, KERNEL, stride=stage.stride, padding=1)
    x[..., 10:14, 12:17].sum().backward()
    ys, xs = whole.grad[0, 0].nonzero().T.numpy()
    field = receptive_fields(TOY, np.array([[51, 40, 65, 54]]))
    assert field.tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]


def test_a_tile_that_fails_does_not_leave_its_neighbours_waiting():
    first, *others = plan_tiles(TOY, np.array([[30, 30, 44, 44]]), 16)
    with pytest.raises(RuntimeError):
        first.run(torch.zeros(5, 9, 9))
    for tile in others:
        with pytest.raises(RuntimeError):
            tile.run(pixels_of(tile))


def one_pass(rgb, centers, factor):
    """Torchvision on the picture within white, and the mean over each window's pixels."""
    model = torchvision.models.resnet50().eval()
    model.load_state_dict(oracles.hub_tensors())
    image = torch.nn.functional.avg_pool2d(torch.tensor(rgb).permute(2, 0, 1) / 255, factor)
    image = torch.nn.functional.pad(image, (320 - 16, 320) * 2, value=1)
    scale = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        cells = torch.nn.Sequential(*list(model.children())[:-2])(scale(image)[None])[0]
    spans = (centers.astype(int) // factor + 320)[..., None] + np.arange(-112, 112)
    return np.stack([cells[:, y // 32].mean(1)[:, x // 32].mean(1) for x, y in spans])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, rgb = tmp_path_factory.mktemp("dense"), synthetic.tissue(224, 448)
    slide = synthetic.write_svs(folder / "a.svs", rgb, 1, compression="zlib")
    assert extract(
        slide, folder / "s", dense=True, scales="5,10", stain="none", precision="mixed"
    ).ok
    return rgb, slide, folder / "s"


def test_rows_are_those_of_torchvision_over_the_whole_canvas(made, tmp_path):
    rgb, slide, store = made
    extract(slide, tmp_path / "s", like=store, precision="float32")
    exact, fast = (featstore.open_store(path)["a"] for path in (tmp_path / "s", store))
    assert exact.centers.tolist() == [[112, 112], [336, 112]]
    for name, factor in (("10x", 1), ("5x", 2)):
        expected = one_pass(rgb, exact.centers, factor)
        np.testing.assert_allclose(exact.features(name), expected, rtol=2e-3, atol=1e-3)
        assert oracles.cosines(fast.features(name), expected).min() > 0.999


def test_a_row_depends_on_neither_threads_tiles_bands_nor_overlap(made, tmp_path, monkeypatch):
    _, slide, store = made
    pick = job.pick_device
    monkeypatch.setattr(job, "pick_device", lambda *given: replace(pick(*given), streams=5))
    monkeypatch.setattr(encoding, "CPU_TILE", 256)
    monkeypatch.setattr(dense, "_BAND", 200)
    extract(
        slide, tmp_path / "s", dense=True, precision="mixed", scales=10, stain="none", overlap=0.5
    )
    few, many = (featstore.open_store(path)["a"] for path in (store, tmp_path / "s"))
    shared = [many.centers.tolist().index(center) for center in few.centers.tolist()]
    assert oracles.cosines(many.features(10)[shared], few.features(10)).min() > 0.99999


@pytest.mark.skipif(not has_onednn(), reason="8 bits need an x86 CPU with AVX2")
def test_a_row_beyond_the_calibrated_range_is_redone_in_float32(tmp_path, monkeypatch):
    rgb = synthetic.tissue(224, 672)
    noise = np.random.default_rng(0).integers(2, size=(96, 96, 3), dtype=np.uint8)
    rgb[64:160, 512:608] = 255 * noise
    slide = synthetic.write_svs(tmp_path / "a.svs", rgb, 1, compression="zlib")
    monkeypatch.setattr("featstore.pixels.grid.MAX_INK", 1)
    done = []
    options = {"dense": True, "precision": "mixed", "scales": 10, "stain": "none"}
    extract(slide, tmp_path / "s", progress=lambda now: done.append(now.embeddings), **options)
    stored = featstore.open_store(tmp_path / "s")["a"]
    expected = one_pass(rgb, stored.centers, 1)
    is_exact = np.isclose(stored.features(10), expected, rtol=2e-3, atol=1e-3).all(axis=1)
    assert is_exact[[0, 2]].tolist() == [False, True] and max(done) == 3
    assert oracles.cosines(stored.features(10), expected).min() > 0.999


def test_dense_and_patchwise_rows_never_mix(made, tmp_path):
    _, slide, store = made
    options = {"scales": 10, "stain": "none"}
    with pytest.raises(FeatureSpaceError, match="--dense at 10x: True against False"):
        extract(slide, store, **options)
    extract(slide, tmp_path / "s", **options)
    assert extract(slide, tmp_path / "s", dense=True, precision="mixed", add=True, **options).ok
    both, alone = (featstore.open_store(path)["a"] for path in (tmp_path / "s", store))
    np.testing.assert_array_equal(both.features("dense-10x"), alone.features(10))
    with pytest.raises(SettingsError, match="not dense"):
        extract(slide, tmp_path / "t", like=tmp_path / "s", dense=True)
    with pytest.raises(SettingsError, match="StainTools fits each patch"):
        extract(slide, tmp_path / "t", dense=True, stain="staintools")


@pytest.mark.skipif(not has_onednn(), reason="8 bits need an x86 CPU with AVX2")
def test_grids_with_bare_glass_stay_out_of_8_bits():
    encoders = choose_pipeline("10,20,40", dense=True).encoders
    with Embedder(encoders, job.pick_device("cpu"), "mixed") as embedder:
        assert [name for name in encoders if "int8" in embedder.arithmetic(name)] == ["10x"]


def test_rows_that_see_corrupt_pixels_are_dropped(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(224, 896), 1)
    synthetic.corrupt_tile(path, 0)
    extract(path, tmp_path / "s", dense=True, scales=10, stain="none")
    slide = featstore.open_store(tmp_path / "s")["a"]
    assert (slide.centers[:, 0].tolist(), slide.record.dropped) == ([560, 784], 2)
