"""A feature set that only some slides have never shrinks or mixes an output in silence."""

import pytest

from featstore.errors import FeatstoreError
from featstore.exchange import export, merge
from tests.stores import make_store, other_encoder


@pytest.fixture
def parts(tmp_path):
    return [
        make_store(tmp_path / "own", {"a": 0, "b": 1}),
        other_encoder(tmp_path / "uni", {"a": 2}),
    ]


def test_joining_sets_can_be_run_again(parts, tmp_path):
    assert merge(parts, tmp_path / "pool").joined == ["a"]
    again = merge(parts, tmp_path / "pool")
    assert ({*again.skipped}, again.added, again.joined) == ({"a", "b"}, [], [])


def test_merge_names_the_slides_that_lack_the_chosen_sets(parts, tmp_path):
    merge(parts, tmp_path / "pool")
    done = merge(tmp_path / "pool", tmp_path / "few", sets="uni")
    assert (done.added, done.lacking) == (["a"], ["b"])
    assert "(b) are left out" in done.notes[0]


def test_export_leaves_no_file_of_another_set(parts, tmp_path):
    merge(parts, pool := tmp_path / "pool")
    export(pool, out := tmp_path / "out", format="stamp", slides="b")
    with pytest.raises(FeatstoreError, match=r"b\.h5 exists"):
        export(pool, out, format="stamp", feature_set="uni")
    export(pool, out, format="stamp", feature_set="uni", overwrite=True)
    assert [path.name for path in out.iterdir()] == ["a.h5"]
