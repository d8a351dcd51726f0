"""What a second run does with a slide whose file or manifest row has changed."""

import json
import shutil

import pytest

import featstore
from featstore.encoders.resnet50.network import Backbone
from featstore.errors import FeatstoreError
from featstore.slides.discovery import SlideSource
from tests import synthetic
from tests.extract.test_job import outline, quick, without_network


def listed(slides, store, cells):
    (slides / "list.csv").write_text(f"path,mpp,patient\na.svs,{cells}\n")
    return without_network([], store, manifest=slides / "list.csv")


def test_a_corrected_patient_is_taken_over_and_a_dropped_override_is_refused(slides, tmp_path):
    store = tmp_path / "s"
    assert "finer than any scanner" in listed(slides, store, "0.0005,").errors["a"]
    listed(slides, store, "1,P1")
    assert listed(slides, store, "1,P2").skipped == ["a"]
    assert listed(slides, store, "1,#N/A").ok
    assert featstore.open_store(store)["a"].record.patient == "P2"
    assert "at 1 µm/px, not at 0.5" in listed(slides, store, ",P2").errors["a"]


def test_a_slide_that_was_empty_at_a_wrong_scale_is_redone(slides, tmp_path):
    assert listed(slides, tmp_path / "s", "0.05,").empty == ["a"]
    assert listed(slides, tmp_path / "s", "0.5,").extracted == ["a"]


def test_a_sound_copy_replaces_a_corrupt_one_and_keeps_the_outlines(tmp_path):
    path, store = tmp_path / "a.svs", tmp_path / "s"
    sound = synthetic.write_svs(path, synthetic.tissue(448, 896), 1).read_bytes()
    synthetic.corrupt_tile(path, 0)
    without_network(path, store, annotations=outline(tmp_path / "drawn/a.geojson"))
    assert featstore.open_store(store)["a"].record.dropped == 4
    synthetic.write_svs(path, synthetic.tissue(448, 448), 1)
    assert "different file" in without_network(path, store).errors["a"]
    path.write_bytes(sound)
    assert without_network(path, store).extracted == ["a"]
    slide = featstore.open_store(store)["a"]
    assert (len(slide), slide.record.dropped, len(slide.outlines)) == (8, 0, 1)


def test_a_file_without_areas_erases_no_outlines(slides, tmp_path):
    folder = outline(tmp_path / "drawn/a.geojson")
    without_network(slides, tmp_path / "s", annotations=folder)
    (folder / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": []}))
    assert (
        "keeps the outlines"
        in without_network(slides, tmp_path / "s", annotations=folder).errors["a"]
    )
    assert len(featstore.open_store(tmp_path / "s")["a"].outlines) == 1


def test_a_moved_archive_is_skipped_and_read_only_once_more(slides, tmp_path, monkeypatch):
    without_network(slides, tmp_path / "s")
    moved = shutil.copytree(slides, tmp_path / "moved")
    assert without_network(moved, tmp_path / "s").skipped == ["a", "b"]
    monkeypatch.delattr(SlideSource, "fingerprint")
    assert without_network(moved, tmp_path / "s").skipped == ["a", "b"]


def test_a_failing_device_and_a_mistyped_folder_are_no_slides_fault(slides, tmp_path, monkeypatch):
    encode = Backbone.__call__

    def broken(self, pixels):
        if len(pixels) == 2:  # a slide's rows, and not the probe's three
            raise RuntimeError("CUDA error: an illegal memory access")
        return encode(self, pixels)

    monkeypatch.setattr(Backbone, "__call__", broken)
    for precision in ("auto", "float32"):
        with pytest.raises(FeatstoreError, match="device failed: CUDA error"):
            quick(slides, tmp_path / "s", precision=precision, device="cpu")
    with pytest.raises(FeatstoreError, match="no file or folder"):
        quick(tmp_path / "slids", tmp_path / "s")
    assert featstore.info(tmp_path / "s").failed == {}
