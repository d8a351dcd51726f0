"""A store gains encoders and scales, and its old rows stay as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import featstore
from featstore.edit import remove, rename
from featstore.errors import FeatureSpaceError, UnknownNameError
from featstore.exchange import export, merge, pack
from featstore.extract import check_probe, extract
from featstore.pixels.canvas import Canvas
from featstore.store import documents
from tests import synthetic
from tests.kills import killed_copies
from tests.stores import forge, run

OTHER = "timm/resnet50.a1_in1k"


def quick(slides, store, **options):
    return extract(slides, store, **{"scales": 10, "device": "cpu"} | options)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two slides, a store of each encoder, and one that has gained the second."""
    folder = tmp_path_factory.mktemp("sets")
    for seed, name in enumerate("ab"):
        synthetic.write_svs(folder / f"slides/{name}.svs", synthetic.tissue(448, 896, seed), 0.5)
    quick(folder / "slides", folder / "first")
    quick(folder / "slides", folder / "second", encoder=OTHER, name="a1")
    shutil.copytree(folder / "first", folder / "both")
    quick(folder / "slides", folder / "both", encoder=OTHER, name="a1", add=True)
    return folder


@pytest.fixture
def copy(made, tmp_path):
    return lambda name: shutil.copytree(made / name, tmp_path / name)


def rows(store, name, slide="a"):
    return featstore.open_store(store)[slide].features(name)


def assert_both(store, made):
    assert featstore.open_store(store).feature_sets == ["10x", "a1-10x"]
    assert featstore.verify(store).ok
    for slide in "ab":
        for name, alone in (("10x", "first"), ("a1-10x", "second")):
            np.testing.assert_array_equal(rows(store, name, slide), rows(made / alone, name, slide))


def test_another_encoder_is_refused_or_added_under_its_short_name(made, copy):
    store, slides = copy("first"), made / "slides"
    with pytest.raises(FeatureSpaceError, match="--add"):
        quick(slides, store, encoder=OTHER)
    written = {path: path.stat().st_mtime_ns for path in store.glob("slides/*/*/c/*/*")}
    command = "extract", slides, "--store", store, "--scales", 10, "--encoder", OTHER, "--json"
    assert json.loads(run(*command, "--add").stdout)["embeddings"] == 4
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert featstore.info(store).feature_sets == ["10x", "resnet50.a1_in1k-10x"]
    np.testing.assert_array_equal(rows(store, "resnet50.a1_in1k"), rows(made / "second", 10))
    assert json.loads(run(*command, "--add").stdout)["skipped"] == ["a", "b"]
    assert quick(slides, store).skipped == ["a", "b"]


def test_several_encoders_read_a_slide_once(made, tmp_path, monkeypatch):
    reads, read = [], Canvas.read
    monkeypatch.setattr(Canvas, "read", lambda *given: reads.append(1) or read(*given))
    quick(made / "slides", tmp_path / "one")
    alone = len(reads)
    quick(made / "slides", tmp_path / "two", encoder=["timm/resnet50.tv_in1k", OTHER], name="tv,a1")
    assert len(reads) == 2 * alone
    for name, store in (("tv-10x", "first"), ("a1-10x", "second")):
        np.testing.assert_array_equal(rows(tmp_path / "two", name), rows(made / store, 10))


def test_a_set_takes_the_existing_locations_unless_it_asks_for_others(made, tmp_path):
    slides, store = made / "slides/a.svs", tmp_path / "s"
    quick(slides, store, overlap=0.5)
    quick(slides, store, scales=5, add=True)
    quick(slides, store, overlap=0, name="sparse", stain="none", add=True)
    slide = featstore.open_store(store)["a"]
    np.testing.assert_array_equal(slide.centers_of("5x"), slide.centers)
    sparse = featstore.open_store(made / "first")["a"].centers
    np.testing.assert_array_equal(slide.centers_of("sparse-10x"), sparse)
    assert len(slide.features("sparse-10x")) == len(sparse) < len(slide)
    assert len(featstore.open_store(store).to_pandas(feature_set="sparse")) == len(sparse)

    pack(store, tmp_path / "s.zip")
    assert extract(slides, tmp_path / "like", like=tmp_path / "s.zip", device="cpu").ok
    again = featstore.open_store(tmp_path / "like")["a"]
    for name in slide.feature_sets:
        np.testing.assert_array_equal(again.centers_of(name), slide.centers_of(name))
        np.testing.assert_array_equal(again.features(name), slide.features(name))
    assert list(check_probe(store, device="cpu").cosines) == slide.feature_sets


def test_a_set_that_some_slides_lack_is_named_everywhere(made, copy, tmp_path):
    store = copy("first")
    summary = quick(made / "slides/a.svs", store, encoder=OTHER, name="a1", add=True)
    assert summary.missing == featstore.info(store).missing == {"a1-10x": ["b"]}
    assert "1 slide(s) (b) lack a1-10x" in run("info", store).stdout
    assert "lack a1-10x" in pack(store, tmp_path / "p.zip").notes[-1]
    done = export(store, tmp_path / "out", format="stamp", feature_set="a1-10x")
    assert (done.exported, list(done.left_out)) == (["a"], ["b"])
    with pytest.raises(UnknownNameError, match="Slide b"):
        featstore.open_store(store).to_dask("a1-10x")
    assert extract(made / "slides", store, like=store, device="cpu").embeddings == 2
    assert_both(store, made)


