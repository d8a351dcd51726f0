"""20× and 40×, and encoders other than ResNet-50, from the slide to the store and beyond."""

import json
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import featstore
from featstore.errors import FeatstoreError, FeatureSpaceError, SettingsError
from featstore.exchange import export, import_features, merge, pack
from featstore.extract import check_probe, extract
from featstore.pixels import nesting
from featstore.pixels.canvas import Canvas
from featstore.pixels.grid import stride_um
from featstore.store.regions import rows_in_region
from featstore_heads.report.heatmap import cell_size
from tests import oracles, synthetic, tiny_models
from tests.tiny_models import scaled

RAW = {"input_mean": 0, "input_std": 1 / 255}


class Corners(nn.Module):
    """Some of a patch's own pixels, so that a row shows where it was cut."""

    def forward(self, images):
        return images[:, :, [0, 30, -1]][..., [0, 17, -1]].flatten(1)


def scan(path, mpp, size_um=(224, 448), seed=0):
    rgb = synthetic.tissue(*(round(side / mpp) for side in size_um), seed)
    return synthetic.write_svs(path, rgb, mpp, compression="zlib"), rgb


@given(st.floats(0, 0.9), st.sampled_from([2, 4]), st.sets(st.tuples(*[st.integers(0, 50)] * 2)))
def test_children_form_a_grid_from_which_their_parents_follow(overlap, split, cells):
    stride = stride_um(overlap)
    centers = 112 + stride * np.array(sorted(cells), np.int64).reshape(-1, 2)[:, ::-1]
    found = nesting.children(centers, stride, split)
    assert len(np.unique(found, axis=0)) == len(centers) * split**2
    assert len(np.unique(found % (stride // split))) <= 1
    np.testing.assert_array_equal(nesting.parents(found, stride), centers)
    np.testing.assert_array_equal(nesting.parent_of(found, stride), centers.repeat(split**2, 0))


@pytest.mark.parametrize(("mpp", "side"), [(0.25, 224), (0.2527, 224), (0.25, 97), (0.26, 300)])
def test_fine_patches_are_area_means_on_nested_grids(tmp_path, mpp, side):
    path, rgb = scan(tmp_path / "a.svs", mpp)
    summary = extract(
        path, tmp_path / "s", encoder=Corners(), scales="10,20,40", patch_px=side, **RAW
    )
    slide = featstore.open_store(tmp_path / "s")["a"]
    assert summary.embeddings == 2 + 8 + 32
    quarters = [[56, 56], [168, 56], [56, 168], [168, 168]]
    np.testing.assert_allclose(slide.centers_of("20x")[:4] * mpp, quarters)
    assert [slide.on_grid_of(s).sampling.stride_um for s in (10, 20, 40)] == [224, 112, 56]
    padded = np.pad(rgb, ((400, 400), (400, 400), (0, 0)), constant_values=255)
    for name, ratio in (("20x", 0.5 / mpp), ("40x", 0.25 / mpp)):
        for row in (0, 5, -1):
            corner = slide.centers_of(name)[row] - side // 2 * ratio + 400
            left, top = corner.astype(int)
            near = padded[top : top + 700, left : left + 700]
            patch = torch.tensor(oracles.area_means(near, *corner % 1, ratio, side))
            expected = Corners()(patch.permute(2, 0, 1)[None])[0]
            np.testing.assert_allclose(slide.features(name)[row], expected, atol=0.51)


def test_sets_added_in_any_order_are_those_of_one_run(tmp_path):
    path, _ = scan(tmp_path / "a.svs", 0.25)
    options = {"encoder": Corners(), "overlap": 0.1, **RAW}
    extract(path, tmp_path / "one", scales="10,20,40", **options)
    extract(path, tmp_path / "grown", scales=40, **options)
    for scale in (10, 20):
        extract(path, tmp_path / "grown", scales=scale, add=True, encoder=Corners(), **RAW)
    one, grown = (featstore.open_store(tmp_path / name)["a"] for name in ("one", "grown"))
    for name in ("10x", "20x", "40x"):
        np.testing.assert_array_equal(one.centers_of(name), grown.centers_of(name))
        np.testing.assert_array_equal(one.features(name), grown.features(name))
    assert extract(path, tmp_path / "one", scales="10,20,40", **options).skipped == ["a"]


def test_a_scan_over_five_percent_too_coarse_fails_for_that_set_alone(tmp_path):
    scan(tmp_path / "in/fine.svs", 0.524)
    scan(tmp_path / "in/coarse.svs", 0.53)
    for _ in range(2):
        summary = extract(tmp_path / "in", tmp_path / "s", encoder=Corners(), scales="10,20", **RAW)
        assert not summary.ok and [*summary.errors] == ["coarse"]
        assert "0.53 µm/px it is too coarse for 20x" in summary.errors["coarse"]
    store = featstore.open_store(tmp_path / "s")
    assert (store["fine"].feature_sets, store["coarse"].feature_sets) == (["10x", "20x"], ["10x"])
    alone = extract(tmp_path / "in", tmp_path / "t", encoder=Corners(), scales=20, **RAW)
    assert (alone.extracted, alone.failed) == (["fine"], ["coarse"])


def test_a_damaged_fine_grid_is_repaired(tmp_path):
    path, _ = scan(tmp_path / "a.svs", 0.5)
    extract(path, tmp_path / "s", encoder=Corners(), scales=10, **RAW)
    options = {"encoder": Corners(), "scales": 20, **RAW}
    extract(path, tmp_path / "s", add=True, **options)
    before = featstore.open_store(tmp_path / "s")["a"].centers_of("20x")
    (tmp_path / "s/slides/a/centers-2/c/0/0").write_bytes(b"")
    assert extract(path, tmp_path / "s", repair=True, **options).extracted == ["a"]
    np.testing.assert_array_equal(featstore.open_store(tmp_path / "s")["a"].centers_of(20), before)


def test_three_encoders_with_their_own_stains_read_the_slide_once(tmp_path, monkeypatch):
    path, rgb = scan(tmp_path / "a.svs", 1, (224, 224))
    vit, first = tiny_models.timm_vit(tmp_path / "first")
    _, second = tiny_models.transformers_vit(tmp_path / "second")
    boxes, read = [], Canvas.read

    def noted(canvas, box, *rest):
        boxes.extend([box] * (canvas.slide.geometry.size is not None))  # not the probe's slides
        return read(canvas, box, *rest)

    monkeypatch.setattr(Canvas, "read", noted)
    options = {"scales": 10, "precision": "float32"}
    extract(path, tmp_path / "one", encoder=first, stain="vahadane", **options)
    alone = len(boxes)
    extract(path, tmp_path / "s", encoder=["timm/resnet50.tv_in1k", first, second], **options)
    assert len(boxes) == 2 * alone
    store = featstore.open_store(tmp_path / "s")
    stains = {name: recipe.stain for name, recipe in store.space.sets.items()}
    assert stains == {"resnet50.tv_in1k-10x": "vahadane", "first-10x": "none", "second-10x": "none"}
    expected = vit.forward_features(scaled(rgb[None].copy()))[:, 0].detach()
    np.testing.assert_allclose(store["a"].features("first"), expected, atol=2e-3)


def test_another_lab_follows_the_recipe_with_its_overrides_from_a_pack(tmp_path):
    (a, _), (b, _) = (scan(tmp_path / f"{name}.svs", 0.5, seed=n) for n, name in enumerate("ab"))
    _, folder = tiny_models.timm_vit(tmp_path / "vit")
    recipe = {"pooling": "cls+mean", "patch_px": 256, "resize_px": 224, "scales": 20}
    extract(a, tmp_path / "ours", encoder=folder, **recipe)
    with pytest.raises(FeatureSpaceError, match="resize at 20x: 224 against none"):
        extract(b, tmp_path / "ours", encoder=folder, **recipe | {"resize_px": None})
    with pytest.raises(SettingsError, match="Leave out --pooling"):
        extract(b, tmp_path / "theirs", like=tmp_path / "ours", pooling="cls")
    _, other = tiny_models.timm_vit(tmp_path / "other", num_heads=4)
    with pytest.raises(FeatureSpaceError, match="another architecture"):
        extract(b, tmp_path / "theirs", like=tmp_path / "ours", encoder=other)

    packed = pack(tmp_path / "ours", tmp_path / "ours.zip", encoder=folder)
    assert any("licence of vit" in line and line.endswith("mit") for line in packed.reveals)
    extract(b, tmp_path / "theirs", like=tmp_path / "ours.zip")
    merge([tmp_path / "ours.zip", tmp_path / "theirs"], tmp_path / "both")
    both = featstore.open_store(tmp_path / "both")
    assert [slide.features(20).shape for slide in both.slides()] == [(8, 48)] * 2


REMOTE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class Model(transformers.ViTModel):
    pass
"""


def test_remote_code_runs_only_for_an_encoder_that_the_user_names(tmp_path, monkeypatch):
    path, _ = scan(tmp_path / "a.svs", 0.5)
    vit, folder = tiny_models.transformers_vit(tmp_path / "model")
    save_file(vit.state_dict(), folder / "model.safetensors")
    (folder / "own.py").write_text(REMOTE.format(mark=str(tmp_path / "ran")))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModel": "own.Model"}})
    )
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    with pytest.raises(FeatstoreError, match="--trust-remote-code"):
        extract(path, tmp_path / "s", encoder=folder, scales=20)
    assert not (tmp_path / "ran").exists()

    real = transformers.AutoModel.from_pretrained
    loads = Mock(side_effect=lambda _, **options: real(folder, **options))
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", loads)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, f: str(folder / f))
    extract(path, tmp_path / "s", encoder="lab/model", scales=20, trust_remote_code=True)
    assert (tmp_path / "ran").exists() and loads.call_count == 1
    with pytest.raises(FeatureSpaceError, match="both --encoder and --trust-remote-code"):
        extract(path, tmp_path / "t", like=tmp_path / "s", trust_remote_code=True)
    assert loads.call_count == 1
    assert check_probe(tmp_path / "s", encoder="lab/model", trust_remote_code=True).ok


def test_dask_workers_get_the_encoders(tmp_path):
    from distributed import Client

    path, _ = scan(tmp_path / "a.svs", 0.5)
    options = {"encoder": [tiny_models.timm_vit(tmp_path / "vit")[1], Corners()], "scales": 20}
    extract(path, tmp_path / "here", **options, **RAW)
    with Client(
        processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None
    ) as client:
        assert (
            extract(path, tmp_path / "there", scheduler=client, **options, **RAW).embeddings == 16
        )
    here, there = (featstore.open_store(tmp_path / name)["a"] for name in ("here", "there"))
    for name in ("vit", "Corners"):
        assert oracles.cosines(here.features(name), there.features(name)).min() > 0.999


def test_real_dinov2_at_20x_gives_the_rows_of_timm_and_transformers(samples, tmp_path):
    """On one location of the slide, whose pixels OpenSlide reads for the libraries."""
    path = next(samples.rglob("CMU-1-Small-Region.svs"))
    box = [[1000, 1000], [1250, 1000], [1250, 1250], [1000, 1250], [1000, 1000]]
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [box]}}
    (tmp_path / f"{path.stem}.geojson").write_text(json.dumps(outline | {"properties": {}}))
    options = {"annotations": tmp_path, "regions_only": True, "name": ["timm", "hf"], "scales": 20}
    extract(path, tmp_path / "s", encoder=["dinov2-s-reg", "facebook/dinov2-small"], **options)
    slide = featstore.open_store(tmp_path / "s")[path.stem]
    mpp = slide.record.geometry.mpp[0]
    pixels = scaled(np.stack([oracles.level0_patch(path, c, 0.5, mpp) for c in slide.centers[:2]]))
    theirs = timm.create_model("vit_small_patch14_reg4_dinov2.lvd142m", True, img_size=224).eval()
    other = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    with torch.no_grad():
        expected = {"timm": theirs(pixels), "hf": other(pixels).pooler_output}
    assert len(slide) == 4
    for name, rows in expected.items():
        assert oracles.cosines(slide.features(name)[:2], rows.numpy()).min() >= 0.999


def test_outlines_heatmaps_and_exports_follow_the_fine_grids(tmp_path):
    """Left of x = 112 µm is outlined: the first column of 20× and the first two of 40×."""
    ring = [[0, 0], [448, 0], [448, 896], [0, 896], [0, 0]]
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    for number in range(6):
        scan(tmp_path / f"in/s{number}.svs", 0.25, (224, 224), number)
        (tmp_path / f"in/s{number}.geojson").write_text(json.dumps(outline | {"properties": {}}))
    store, options = tmp_path / "s", {"encoder": Corners(), "scales": "20,40", **RAW}
    extract(tmp_path / "in", store, annotations=tmp_path / "in", **options)
    slide = featstore.open_store(store)["s0"]
    for name, inside, cell in (("20x", 2, 448), ("40x", 8, 224)):
        view = slide.on_grid_of(name)
        assert rows_in_region(view, "any", 1).sum() == inside
        np.testing.assert_allclose(cell_size(view, view.centers), cell)
        for kind in ("trident", "stamp"):
            out, back = tmp_path / f"{kind}-{name}", tmp_path / f"{kind}-{name}.zarr"
            export(store, out, format=kind, scale=name, region="tissue")
            import_features(next(out.rglob("*.h5")).parent, back, format=kind)
            again = featstore.open_store(back)["s0"]
            np.testing.assert_array_equal(again.features(name), slide.features(name))
            np.testing.assert_allclose(again.centers, view.centers)
