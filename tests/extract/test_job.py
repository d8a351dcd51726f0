import errno
import itertools
import json
import os
import shutil
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import featstore
from featstore.encoders.resnet50.network import Backbone
from featstore.errors import FeatstoreError, FeatureSpaceError, SettingsError, StoreError
from featstore.extract import bottleneck, extract
from featstore.pixels import canvas
from featstore.pixels.patches import PatchCutter
from featstore.pixels.stopwatch import STAGES
from tests import oracles, synthetic

LEFT_HALF = [[0, 0], [448, 0], [448, 448], [0, 448], [0, 0]]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "s.zarr"


def quick(slides, store, **options):
    return extract(slides, store, **{"scales": "10"} | options)


def without_network(slides, store, **options):
    """For tests of what a job does with slides, whatever their rows: those are mean colours."""
    colours = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    scaling = {"input_mean": 0.5, "input_std": 0.25}
    return quick(slides, store, encoder=colours, stain="vahadane", **scaling | options)


def files(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def outline(path, ring=LEFT_HALF):
    path.parent.mkdir(exist_ok=True)
    properties = {"objectType": "annotation", "classification": {"name": "Tumor"}}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    path.write_text(json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
    return path.parent


def test_bad_slides_fail_alone_and_a_rerun_does_only_what_is_left(slides, store):
    synthetic.write_svs(slides / "blank.svs", synthetic.glass(500, 500), 0.5)
    synthetic.write_svs(slides / "unscaled.svs", synthetic.tissue(448, 448), None)
    (slides / "junk.svs").write_text("junk")
    first = quick([slides, slides / "gone.svs"], store)
    assert (first.extracted, first.empty) == (["a", "b"], ["blank"])
    assert first.failed == ["gone", "junk", "unscaled"]
    assert "unscaled.svs" in first.errors["unscaled"] and "--mpp" in first.errors["unscaled"]
    assert not first.ok
    assert sorted(featstore.info(store).failed) == first.failed
    for data in files(store).values():
        assert str(slides.parent).encode() not in data and b"SCANNERTEXT" not in data

    second = quick(slides, store, mpp=0.5)
    assert (second.extracted, second.skipped) == (["unscaled"], ["a", "b", "blank"])
    assert sorted(featstore.info(store).failed) == ["gone", "junk"]
    assert featstore.verify(store).ok

    third = quick(slides, store, mpp=0.25)
    assert "at 0.5 µm/px, not at 0.25" in third.errors["unscaled"]


def test_a_slide_keeps_its_record_mask_and_thumbnail(slides, store):
    threads = torch.get_num_threads()
    extract(slides, store, precision="float32", device="cpu")
    slide = featstore.open_store(store)["a"]
    assert slide.centers.tolist() == [[224, 224], [672, 224]]
    assert slide.record.arithmetic == dict.fromkeys(["2.5x", "5x", "10x"], "float32")
    assert (slide.record.geometry.size, slide.record.sampling.stride_um) == ((896, 448), 224)
    assert (slide.mask.shape, slide.thumbnail.shape) == ((14, 28), (112, 224, 3))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"encoder": "timm/resnet50.a1_in1k"}, "encoder at 10x.*tv_in1k.*a1_in1k"),
        ({"stain": "none"}, "stain method at 10x: vahadane against none"),
        ({"stain_target": "target.png"}, "stain target"),
        ({"scales": "5,10"}, "scales.: 10x against 5x, 10x"),
        ({"overlap": 0.5}, "stride of 224 µm.*112 µm"),
    ],
)
def test_a_rerun_with_another_recipe_is_refused(slides, store, monkeypatch, options, difference):
    monkeypatch.chdir(slides)
    Image.fromarray(synthetic.tissue(200, 200)).save("target.png")
    quick(slides / "a.svs", store)
    before = files(store)
    with pytest.raises(StoreError, match=difference):
        quick(slides, store, **options)
    assert files(store) == before


def test_a_machine_that_computes_other_pixels_is_caught_by_the_probe(slides, store, monkeypatch):
    quick(slides / "a.svs", store)
    exact = canvas.area_average
    monkeypatch.setattr(canvas, "area_average", lambda *args: np.roll(exact(*args), 1, axis=1))
    with pytest.raises(FeatureSpaceError, match="does not reproduce"):
        quick(slides, store)


