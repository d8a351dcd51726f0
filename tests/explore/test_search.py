import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from benchmarks.explore_stores import Tissue, grid, vector_store
from featstore import create_store, open_store, verify
from featstore.edit import remove, rename
from featstore.errors import DamagedStoreError
from featstore.exchange import pack
from featstore.explore import Searcher, search, searching
from featstore.explore.codes import Codes, Query, principal_axes, unit
from tests.explore.lab import is_marked
from tests.stores import make_store, run


def nearest(stores, slide, row, top=20):
    """scikit-learn's answer, as (slide, row) with cosines."""
    slides = [found for store in stores for found in open_store(store).slides()]
    names = [(found.id, at) for found in slides for at in range(len(found))]
    rows = np.concatenate([found.features("10x") for found in slides])
    finder = NearestNeighbors(metric="cosine", n_neighbors=min(top + 1, len(rows))).fit(rows)
    distances, places = finder.kneighbors(rows[[names.index((slide, row))]])
    pairs = zip(places[0], distances[0], strict=True)
    return {names[at]: 1 - far for at, far in pairs if names[at] != (slide, row)}


def found(result):
    return {(hit.slide, hit.row): hit.similarity for hit in result.hits}


@pytest.fixture
def indexed(tmp_path, monkeypatch):
    """A small store that is searched like a large one."""
    monkeypatch.setattr(searching, "EXACT_ROWS", 100)
    vector_store(tmp_path / "s.zarr", 4, 300, 96)
    assert not search(tmp_path / "s.zarr", "s0000", 0).exact
    return tmp_path / "s.zarr"


