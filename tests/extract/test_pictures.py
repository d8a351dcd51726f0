import json

import numpy as np
from PIL import Image

import featstore
from featstore.pixels.inputs import gather
from tests import synthetic
from tests.stores import run

SCENE = synthetic.tissue(224, 224)


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(SCENE).save(path)
    return path


def test_pictures_are_slides_unless_they_lie_beside_slides(tmp_path):
    crop, thumbnail = save(tmp_path / "crops/c.png"), save(tmp_path / "scans/small/a.jpg")
    synthetic.write_svs(tmp_path / "scans/a.svs", SCENE, 1, compression="zlib", power=40)
    options = ["--store", tmp_path / "s", "--mpp", 1, "--scales", 10, "--stain", "none", "--json"]
    done = run("extract", crop.parent, tmp_path / "scans", *options)
    summary, store = json.loads(done.stdout), featstore.open_store(tmp_path / "s")
    assert (summary["extracted"], summary["passed_over"]) == (["a", "c"], [str(thumbnail)])
    assert "1 picture beside the slides passed over" in done.stderr
    np.testing.assert_array_equal(store["c"].features(10), store["a"].features(10))
    assert "40× objective lens" in done.stderr and list(summary["notes"]) == ["a"]
    assert store["a"].record.geometry.objective_power == 40


def test_a_named_picture_counts_and_a_watch_waits_for_the_slide(tmp_path):
    picture = save(tmp_path / "label.png")
    assert gather(tmp_path, watching=True).sources == []
    assert len(gather(tmp_path, watching=True, mpp=1).sources) == 1
    (tmp_path / "a.svs").touch()
    found = gather([tmp_path, picture])
    assert ([source.id for source in found.sources], found.passed_over) == (["a", "label"], [])
