"""Quality per location, slides that are not H&E, and stores of the older tissue rule."""

import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import ndimage

import featstore
from featstore.edit import rename
from featstore.exchange import merge, pack
from featstore.extract import extract, preview, previous
from featstore.pixels.settings import choose_stain
from featstore.pixels.survey import survey
from featstore.slides.reader import ArrayReader
from featstore.slides.slide import Slide
from featstore.store import Geometry
from featstore_cli.commands import main
from tests import synthetic
from tests.extract.test_job import outline, quick

VAHADANE = choose_stain("vahadane", None)


def inked():
    """A row of six locations at 1 µm/px. Red ink covers the fourth and fifth."""
    scene = synthetic.tissue(224, 1344)
    scene[:, 672:1120] = scene[:, 672:1120] * np.array([0.8, 0.08, 0.15])
    return scene


def restained(haematoxylin, eosin, side=672):
    """The synthetic tissue, with these optical densities in place of its two stains."""
    amounts = -np.log(synthetic.tissue(side, side).clip(1) / 255) @ np.linalg.pinv(synthetic.STAINS)
    return (255 * np.exp(-amounts.clip(0) @ [haematoxylin, eosin])).round().astype(np.uint8)


def surveyed(rgb):
    return survey(Slide(ArrayReader(rgb), Geometry(mpp=(1, 1))), 224, VAHADANE)