def test_merge_joins_the_sets_of_the_same_slides(made, tmp_path):
    assert merge([made / "first", made / "second"], tmp_path / "m").joined == ["a", "b"]
    assert_both(tmp_path / "m", made)
    pack(made / "both", tmp_path / "a1.zip", sets="a1")
    assert featstore.open_store(tmp_path / "a1.zip")["a"].record.sets == ["a1-10x"]


def as_version_1(store):
    def downgrade(header):
        (name, recipe), own = (
            header["space"]["sets"].popitem(),
            ("mpp", "patch_px", "dim", "encoder", "weights"),
        )
        header["space"] = {"scales": {name: {key: recipe.pop(key) for key in own}}} | recipe
        header["format_version"] = 1

    forge(store / "zarr.json", downgrade)


def test_a_version_1_store_loses_nothing_wherever_its_migration_is_killed(made, copy):
    as_version_1(store := copy("first"))
    for killed in killed_copies(store, lambda path: merge(made / "second", path)):
        assert featstore.verify(killed).ok
        np.testing.assert_array_equal(rows(killed, "10x"), rows(made / "first", "10x"))
        merge(made / "second", killed)
        assert_both(killed, made)
    synthetic.write_svs(new := store.parent / "c.svs", synthetic.tissue(448, 448, 5), 0.5)
    assert quick(new, store).extracted == ["c"] and featstore.info(store).format_version == 1
    assert quick(made / "slides", store, encoder=OTHER, name="a1", add=True).ok
    assert_both(store, made)
    assert featstore.info(store).format_version == documents.FORMAT_VERSION


@pytest.mark.parametrize("part", ["10x", "centers", "mask", "a1-10x"])
def test_a_repair_keeps_the_other_sets(made, copy, part):
    store = copy("both")
    (store / f"slides/a/{part}/c/0/0").write_bytes(b"")
    summary = quick(made / "slides", store, repair=True)
    assert summary.ok == (part != "a1-10x")
    if not summary.ok:
        assert "--like" in summary.errors["a"]
        extract(made / "slides", store, like=store, repair=True, device="cpu")
    assert_both(store, made)


def test_ids_that_slip_by_a_row_make_no_copy_and_leave_no_note(made, copy, tmp_path):
    store, slides = copy("first"), made / "slides"
    rows = f"path,slide_id\n{slides / 'a.svs'},x\n{slides / 'b.svs'},a\n"
    (tmp_path / "list.csv").write_text(rows)
    assert "featstore rename" in quick([], store, manifest=tmp_path / "list.csv").errors["x"]
    assert featstore.open_store(store).slide_ids == ["a", "b"] and not featstore.info(store).failed


def test_a_removed_patients_failure_goes_when_the_manifest_names_it(made, copy, tmp_path):
    store, table = copy("first"), tmp_path / "list.csv"
    (tmp_path / "bad.svs").write_bytes(b"truncated")
    table.write_text(f"path,patient\n{made / 'slides/a.svs'},P1\n{tmp_path / 'bad.svs'},P1\n")
    assert list(quick([], store, manifest=table).errors) == ["bad"]
    assert "slides bad." in remove(store, patients="P1").notes[0]
    assert quick([], store, manifest=table).removed == ["a", "bad"]
    assert not featstore.info(store).failed


def test_a_rerun_knows_renamed_and_removed_slides(made, copy, tmp_path):
    store, slides = copy("first"), made / "slides"
    (tmp_path / "list.csv").write_text(f"path,slide_id\n{slides / 'a.svs'},x\n")
    assert "featstore rename" in quick([], store, manifest=tmp_path / "list.csv").errors["x"]
    rename(store, "a", "x")
    remove(store, slides="b")
    summary = quick(slides, store)
    assert (summary.ok, summary.skipped, summary.removed) == (True, ["a"], ["b"])
    quick(slides, store, encoder=OTHER, name="a1", add=True)
    assert featstore.info(store).rows == {"x": 2} and not featstore.info(store).failed
    np.testing.assert_array_equal(rows(store, "a1-10x", "x"), rows(made / "second", 10))
    assert quick(slides, store, restore=True).extracted == ["b"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_recipe_with_an_unknown_field_is_refused(copy, version):
    store = copy("first")
    if version == 1:
        as_version_1(store)
    space = lambda header: header["space"]["sets"]["10x"] if version == 2 else header["space"]  # noqa: E731
    forge(Path(store, "zarr.json"), lambda header: space(header).update(blur=2))
    with pytest.raises(FeatureSpaceError, match=r"does not know \(blur\)"):
        featstore.open_store(store)
