import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import featstore
from featstore.errors import DamagedStoreError, FeatureSpaceError, SettingsError, StoreError
from featstore.storage.folder import Folder
from featstore.store import Outline
from featstore.store.layout import slide_key

SQUARE = {"type": "Polygon", "coordinates": [[[0, 0], [9, 0], [9, 9], [0, 0]]]}


def make(path):
    return featstore.create_store(path, encoder="mine", dims={"10x": 8, "5x": 4})


def add(store, slide, rows=5, seed=0):
    rng = np.random.default_rng(seed)
    features = {"10x": rng.normal(size=(rows, 8)), "5x": rng.normal(size=(rows, 4))}
    store.add_slide(slide, centers=rng.uniform(0, 1e5, (rows, 2)), mpp=0.5, features=features)
    return features


def test_vectors_come_back_as_float16_values_and_plain_zarr_reads_them(tmp_path):
    features = add(make(tmp_path / "s"), "slide-1", rows=2500)
    slide = featstore.open_store(tmp_path / "s")["slide-1"]
    np.testing.assert_array_equal(slide.features("10x"), features["10x"].astype(np.float16))
    np.testing.assert_array_equal(slide.features(5), features["5x"].astype(np.float16))
    plain = zarr.open_group(tmp_path / "s", mode="r")
    assert list(plain["slides"]) == ["slide-1"]
    assert plain["slides/slide-1/10x"].chunks == (834, 8)
    assert plain["slides/slide-1/10x"].dtype == np.float16
    np.testing.assert_array_equal(plain["slides/slide-1/10x"][:], slide.features("10x"))
    np.testing.assert_array_equal(plain["slides/slide-1/centers"][:], slide.centers)


def test_awkward_ids_stay_distinct_and_inside_the_store(tmp_path):
    ids = ["007", "7", "a.1", "..", "../x", "a/b", "zarr.json", "__x", "é ü", "%2E", "名" * 200]
    store = make(tmp_path / "s")
    for seed, slide in enumerate(ids):
        add(store, slide, rows=seed + 1)
    again = featstore.open_store(tmp_path / "s")
    assert again.slide_ids == sorted(ids)
    assert [len(again[slide].centers) for slide in ids] == list(range(1, len(ids) + 1))
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=2, max_size=2, unique=True))
def test_two_ids_never_share_a_folder(ids):
    assert slide_key(ids[0]) != slide_key(ids[1])


def test_a_slide_without_rows_is_recorded_but_not_listed(tmp_path):
    store = make(tmp_path)
    add(store, "blank", rows=0)
    assert store.slide_ids == []
    assert featstore.info(store).empty == ["blank"]
    assert store["blank"].features("10x").shape == (0, 8)


def test_checksums_do_not_depend_on_the_id(tmp_path):
    store = make(tmp_path)
    add(store, "a")
    add(store, "b")
    assert store["a"].record.arrays == store["b"].record.arrays
    assert store["a"].record.fingerprint == store["b"].record.fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"centers": np.zeros((3, 3))}, "x, y pairs"),
        ({"mpp": -1}, "greater than 0"),
        ({"features": {"10x": np.ones((3, 8))}}, "5x, 10x"),
        ({"features": {"10x": np.ones((2, 8)), "5x": np.ones((3, 4))}}, r"\(3, 8\)"),
        ({"features": {"10x": np.full((3, 8), np.nan), "5x": np.ones((3, 4))}}, "NaN"),
        ({"features": {"10x": np.full((3, 8), 1e6), "5x": np.ones((3, 4))}}, "float16"),
    ],
)
def test_vectors_that_do_not_fit_are_refused(tmp_path, change, message):
    features = {"10x": np.ones((3, 8)), "5x": np.ones((3, 4))}
    store = make(tmp_path)
    with pytest.raises(SettingsError, match=message):
        store.add_slide(
            "a", **{"centers": np.ones((3, 2)), "mpp": 1, "features": features} | change
        )
    assert store.slide_ids == []