@pytest.fixture(scope="module")
def first_rule(tmp_path_factory):
    root = tmp_path_factory.mktemp("rule-1")
    synthetic.write_svs(root / "slides/a.svs", inked()[:, :1120], 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(previous, "TISSUE_RULE", 1)
        quick(root / "slides", root / "s", annotations=outline(root / "drawn/a.geojson"))
    return root


@pytest.fixture
def old(first_rule, tmp_path):
    """The slides, and a store of them that tissue rule 1 made."""
    shutil.copytree(first_rule, tmp_path, dirs_exist_ok=True)
    return tmp_path / "slides", tmp_path / "s"


def test_the_stain_fit_is_the_one_that_rule_1_gave():
    released = [0.6131, 0.7315, 0.2984, 0.0891, 0.8293, 0.5517, 1.5886, 4.0802]
    assert surveyed(inked()).stain.stains.numbers() == pytest.approx(released, abs=2e-4)


def test_a_rerun_skips_old_slides_and_adds_new_ones_and_info_tells_them_apart(old):
    slides, store = old
    synthetic.write_svs(slides / "b.svs", synthetic.tissue(224, 224), 1)
    done = quick(slides, store)
    assert (done.skipped, done.extracted) == (["a"], ["b"])
    assert featstore.info(store).tissue_rules == {"a": 1, "b": 2}
    said = CliRunner().invoke(main, ["info", str(store)]).output
    assert "tissue rule 1: 1 slide (a); `extract --redo-tissue`" in said
    assert "tissue rule 2: 1 slide (b)" in said
    assert featstore.open_store(store)["a"].quality is None
    table = featstore.open_store(store).to_pandas()
    assert table["tissue"].isna().tolist() == [True] * 5 + [False]


def test_a_redo_drops_the_ink_and_moves_no_other_row(old):
    slides, store = old
    before = featstore.open_store(store)["a"].features("10x")
    assert quick(slides, store, redo_tissue=True).extracted == ["a"]
    slide = featstore.open_store(store)["a"]
    assert slide.centers[:, 0].tolist() == [112, 336, 560]
    np.testing.assert_allclose(slide.features("10x"), before[:3], rtol=2e-3, atol=1e-4)
    assert (slide.sampling.tissue_rule, len(slide.outlines)) == (2, 1)
    assert quick(slides, store, redo_tissue=True).skipped == ["a"]


def test_added_sets_keep_the_old_locations_and_a_redo_loses_no_set(old):
    slides, store = old
    quick(slides, store, add=True, name="raw", stain="none")
    assert len(featstore.open_store(store)["a"].features("raw-10x")) == 5
    assert "would lose raw-10x" in quick(slides, store, redo_tissue=True).errors["a"]
    assert extract(slides, store, like=store, redo_tissue=True).ok
    slide = featstore.open_store(store)["a"]
    assert [len(slide.features(name)) for name in ("10x", "raw-10x")] == [3, 3]
    assert len(slide.quality["ink"]) == 3


def test_adding_a_set_uses_the_stored_mask_and_still_refuses_another_stain(tmp_path, monkeypatch):
    slides, store = tmp_path / "slides", tmp_path / "s"
    synthetic.write_svs(slides / "he.svs", synthetic.tissue(224, 224), 1)
    synthetic.write_svs(
        slides / "ihc.svs", restained((0.65, 0.7, 0.29), (0.27, 0.57, 0.78), 224), 1
    )
    assert quick(slides, store, stain="none").ok
    monkeypatch.delattr("featstore.pixels.overview.find_tissue")
    done = quick(slides, store, add=True, name="normalised")
    assert done.extracted == ["he"]
    assert "--assume-he" in done.errors["ihc"]


def test_no_set_is_added_to_a_slide_whose_centres_are_damaged(tmp_path):
    path, store = synthetic.write_svs(tmp_path / "a.svs", inked(), 1), tmp_path / "s"
    quick(path, store)
    chunk = store / "slides/a/centers/c/0/0"
    written = chunk.stat()
    chunk.write_bytes(bytes(written.st_size))
    os.utime(chunk, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert "--repair" in quick(path, store, add=True, name="raw", stain="none").errors["a"]
    assert quick(path, store, repair=True).ok
    assert quick(path, store, add=True, name="raw", stain="none").ok
    assert len(featstore.open_store(store)["a"].features("raw-10x")) == 4


def test_a_finer_grid_that_is_added_has_the_quality_of_its_10x_locations(tmp_path):
    scene = synthetic.tissue(448, 896)
    scene[:, 700:] = 244
    path, store = synthetic.write_svs(tmp_path / "a.svs", scene, 0.5), tmp_path / "s"
    quick(path, store)
    quick(path, store, scales="20", add=True)
    slide = featstore.open_store(store)["a"]
    fine, coarse = slide.on_grid_of("20x"), slide.quality["tissue"]
    assert coarse[0] > coarse[1]
    assert (
        fine.quality["tissue"].tolist() == coarse[(fine.centers[:, 0] > 448).astype(int)].tolist()
    )


def test_a_repair_keeps_the_old_rule(old):
    slides, store = old
    shutil.rmtree(store / "slides/a/centers")
    assert quick(slides, store, repair=True).extracted == ["a"]
    slide = featstore.open_store(store)["a"]
    assert (len(slide), slide.sampling.tissue_rule) == (5, 1)


def test_quality_is_measured_per_location_and_travels_with_the_slide(tmp_path):
    scene = synthetic.tissue(448, 1120, grain=3)
    scene[:, 224:448] = ndimage.gaussian_filter(scene[:, 224:448], 3, axes=(0, 1))
    scene[:, 560:] = 244
    path, store = synthetic.write_svs(tmp_path / "a.svs", scene, 1), tmp_path / "s"
    quick(path, store)
    quality = featstore.open_store(store)["a"].quality
    assert quality["tissue"] == pytest.approx([1, 1, 0.5] * 2, abs=0.15)
    assert not quality["ink"].any()
    sharp, blurred, half = quality["sharpness"].reshape(2, 3).T
    assert blurred.max() < 0.7 * sharp.min()
    assert half == pytest.approx(sharp, rel=0.1)
    shown = preview(path, tmp_path / "preview").slides[0].quality
    assert shown["sharpness"] == pytest.approx(np.median(quality["sharpness"]))

    quick(path, store, scales="5", add=True)
    shutil.rmtree(store / "slides/a/quality")
    assert featstore.verify(store).damaged
    assert quick(path, store, repair=True).ok
    rename(store, "a", "b")
    pack(store, tmp_path / "pack.zip")
    merge(tmp_path / "pack.zip", tmp_path / "merged")
    table = featstore.open_store(tmp_path / "merged").to_pandas()
    for name, values in quality.items():
        np.testing.assert_array_equal(table[name], values)


def test_a_finer_first_grid_has_the_quality_of_its_10x_locations(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(448, 448), 0.5)
    found = {}
    for scale in ("10", "20"):
        quick(path, tmp_path / scale, scales=scale)
        found[scale] = featstore.open_store(tmp_path / scale)["a"].quality
    for name, values in found["10"].items():
        assert found["20"][name] == pytest.approx(values.repeat(4), rel=0.02)


@pytest.mark.parametrize(
    ("haematoxylin", "eosin", "is_he"),
    [
        pytest.param((0.1, 0.11, 0.05), (0.03, 0.16, 0.06), True, id="faded"),
        pytest.param((0.16, 0.93, 0.33), (0.16, 0.93, 0.33), True, id="eosin alone"),
        pytest.param((0.8, 1.1, 1.3), (0.16, 0.93, 0.33), True, id="melanin"),
        pytest.param((0.65, 0.7, 0.29), (0.1, 1.2, 0.95), True, id="blood"),
        pytest.param((0.65, 0.7, 0.29), (0.27, 0.57, 0.78), False, id="DAB"),
        pytest.param((0.65, 0.7, 0.29), (0.2, 0.21, 0.09), False, id="haematoxylin alone"),
        pytest.param((0.65, 0.7, 0.33), (0.17, 0.2, 0.12), False, id="a trace of DAB"),
        pytest.param((0.3, 0.85, 0.5), (0.85, 0.5, 0.2), False, id="trichrome"),
    ],
)
def test_only_he_passes_as_he(haematoxylin, eosin, is_he):
    found = surveyed(restained(haematoxylin, eosin))
    assert (len(found.centers), found.overview.is_he) == (9, is_he)


def test_another_stain_fails_unless_it_is_left_as_it_is_or_declared_he(tmp_path):
    dab = restained((0.65, 0.7, 0.29), (0.27, 0.57, 0.78), 224)
    path = synthetic.write_svs(tmp_path / "ihc.svs", dab, 1)
    error = quick(path, tmp_path / "s").errors["ihc"]
    assert "--stain none" in error and "--assume-he" in error
    seen = preview(path, tmp_path / "preview").slides[0]
    assert "--stain none" in seen.error
    assert "tissue" in seen.pictures and "after" not in seen.pictures
    assert quick(path, tmp_path / "s", assume_he=True).extracted == ["ihc"]
    assert quick(path, tmp_path / "s").skipped == ["ihc"]
    assert quick(path, tmp_path / "raw", stain="none").extracted == ["ihc"]
    masks = [featstore.open_store(tmp_path / name)["ihc"].mask for name in ("s", "raw")]
    np.testing.assert_array_equal(*masks)


def test_mislabelled_colours_are_not_repainted(samples, tmp_path):
    seen = preview(samples / "faults/vips-rgbjpeg.tif", tmp_path, mpp=1).slides[0]
    assert "--stain none" in seen.error
