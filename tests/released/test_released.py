"""Every release must open the synthetic files of every format version."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import featstore
import featstore_heads
from featstore.exchange import merge
from featstore.extract import extract
from featstore.runtime import has_onednn
from featstore.store.records import FORMAT_VERSION
from featstore.tables.columns import read_table
from tests import oracles, synthetic
from tests.released.make import MASK, PROBE, ROWS, SCALES, THUMBNAIL, features
from tests.stores import TUMOR, centers


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def released(request):
    return Path(__file__).with_name(f"v{request.param}")


@pytest.mark.parametrize("name", ["store.zip", "pack.zip"])
@pytest.mark.parametrize("how", ["in place", "unzipped", "merged"])
def test_a_store_reads_as_it_was_written(released, tmp_path, name, how):
    if how == "unzipped":
        shutil.unpack_archive(released / name, tmp_path)
    if how == "merged":
        merge(released / name, tmp_path)
    store = featstore.open_store(released / name if how == "in place" else tmp_path)
    assert featstore.verify(store).ok
    assert (store.slide_ids, featstore.info(store).empty) == (sorted(ROWS), ["blank"])
    recipe = store.space.sets["10x"]
    assert (recipe.stain, recipe.stain_target.strength) == ("vahadane", (2, 1))
    np.testing.assert_array_equal(store.probe["5x"], PROBE)
    for number, (slide_id, rows) in enumerate(ROWS.items()):
        slide = store[slide_id]
        assert (slide.record.patient, slide.record.origin) == (f"P{number}", "north")
        assert slide.outlines == ([TUMOR] if slide_id == "long" else [])
        np.testing.assert_array_equal(slide.centers, centers(rows))
        np.testing.assert_array_equal(slide.mask, MASK)
        np.testing.assert_array_equal(slide.thumbnail, THUMBNAIL)
        for scale in SCALES:
            np.testing.assert_array_equal(slide.features(scale), features(slide_id, scale))


def test_failures_and_packed_labels_are_read(released):
    assert featstore.info(released / "store.zip").failed == {"broken": "It is truncated."}
    table = read_table(released / "pack.zip", {"slide": ["slide"], "y": ["y"]})
    found = {row.cells["slide"]: int(row.cells["y"]) for row in table.rows}
    assert found == {slide: number % 2 for number, slide in enumerate(ROWS)}


def test_a_model_scores_as_it_did(released, tmp_path):
    scored = featstore_heads.score(
        released / "model.zip", released / "pack.zip", out=tmp_path / "s"
    )
    with (released / "scores.csv").open(encoding="utf-8") as file:
        then = {row["slide"]: float(row["probability"]) for row in csv.DictReader(file)}
    assert {row["slide"]: row["probability"] for row in scored.rows} == pytest.approx(
        then, abs=1e-5
    )


@pytest.mark.skipif(not has_onednn(), reason="8 bits need an x86 CPU with AVX2")
def test_an_int8_store_of_version_1_takes_new_slides_with_the_same_rows(tmp_path):
    """Version 1 wrote it from the same pixels, on a CPU that was made to add as VNNI does."""
    shutil.unpack_archive(Path(__file__).with_name("v1") / "int8.zip", tmp_path / "s")
    slide = synthetic.write_svs(
        tmp_path / "b.svs", synthetic.tissue(224, 448), 1, compression="lzw"
    )
    assert extract(slide, tmp_path / "s", precision="int8", scales=10).extracted == ["b"]
    store = featstore.open_store(tmp_path / "s")
    assert oracles.cosines(store["a"].features(10), store["b"].features(10)).min() > 0.999