def test_a_replaced_file_is_not_skipped(slides, store):
    without_network(slides, store)
    before = files(store)
    shutil.copy(slides / "b.svs", slides / "a.svs")
    summary = without_network(slides, store)
    assert (summary.failed, summary.skipped) == (["a"], ["b"])
    assert "different file" in summary.errors["a"]
    assert files(store) == before


def test_a_slide_whose_record_is_lost_is_extracted_again(slides, store):
    without_network(slides, store)
    before = files(store)
    (store / "slides/a/zarr.json").unlink()
    assert without_network(slides, store).extracted == ["a"]
    assert files(store).keys() == before.keys()
    assert featstore.verify(store).ok


def test_a_full_disk_stops_the_job_and_a_rerun_finishes_it(slides, store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    without_network(slides / "a.svs", store)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
        patch.setattr(os, "fsync", full)
        without_network(slides, store)
    assert featstore.open_store(store).slide_ids == ["a"]
    assert without_network(slides, store).extracted == ["b"]


def test_a_slide_that_another_job_gives_up_is_taken_over(slides, store):
    synthetic.write_svs(slides.parent / "c.svs", synthetic.glass(64, 64), 0.5)
    without_network(slides.parent / "c.svs", store)
    b_is_done, order = threading.Event(), []

    def listen(now):
        if now.finished:
            order.append(now.finished.slide)
            b_is_done.set()

    job = threading.Thread(
        target=without_network, args=(slides, store), kwargs={"progress": listen}
    )
    with featstore.open_store(store).claim("a"):
        job.start()
        assert b_is_done.wait(120)
    job.join()
    assert order == ["b", "a"]


def test_progress_counts_up_to_the_whole_job(slides, store):
    seen = []
    summary = extract(slides, store, progress=seen.append)
    assert [now.embeddings for now in seen] == sorted(now.embeddings for now in seen)
    assert (seen[-1].embeddings, seen[-1].slides_done, seen[-1].fraction) == (12, 2, 1)
    assert seen[0].seconds_left > 0 == seen[-1].seconds_left
    assert summary.embeddings == 12


def test_a_manifest_gives_ids_scales_outlines_and_patients(slides, store):
    outline(slides / "drawn.geojson")
    (slides / "list.csv").write_text(
        "path,slide_id,mpp,annotation,patient\na.svs,007,,drawn.geojson,P1\nb.svs,,1.0,,\n"
    )
    assert without_network([], store, manifest=slides / "list.csv").extracted == ["007", "b"]
    opened = featstore.open_store(store)
    assert [o.name for o in opened["007"].outlines] == ["Tumor"]
    assert opened["007"].record.patient == "P1"
    assert (len(opened["b"]), opened["b"].record.geometry.mpp_overridden) == (8, True)


def test_outlines_are_notes_and_a_bad_file_costs_no_embeddings(slides, store, tmp_path):
    folder = outline(tmp_path / "drawn/a.geojson")
    outline(folder / "elsewhere.geojson")
    (folder / "b.geojson").write_text("{")
    summary = without_network(slides, store, annotations=folder)
    opened = featstore.open_store(store)
    assert summary.extracted == ["a", "b"] and not summary.ok
    assert "b.geojson" in summary.errors["b"]
    assert summary.unmatched_annotations == [str(folder / "elsewhere.geojson")]
    assert (len(opened["a"]), len(opened["a"].outlines), opened["b"].outlines) == (2, 1, [])
    outline(folder / "b.geojson")
    assert without_network(slides, store, annotations=folder).ok
    assert len(opened["b"].outlines) == 1


def test_regions_only_keeps_the_same_rows_inside_the_outlines(slides, store, tmp_path):
    folder = outline(tmp_path / "drawn/a.geojson")
    summary = quick(slides, store, annotations=folder, regions_only=True)
    assert (summary.extracted, summary.failed) == (["a"], ["b"])
    quick(slides / "a.svs", tmp_path / "whole")
    part, whole = featstore.open_store(store)["a"], featstore.open_store(tmp_path / "whole")["a"]
    assert part.centers.tolist() == [[224, 224]]
    assert oracles.cosines(part.features("10x"), whole.features("10x")[:1]).min() > 0.9999
    outline(folder / "a.geojson", [[2 * x, y] for x, y in LEFT_HALF])
    assert (
        "other outlines" in quick(slides, store, annotations=folder, regions_only=True).errors["a"]
    )


def test_staintools_is_a_feature_space_of_its_own(slides, store, tmp_path):
    pytest.importorskip("staintools")
    quick(slides / "a.svs", store, stain="staintools")
    quick(slides / "a.svs", tmp_path / "ours")
    theirs, ours = featstore.open_store(store), featstore.open_store(tmp_path / "ours")
    assert theirs.space.differences(ours.space) == [
        "stain method at 10x: staintools against vahadane"
    ]
    assert oracles.cosines(theirs["a"].features("10x"), ours["a"].features("10x")).min() > 0.98


def test_a_clash_of_ids_is_reported_before_any_work(slides, store):
    shutil.copy(slides / "a.svs", slides / "a.tiff")
    with pytest.raises(FeatstoreError, match=r"a\.svs, .*a\.tiff"):
        quick(slides, store)
    assert not store.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"scales": "30"},
        {"overlap": 50},
        {"mpp": 20},
        {"mpp": float("nan")},
        {"device": "gpu"},
        {"regions_only": True},
        {"stain": "macenko"},
    ],
)
def test_wrong_settings_are_refused_before_any_work(slides, store, options):
    with pytest.raises(SettingsError):
        quick(slides, store, **options)
    assert not store.exists()


