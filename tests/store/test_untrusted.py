"""Stores whose checksums hold, but which say what no honest writer would."""

import json
import shutil
import tracemalloc

import google_crc32c
import numpy as np
import pytest
from numcodecs import Zstd

import featstore
from featstore.errors import DamagedStoreError
from tests.stores import TUMOR, forge, make_store, run


def declare(name, **fields):
    usual = {"shape": [4, 4], "dtype": "uint8", "checksum": "0"}
    return lambda record: record["arrays"].setdefault(name, usual).update(fields)


def with_rows(rows):
    def change(record):
        for array in record["arrays"].values():
            array["shape"][0] = rows

    return change


@pytest.mark.parametrize(
    "change",
    [
        with_rows(10**12),
        with_rows(2**24),
        with_rows(0),
        declare("10x", shape=[5, 2**24]),
        declare("10x", shape=[6, 8]),
        declare("10x", shape=[]),
        declare("10x", dtype="object"),
        declare("thumbnail", shape=[1000, 2**24, 3]),
        declare("../../../outside"),
        lambda record: record["arrays"].pop("centers"),
        lambda record: record.update(id=" "),
        lambda record: record.update(id="../b"),
    ],
)
def test_absurd_records_are_refused_before_any_allocation(tmp_path, change):
    make_store(tmp_path / "s", {"a": 1, "b": 2})
    forge(tmp_path / "s/slides/a/zarr.json", change)
    tracemalloc.start()
    with pytest.raises(DamagedStoreError, match="Slide a in"):
        featstore.open_store(tmp_path / "s")["a"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert list(featstore.verify(tmp_path / "s").damaged) == ["a"]


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["space"]["sets"]["10x"].update(dim=10**9),
        lambda header: header["probe"].update(
            {"10x": {"shape": [2**24, 8], "dtype": "float32", "checksum": "0"}}
        ),
        lambda header: header.update(pack={"slides": [], "outlined": [], "files": {"../x": "0"}}),
    ],
)
def test_absurd_headers_are_refused(tmp_path, change):
    make_store(tmp_path, {})
    forge(tmp_path / "zarr.json", change)
    assert "damaged" in run("info", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    "change",
    [
        {"codecs": [{"name": "numcodecs.pickle", "configuration": {}}]},
        {"shape": [10**12, 8]},
        {"attributes": {"path": "/home/someone"}},
    ],
)
def test_an_array_may_not_choose_its_own_encoding(tmp_path, change):
    store, path = make_store(tmp_path, {"a": 1}), tmp_path / "slides/a/10x/zarr.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DamagedStoreError, match="does not describe"):
        store["a"].features("10x")


def test_a_picture_cannot_inflate_past_its_shape(tmp_path):
    store = make_store(tmp_path, {"a": 1})
    values = {name: store["a"].array(name) for name in store["a"].record.arrays}
    record = store["a"].record.model_copy(update={"id": "b"})
    store.commit(record, values | {"mask": np.zeros((4, 4), np.uint8)})
    frame = bytes(Zstd().encode(bytes(50_000_000)))
    checked = frame + google_crc32c.value(frame).to_bytes(4, "little")
    (tmp_path / "slides/b/mask/c/0/0").write_bytes(checked)
    with pytest.raises(DamagedStoreError, match="altered"):
        _ = store["b"].mask


def test_an_outline_must_be_an_area(tmp_path):
    make_store(tmp_path, {"a": 1}).set_outlines("a", [TUMOR])
    flat = {"coordinates": [[[0, 0]]]}
    forge(
        tmp_path / "outlines/a/outlines.json", lambda o: o["outlines"][0]["geometry"].update(flat)
    )
    assert list(featstore.verify(tmp_path).damaged) == ["a"]


@pytest.mark.parametrize("part", ["slides/a", "slides/a/zarr.json", "slides/a/10x/c"])
def test_a_link_out_of_a_store_is_not_read(tmp_path, part):
    make_store(tmp_path / "s", {"a": 1, "b": 2})
    shutil.move(tmp_path / "s" / part, tmp_path / "private")
    (tmp_path / "s" / part).symlink_to(tmp_path / "private")
    damaged = featstore.verify(tmp_path / "s").damaged
    assert list(damaged) == ["a"]
    assert "leads out" in damaged["a"]


def test_links_to_a_store_and_within_it_are_followed(tmp_path):
    make_store(tmp_path / "s", {"a": 1})
    chunk = tmp_path / "s/slides/a/10x/c/0/0"
    chunk.symlink_to(chunk.rename(tmp_path / "s/.object"))
    (tmp_path / "link").symlink_to(tmp_path / "s")
    assert featstore.verify(tmp_path / "link").ok


@pytest.mark.parametrize(("link", "to"), [("slides/b", ""), ("claims/b.lock", "pending")])
def test_adding_a_slide_harms_nothing_behind_a_link(tmp_path, link, to):
    make_store(tmp_path / "s", {"a": 1})
    (tmp_path / "home").mkdir()
    (tmp_path / "home/pending").write_text("precious")
    (tmp_path / "s" / link).symlink_to(tmp_path / "home" / to)
    with pytest.raises(DamagedStoreError, match="leads out"):
        make_store(tmp_path / "s", {"b": 2})
    assert [path.read_text() for path in (tmp_path / "home").iterdir()] == ["precious"]
