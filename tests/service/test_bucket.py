import time

import numpy as np
import pytest

import featstore
from featstore.edit import remove, rename
from featstore.errors import StoreError
from featstore.storage.lease import Lease
from tests.store.test_store import add, make


def test_a_store_on_s3_gives_back_what_was_added(s3):
    store = make(s3.url)
    added = {slide: add(store, slide, rows=1500) for slide in ("a", "a.1", "é ü/%")}
    again = featstore.open_store(s3.url + "/")
    assert again.slide_ids == sorted(added)
    for slide, features in added.items():
        np.testing.assert_array_equal(again[slide].features(5), features["5x"].astype(np.float16))
        assert again[slide].looks_untouched()
    with pytest.raises(StoreError, match="already has"):
        add(store, "a")
    s3.client.delete_object(Bucket=s3.bucket, Key="cohort.zarr/slides/a/10x/c/1/0")
    assert list(featstore.verify(s3.url).damaged) == ["a"]


def test_slides_and_sets_are_renamed_and_removed_on_s3(s3):
    store = make(s3.url)
    kept = {slide: add(store, slide, rows=3 + n) for n, slide in enumerate(("gone", "typo"))}[
        "typo"
    ]
    rename(s3.url, "typo", "right")
    remove(s3.url, slides="gone", sets="5x")
    keys = [found["Key"] for found in s3.client.list_objects_v2(Bucket=s3.bucket)["Contents"]]
    assert not [key for key in keys if "gone" in key or "typo" in key or "/5x" in key]
    assert store.slide_ids == ["right"] and featstore.verify(s3.url).ok
    np.testing.assert_array_equal(store["right"].features(10), kept["10x"].astype(np.float16))


def test_a_missing_bucket_or_store_is_named(s3):
    with pytest.raises(StoreError, match=f"no store at {s3.url}"):
        featstore.open_store(s3.url)
    with pytest.raises(StoreError, match="s3://no-such-bucket/x"):
        make("s3://no-such-bucket/x")


def test_a_live_job_keeps_its_claim_beyond_a_term(s3):
    holder, other = make(s3.url), make(s3.url)
    with holder.claim("a"):
        deadline = time.monotonic() + 4.5
        while time.monotonic() < deadline:
            with other.claim("a", wait=False) as won:
                assert not won
            time.sleep(0.3)
    with other.claim("a", wait=False) as won:
        assert won


def test_a_job_that_wakes_after_losing_its_claim_harms_nothing(s3, monkeypatch):
    sleeper, other = make(s3.url), make(s3.url)
    monkeypatch.setattr(Lease, "_keep", lambda self: None)
    with sleeper.claim("a"):
        features = add(other, "a")
        with pytest.raises(StoreError, match="another took over"):
            sleeper.discard("a")
    np.testing.assert_array_equal(other["a"].features(5), features["5x"].astype(np.float16))