def test_of_several_writers_of_one_id_exactly_one_wins(tmp_path):
    def attempt(seed):
        try:
            return add(make(tmp_path / "s"), "a", seed=seed)
        except StoreError as error:
            assert "already has slide a" in str(error)

    with ThreadPoolExecutor(6) as pool:
        (won,) = filter(None, pool.map(attempt, range(6)))
    stored = featstore.open_store(tmp_path / "s")["a"].features("5x")
    np.testing.assert_array_equal(stored, won["5x"].astype(np.float16))


def test_a_write_that_fails_leaves_the_slide_absent_and_writable(tmp_path, monkeypatch):
    store = make(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "create", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        add(store, "a", rows=3000)
    assert store.slide_ids == []
    assert featstore.verify(store).ok
    add(store, "a", rows=2)
    assert len(list((tmp_path / "slides/a/10x/c").iterdir())) == 1
    assert store["a"].features("10x").shape == (2, 8)


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_harm_to_any_one_file_is_caught_or_changes_nothing(tmp_path, harm):
    def content(path):
        slide = featstore.open_store(path)["a"]
        arrays = [slide.array(name).tolist() for name in slide.record.arrays]
        return slide.record, slide.outlines, arrays

    store = make(tmp_path / "s")
    add(store, "a")
    store.set_outlines("a", [Outline(name="Tumor", geometry=SQUARE)])
    before, caught = content(tmp_path / "s"), set()
    for file in [path for path in (tmp_path / "s").rglob("*") if path.is_file()]:
        data = file.read_bytes()
        half = len(data) // 2
        flipped = data[:half] + bytes([data[half] ^ 1]) + data[half + 1 :]
        file.unlink()
        if harm != "delete":
            file.write_bytes(data[:half] if harm == "truncate" else flipped)
        try:
            found = featstore.verify(tmp_path / "s")
        except StoreError:
            assert file == tmp_path / "s/zarr.json"
        else:
            if found.ok:
                assert content(tmp_path / "s") == before
            else:
                assert list(found.damaged) == ["a"]
                caught.add(file.relative_to(tmp_path / "s").as_posix())
                with pytest.raises(DamagedStoreError, match="lide a in"):
                    content(tmp_path / "s")
        file.write_bytes(data)
    assert caught >= {"slides/a/10x/c/0/0", "slides/a/zarr.json", "outlines/a/outlines.json"}


def test_chunks_swapped_between_slides_are_caught(tmp_path):
    store = make(tmp_path)
    add(store, "a", seed=1)
    add(store, "b", seed=2)
    shutil.copy(tmp_path / "slides/a/10x/c/0/0", tmp_path / "slides/b/10x/c/0/0")
    assert list(featstore.verify(store).damaged) == ["b"]


def test_a_newer_format_is_refused(tmp_path):
    make(tmp_path)
    document = json.loads((tmp_path / "zarr.json").read_text())
    document["attributes"]["featstore"]["format_version"] = 3
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(StoreError, match=r"version 3.*Upgrade"):
        featstore.open_store(tmp_path)


def test_another_feature_space_is_refused_with_the_differences(tmp_path):
    make(tmp_path)
    with pytest.raises(FeatureSpaceError) as error:
        featstore.create_store(tmp_path, encoder="other", dims={"10x": 9})
    for words in ("(scales): 5x, 10x against 10x", "mine against other", "8 against 9"):
        assert words in str(error.value)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "slides").mkdir()
    (tmp_path / "slides/a.svs").write_bytes(b"precious")
    with pytest.raises(StoreError, match="holds other files"):
        make(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["slides", "a.svs"]


def test_reading_a_store_and_asking_for_help_load_neither_torch_nor_openslide(tmp_path):
    add(make(tmp_path), "a")
    program = (
        "import sys, featstore, featstore_cli.commands as c\n"
        "c.main(['extract', '--help'], standalone_mode=False)\n"
        "assert 'numpy' not in sys.modules\n"
        "featstore.open_store(sys.argv[1])['a'].features('10x')\n"
        "assert not {'torch', 'openslide'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True)


def test_a_claim_on_a_finished_slide_is_exclusive_too(tmp_path):
    store = make(tmp_path)
    add(store, "a")
    with store.claim("a"):
        for _ in range(2):
            with featstore.open_store(tmp_path).claim("a", wait=False) as won:
                assert not won
    assert [path.name for path in (tmp_path / "claims").iterdir()] == ["zarr.json"]