def test_hits_are_the_nearest_rows_of_all_stores(tmp_path):
    stores = [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    make_store(stores[0], {"a": 1, "b": 2}, rows=30)
    make_store(stores[1], {"b": 2, "c": 3}, rows=30)  # b counts once
    make_store(tmp_path / "c.zarr", {"c": 3}, rows=30)
    hits = json.loads(run("search", *stores, "--slide", "b", "--row", 7, "--json").stdout)["hits"]
    expected = nearest([stores[0], tmp_path / "c.zarr"], "b", 7)
    assert [(hit["slide"], hit["row"]) for hit in hits] == list(expected)
    assert [hit["similarity"] for hit in hits] == pytest.approx(list(expected.values()), abs=1e-5)
    assert all(hit["store"] == str(stores[hit["slide"] == "c"]) for hit in hits)
    assert not list(tmp_path.glob("*/.search"))
    others = search(stores, "b", 7, top=500, other_slides=True)
    assert len(others.hits) == 60 and {hit.slide for hit in others.hits} == {"a", "c"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("a --slide z --row 0", 1, "no slide with tissue named 'z'"),
        ("a --slide a --row 5", 2, "rows 0 to 4"),
        ("a --slide a --row -1", 2, "rows 0 to 4"),
        ("a --slide a --row 0 --top 0", 2, "at least 1"),
        ("a --slide a --row 0 --set 40x", 2, "5x, 10x"),
        ("a --slide a --row 0 --out x.png", 2, "needs --slides"),
        ("a unlike --slide a --row 0", 1, "mine against theirs"),
    ],
)
def test_refusals(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    make_store("a", {"a": 1})
    make_store("unlike", {"b": 2}, encoder="theirs")
    assert message in run("search", *arguments.split(), status=status).stderr


def test_a_row_of_zeros_is_like_nothing(tmp_path):
    store = create_store(tmp_path / "s", encoder="e", dims={"10x": 2})
    store.add_slide("a", centers=grid(3), mpp=0.5, features={"10x": [[0, 0], [1, 0], [6e4, 6e4]]})
    assert found(search(store, "a", 1)) == pytest.approx({("a", 2): 0.5**0.5, ("a", 0): 0})
    assert set(found(search(store, "a", 0)).values()) == {0}


def test_the_signs_correct_most_of_the_coarse_error():
    rows = Tissue(1000).slide(0, 600)
    axes = principal_axes(rows[300:])
    query, codes = Query.of(unit(rows[:1])[0], axes), Codes.of(rows[1:300], axes)
    error = unit(rows[1:300]) @ query.vector - codes.coarse(query)
    assert (error - codes.residual_share(query, np.arange(299))).std() < 0.75 * error.std()
    assert error.std() < 0.02


def test_above_100000_rows_an_index_finds_the_same(tmp_path):
    store = vector_store(tmp_path / "s.zarr", 10, 10_000, 128)
    assert search(store, "s0003", 9).exact and not (tmp_path / "s.zarr/.search").exists()
    searcher = Searcher(vector_store(tmp_path / "s.zarr", 11, 10_000, 128), memory=2**26)
    for slide, row in (("s0003", 9), ("s0010", 9999)):
        result, expected = searcher.search(slide, row), nearest([store], slide, row)
        assert not result.exact and found(result) == pytest.approx(expected, abs=1e-5)


def test_the_index_follows_the_store(indexed):
    searcher = Searcher(indexed, memory=2**24)
    searcher.search("s0000", 0)
    store = open_store(indexed)
    twin = store["s0000"].features("10x")[::-1]
    store.add_slide("new", centers=grid(300), mpp=0.5, features={"10x": twin})
    assert next(iter(found(searcher.search("s0000", 0)))) == ("new", 299)
    with store.claim("new"):  # as a repair does
        store.discard("new")
    store.add_slide("new", centers=grid(300), mpp=0.5, features={"10x": np.roll(twin, 5, axis=0)})
    rename(indexed, "s0001", "other")
    vector_store(indexed, 1, 300, 96)
    for result in (search(indexed, "s0000", 0), searcher.search("s0000", 0)):
        assert found(result) == pytest.approx(nearest([indexed], "s0000", 0), abs=1e-5)
    assert len(list(indexed.glob(".search/10x/*"))) == 6


@pytest.mark.parametrize("harm", ["cut", "flip", "swap", "axes"])
def test_a_damaged_index_is_mended(indexed, harm):
    axes = indexed / ".search/10x/axes"
    entries = sorted(set(axes.parent.iterdir()) - {axes})
    whole = [entry.read_bytes() for entry in entries]
    for place, (entry, data) in enumerate(zip(entries, whole, strict=True)):
        harmed = {"cut": data[:99], "flip": data[:-999] + data[:-1000:-1], "swap": whole[place - 1]}
        (axes if harm == "axes" else entry).write_bytes(harmed.get(harm, b""))
    assert found(search(indexed, "s0002", 1)) == pytest.approx(nearest([indexed], "s0002", 1))
    assert [entry.read_bytes() for entry in entries] == whole


def test_damaged_rows_are_refused_with_an_index_too(indexed):
    chunk = indexed / "slides/s0001/10x/c/0/0"
    chunk.write_bytes(b"\1\1" + chunk.read_bytes()[2:])
    with pytest.raises(DamagedStoreError, match="s0001"):
        search(indexed, "s0001", 0)


def test_the_index_is_not_packed_and_a_pack_is_searched(indexed, tmp_path):
    assert verify(indexed).ok
    pack(indexed, tmp_path / "p.zip")
    assert not [name for name in zipfile.ZipFile(tmp_path / "p.zip").namelist() if "search" in name]
    expected = pytest.approx(nearest([indexed], "s0002", 1), abs=1e-5)
    once = search(tmp_path / "p.zip", "s0002", 1)
    often = Searcher(tmp_path / "p.zip", memory=2**24).search("s0002", 1)
    assert (once.exact, often.exact) == (True, False) and found(once) == expected == found(often)


@pytest.mark.parametrize("what", [{"slides": "s03"}, {"sets": "5x"}])
def test_remove_leaves_no_index(lab, tmp_path, monkeypatch, what):
    monkeypatch.setattr(searching, "EXACT_ROWS", 10)
    store = shutil.copytree(lab / "lab.zarr", tmp_path / "s.zarr")
    searcher = Searcher(store, "10x", memory=2**24)
    assert searcher.search("s00", 0).hits and search(store, "s00", 0, feature_set="5x").hits
    assert len(list(store.glob(".search/*/*"))) == 26
    remove(store, **what)
    assert not (store / ".search").exists()
    slides = {hit.slide for hit in searcher.search("s00", 0).hits}
    assert ("s03" in slides) == ("sets" in what)
    assert len(list(store.glob(".search/*/*"))) == 12 + ("sets" in what)


def test_the_contact_sheet_shows_the_hits(lab, tmp_path):
    scans = shutil.copytree(lab / "scans", tmp_path / "scans")
    shutil.copy(scans / "5.svs", scans / "s04.svs")  # the right name, but another slide
    (scans / "4.svs").unlink()
    command = ["search", lab / "lab.zarr", "--slide", "s00", "--row", 0, "--top", 11]
    for _ in range(2):
        said = run(*command, "--slides", scans, "--out", tmp_path / "sheet.png").stderr
    assert "content of 1 slide (s04)" in said
    # The query and ten hits, each with a green square that is half a patch across.
    assert is_marked(Image.open(tmp_path / "sheet.png")).sum() == pytest.approx(11 * 112**2, 0.03)
