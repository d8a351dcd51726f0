import json
import shutil

import numpy as np
import pytest

import featstore
from featstore.errors import FeatureSpaceError, StoreError
from featstore.exchange import merge, pack
from featstore.store.creation import ensure_store
from tests.stores import TUMOR, centers, content, make_store, run, vectors


def origins(location):
    return {record.id: record.origin for record in featstore.open_store(location).records()}


def test_slides_keep_their_rows_outlines_and_origin_and_a_rerun_changes_nothing(tmp_path):
    a = make_store(tmp_path / "a/cohort.zarr", {"a1": 1}, patients={"a1": "P001"}, rows=1100)
    b = make_store(tmp_path / "b/cohort.zarr", {"b1": 2}, patients={"b1": "p001"})
    b.set_outlines("b1", [TUMOR])
    command = ["merge", a.location, b.location, "--into", tmp_path / "m", "--json"]
    assert "several origins: P001" in run(*command).stderr
    merged, before = featstore.open_store(tmp_path / "m"), content(tmp_path / "m")
    np.testing.assert_array_equal(merged["a1"].features(10), vectors(1, 1100)["10x"])
    assert merged["b1"].outlines == [TUMOR]
    assert json.loads(run(*command).stdout)["skipped"] == ["a1", "b1"]
    assert content(tmp_path / "m") == before

    make_store(b.location, {"b2": 3})
    merge(b, tmp_path / "m")
    merge(make_store(tmp_path / "c/cohort.zarr", {"c1": 4}), tmp_path / "m")
    merge(tmp_path / "m", tmp_path / "again")
    expected = {"a1": "cohort", "b1": "cohort-2", "b2": "cohort-2", "c1": "cohort-3"}
    assert origins(tmp_path / "again") == expected


def test_origins_can_be_named(tmp_path):
    stores = [make_store(tmp_path / name, {name: seed}) for seed, name in enumerate("ab")]
    sent = pack(stores[0], tmp_path / "p.zip", origin="North").file
    merge([sent, stores[1]], tmp_path / "1")
    merge([sent, stores[1]], tmp_path / "2", origins=["N", "S"])
    merge(stores, tmp_path / "3", origins="Ours")
    found = [list(origins(tmp_path / name).values()) for name in "123"]
    assert found == [["North", "b"], ["N", "S"], ["Ours", "Ours"]]


def test_an_unzipped_pack_that_has_gained_slides_holds_two_labs(tmp_path):
    sent = pack(make_store(tmp_path / "a", {"a": 1}, patients={"a": "P1"}), tmp_path / "a.zip")
    shutil.unpack_archive(sent.file, tmp_path / "both")
    both = make_store(tmp_path / "both", {"b": 2}, patients={"b": "P1"})
    merge(both, tmp_path / "m")
    assert origins(tmp_path / "m") == {"a": "both-received", "b": "both"}
    again = pack(both, tmp_path / "b.zip", pseudonymize=True).file
    assert len({record.patient for record in featstore.open_store(again).records()}) == 2


def test_conflicts_are_all_named_before_anything_is_written(tmp_path):
    a = make_store(tmp_path / "a", {"s1": 1, "s2": 2})
    b = make_store(tmp_path / "b", {"copy": 1, "s2": 3, "s3": 4})
    b.set_outlines("copy", [TUMOR])
    with pytest.raises(StoreError, match=r"(?s)two ids.*s1 in .* copy in.*one id.*s2 in"):
        merge([a, b], tmp_path / "m")
    assert not (tmp_path / "m").exists()
    for added in (["s1", "s2", "b_s2", "s3"], []):
        done = merge([a, b], tmp_path / "m", skip_duplicates=True, rename_clashes=True)
        assert (done.added, done.duplicates, done.renamed) == (
            added,
            {"copy": "s1"},
            {"b_s2": "s2"},
        )
    merged = featstore.open_store(tmp_path / "m")
    np.testing.assert_array_equal(merged["b_s2"].features(5), vectors(3)["5x"])
    assert merged["s1"].outlines == [TUMOR]


def test_a_slide_is_recognised_under_its_pseudonym(tmp_path):
    store = make_store(tmp_path / "a", {"s1": 1})
    sent = pack(store, tmp_path / "p.zip", pseudonymize=True, scales=10).file
    with pytest.raises(StoreError, match="One slide under two ids"):
        merge([store, sent], tmp_path / "m", scales=10)


def test_one_slide_on_two_grids_is_not_taken_for_a_repeat(tmp_path):
    a, b = make_store(tmp_path / "a", {"s": 1}), make_store(tmp_path / "b", {})
    same = a["s"].record.fingerprint
    b.add_slide("s", centers=centers(9), mpp=0.5, features=vectors(2, 9), fingerprint=same)
    with pytest.raises(StoreError, match="different locations"):
        merge(b, a.location)


def test_unlike_stores_are_refused_with_the_difference(tmp_path):
    a, b = make_store(tmp_path / "a", {"a": 1}), make_store(tmp_path / "b", {"b": 2})
    with pytest.raises(FeatureSpaceError, match="encoder at 5x, 10x: mine against theirs"):
        merge([a, make_store(tmp_path / "c", {}, encoder="theirs")], tmp_path / "m")
    fewer = pack(b, tmp_path / "p.zip", scales=10).file
    for stores in ([a, fewer], [fewer, a]):
        with pytest.raises(FeatureSpaceError, match=r"\(scales\): "):
            merge(stores, tmp_path / "m")
    probes = [{"10x": vectors(seed)["10x"].astype(np.float32)} for seed in (1, 2)]
    probed = [ensure_store(tmp_path / str(n), a.space, p, {}) for n, p in enumerate(probes)]
    with pytest.raises(FeatureSpaceError, match="probes disagree at 10x"):
        merge(probed, tmp_path / "m")
    assert not (tmp_path / "m").exists()
    assert merge([a, fewer], tmp_path / "m", scales=10).added == ["a", "b"]
    assert featstore.verify(tmp_path / "m").ok


def test_damaged_slides_are_named_and_the_others_arrive(tmp_path):
    make_store(tmp_path / "a", {"bad": 1, "good": 2, "worse": 3})
    (tmp_path / "a/slides/bad/5x/c/0/0").unlink()
    (tmp_path / "a/slides/worse/zarr.json").write_text("{")
    result = run("merge", tmp_path / "a", "--into", tmp_path / "m", "--json", status=1)
    assert sorted(json.loads(result.stdout)["failed"]) == ["bad", "worse"]
    assert featstore.open_store(tmp_path / "m").slide_ids == ["good"]
    assert featstore.verify(tmp_path / "m").ok