@pytest.mark.parametrize("harm", ["delete", "flip", "flip unseen"])
def test_a_damaged_slide_is_repaired_and_keeps_its_outlines(slides, store, tmp_path, harm):
    without_network(slides, store, annotations=outline(tmp_path / "drawn/a.geojson"))
    chunk = store / "slides/a/10x/c/0/0"
    data, written = chunk.read_bytes(), chunk.stat().st_mtime_ns
    chunk.unlink()
    if harm != "delete":
        chunk.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    if harm == "flip unseen":
        os.utime(chunk, ns=(written, written))
    summary = without_network(slides, store, repair=harm == "flip unseen")
    assert (summary.extracted, summary.skipped) == (["a"], ["b"])
    assert featstore.verify(store).ok
    assert len(featstore.open_store(store)["a"].outlines) == 1


@pytest.mark.parametrize("where", ["encoder", "cutting"])
def test_running_out_of_device_memory_means_a_smaller_batch(tmp_path, store, monkeypatch, where):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(448, 896), 1)
    quick(path, tmp_path / "roomy", device="cpu")
    encode, gather, calls = Backbone.__call__, PatchCutter._gather, itertools.count()

    def tight_encoder(self, pixels):
        if len(pixels) > 1:
            raise torch.OutOfMemoryError
        return encode(self, pixels)

    def tight_gather(self, tiles, centers, view):
        if len(centers) > 1 and next(calls) == 1:
            raise torch.OutOfMemoryError
        return gather(self, tiles, centers, view)

    if where == "encoder":
        monkeypatch.setattr(Backbone, "__call__", tight_encoder)
    else:
        monkeypatch.setattr(PatchCutter, "_gather", tight_gather)
    assert quick(path, store, device="cpu").extracted == ["a"]
    tight, roomy = (featstore.open_store(s)["a"].features(10) for s in (store, tmp_path / "roomy"))
    assert oracles.cosines(tight, roomy).min() > 0.9999


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({"reading": 9, "encoding": 190}, "Encoding is the limit"),
        ({"reading": 300, "encoding": 60}, "busy 30% of the time; reading"),
        ({"writing": 90, "encoding": 60}, "faster disk"),
        ({"reading": 2, "encoding": 20}, "mostly waited"),
    ],
)
def test_advice_names_the_stage_that_held_the_job_back(stages, words):
    assert words in bottleneck.advice(dict.fromkeys(STAGES, 0) | stages, 100, 2, gpu=False)
