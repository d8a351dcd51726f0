"""`remove` leaves nothing but digests, `rename` loses nothing, and both survive a kill."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import featstore
from featstore.edit import remove, rename
from featstore.errors import SettingsError, StoreError, UnknownNameError, WithdrawnError
from featstore.exchange import merge, pack
from featstore.store import vectors as checks
from featstore.tables.columns import read_table
from tests.kills import killed_copies
from tests.stores import TUMOR, centers, make_store, other_encoder, run, vectors

PATIENTS = {"secret-a": "Müller-17", "secret-b": "Müller-17", "other": "P2"}


@pytest.fixture
def store(tmp_path):
    made = make_store(tmp_path / "own", {s: n for n, s in enumerate(PATIENTS)}, patients=PATIENTS)
    made.set_outlines("secret-a", [TUMOR])
    return made


@pytest.fixture
def unzipped(store, tmp_path):
    """A pack's folder, whose header and label table name the slides too."""
    (tmp_path / "y.csv").write_text("slide,y\nsecret-a,1\nsecret-b,1\nother,0\n")
    pack(store, tmp_path / "p.zip", labels=tmp_path / "y.csv", columns="y")
    shutil.unpack_archive(tmp_path / "p.zip", tmp_path / "received")
    return tmp_path / "received"


def everything(folder):
    """The names and the bytes of all that is in a folder."""
    paths = list(Path(folder).rglob("*"))
    names = " ".join(str(path.relative_to(folder)) for path in paths).encode()
    return names + b"".join(path.read_bytes() for path in paths if path.is_file())


def assert_forgotten(folder):
    data = everything(folder)
    for trace in (b"secret", b"ller-17", *(vectors(n)["10x"].tobytes() for n in (0, 1))):
        assert trace not in data
    assert featstore.open_store(folder).slide_ids == ["other"] and featstore.verify(folder).ok


def labelled(folder):
    return [row.cells["slide"] for row in read_table(folder, {"slide": ["slide"]}).rows]


def add(store, slide, seed, **more):
    return store.add_slide(slide, centers=centers(), mpp=0.5, features=vectors(seed), **more)


def test_nothing_stays_of_a_patient_wherever_a_kill_falls(unzipped):
    rename(unzipped, "secret-b", "secret-c")
    for copy in killed_copies(unzipped, lambda path: remove(path, patients="müller-17")):
        assert featstore.verify(copy).ok
        remove(copy, patients="müller-17")
        assert_forgotten(copy)
        assert labelled(copy) == ["other"]


def test_removed_slides_and_patients_come_back_only_when_asked(store, tmp_path):
    merge(store, pool := tmp_path / "pool")
    store.note_failure("secret-broken", "It is truncated.")
    run("remove", store.location, "--slides", "secret-broken", "--patients", "Müller-17")
    assert_forgotten(store.location)
    for slide, seed, patient in (("copy", 0, None), ("later", 9, "MÜLLER-17")):
        with pytest.raises(WithdrawnError):
            add(store, slide, seed, patient=patient)
    assert merge(pool, store.location).removed == ["secret-a", "secret-b"]
    assert add(store, "secret-a", 8).id == "secret-a"  # the id is free for another slide
    assert add(store, "back", 1, restore=True).id == "back"


def test_an_unknown_name_or_a_shared_patient_id_removes_nothing(store, tmp_path):
    south = make_store(tmp_path / "south", {"s": 7}, patients={"s": "P2"})
    merge([store, south], pool := tmp_path / "pool")
    before = everything(pool)
    with pytest.raises(UnknownNameError, match="no slide 'nobody'"):
        remove(pool, slides="other,nobody")
    with pytest.raises(SettingsError, match="own/P2, south/P2"):
        remove(pool, patients="P2")
    with pytest.raises(SettingsError, match="needs one feature set"):
        remove(pool, sets="5x,10x")
    assert everything(pool) == before
    assert remove(pool, patients="south/P2").slides == ["s"]


def test_a_slide_that_a_job_is_writing_is_waited_for_and_removed(store):
    record, values = checks.checked_slide(
        "secret-c", store.space, centers(), 0.5, vectors(5), "P3", None, None
    )
    removing = threading.Thread(target=remove, args=[store.location], kwargs={"slides": "secret-c"})
    with store.claim("secret-c"):
        removing.start()
        removing.join(0.5)
        assert removing.is_alive()
        store.commit(record, values)
    removing.join()
    assert b"secret-c" not in everything(store.location)


def test_a_set_is_gone_at_once_and_its_rows_after_any_kill(store):
    stale = featstore.open_store(store.location)
    for copy in killed_copies(store.location, lambda path: remove(path, sets="5x")):
        assert featstore.verify(copy).ok
        remove(copy, sets="5")
        assert not list(Path(copy).rglob("5x"))
        left = featstore.open_store(copy)
        assert left.feature_sets == left["other"].record.sets == ["10x"]
        np.testing.assert_array_equal(left["other"].features(10), vectors(2)["10x"])
    remove(store.location, sets="5x")
    with pytest.raises(StoreError, match="no longer has the feature set 5x"):
        add(stale, "late", 4)


def test_a_renamed_slide_has_one_id_at_every_moment(unzipped):
    for copy in killed_copies(unzipped, lambda path: rename(path, "secret-a", "é/new")):
        assert featstore.verify(copy).ok
        assert len({"secret-a", "é/new"} & {*featstore.open_store(copy).slide_ids}) == 1
        withdrawn = shutil.copytree(copy, f"{copy}-withdrawn")
        remove(withdrawn, patients="Müller-17")
        assert vectors(0)["10x"].tobytes() not in everything(withdrawn)

        run("rename", copy, "secret-a", "é/new")
        slide = featstore.open_store(copy)["é/new"]
        assert (slide.outlines, slide.record.patient) == ([TUMOR], "Müller-17")
        np.testing.assert_array_equal(slide.features(10), vectors(0)["10x"])
        assert b"secret-a" not in everything(copy) and "é/new" in labelled(copy)


def test_renaming_twice_and_back_keeps_every_old_id_known(store, tmp_path):
    merge(store, pool := tmp_path / "pool")
    for old, new in (("other", "b"), ("b", "c"), ("c", "b")):
        rename(pool, old, new)
    assert "b" in merge(store, pool).skipped
    assert featstore.open_store(pool).slide_ids == ["b", "secret-a", "secret-b"]
    with pytest.raises(StoreError, match="already has a slide b"):
        rename(pool, "secret-a", "b")
    with pytest.raises(UnknownNameError, match="It is now b"):
        remove(pool, slides="other")


def test_running_remove_again_takes_no_other_set(store, tmp_path):
    merge([store, other_encoder(tmp_path / "uni", {"other": 20})], pool := tmp_path / "pool")
    assert remove(pool, sets="10x").sets == ["10x"]
    with pytest.raises(SettingsError, match="and no 10x"):
        remove(pool, sets="10x")
    assert featstore.open_store(pool).feature_sets == ["5x", "uni-10x"]


def test_a_slides_name_never_passes_to_another_slide(tmp_path):
    store = make_store(tmp_path / "s", {"a1": 0, "A1 ": 1, "b": 2, "c": 3, "b,c": 4, "d": 5})
    with pytest.raises(UnknownNameError):
        remove(store, slides="south/b")
    for name, slide in (("a1", "a1"), ("b,c", "b,c"), ("scans/D.svs", "d")):
        assert remove(store, slides=name).slides == [slide]
        assert remove(store, slides=name).slides == []
    assert store.slide_ids == ["A1 ", "b", "c"]


@pytest.mark.parametrize("named, left", [("{}-received/P2", "mine"), ("/P2", "other")])
def test_a_received_patient_is_not_ones_own_of_that_id(unzipped, named, left):
    add(featstore.open_store(unzipped), "mine", 7, patient="P2")
    with pytest.raises(SettingsError, match="/P2, received-received/P2"):
        remove(unzipped, patients="P2")

    def job(path):
        remove(path, patients=named.format(Path(path).name))

    for copy in killed_copies(unzipped, job):
        job(copy)
        job(copy)
        assert featstore.open_store(copy).slide_ids == [left, "secret-a", "secret-b"]
        assert featstore.verify(copy).ok


def test_a_patients_failed_and_unfinished_slides_go_too(store):
    add(store, "TCGA-AA-0001-01Z", 5, patient="P9")
    store.note_failure("TCGA-AA-0001-02Z", "It is truncated.")
    store.note_failure("unread", "It is truncated.")
    add(store, "half", 6, patient="P9")
    store.discard("half")  # as after a kill just before its record
    assert "slides unread." in remove(store, patients="tcga-aa-0001").notes[0]
    data = everything(store.location)
    assert b"AA-0001" not in data and vectors(6)["10x"].tobytes() not in data
    with pytest.raises(WithdrawnError):
        add(store, "later", 8, patient="P9")


def test_the_hidden_files_of_a_killed_edit_go_too(unzipped):
    rename(unzipped, "other", "kept")
    rename(unzipped, "kept", "other")
    for name in (f".{'0' * 32}.partial", f"renamed/.{'a' * 32}.partial", "claims/secret-z.lock"):
        (unzipped / name).write_text("secret-a")
    remove(unzipped, slides="secret-a,secret-b")
    assert_forgotten(unzipped)


def test_a_removed_patient_stays_out_unless_another_lab_is_named(store, tmp_path):
    later = make_store(tmp_path / "later", {"new": 9}, patients={"new": "Müller-17"})
    pack(later, tmp_path / "later.zip", pseudonymize=True)
    merge(store, pool := tmp_path / "pool")
    remove(pool, patients="Müller-17")
    with pytest.raises(WithdrawnError):
        add(featstore.open_store(pool), "own", 8, patient="Müller-17")
    assert merge(later, pool).removed == ["new"]
    assert len(merge(tmp_path / "later.zip", pool).removed) == 1
    done = merge(later, pool, origins="south")
    assert done.added == ["new"] and "were removed have come in" in " ".join(done.notes)


def test_another_encoders_vectors_follow_a_removal_and_a_renaming(store, tmp_path):
    uni = other_encoder(tmp_path / "uni", {"secret-a": 20, "other": 21})
    remove(store, slides="secret-a")
    rename(store, "other", "right")
    done = merge(uni, store.location)
    assert (done.removed, done.joined) == (["secret-a"], ["right"])
    assert merge(uni, store.location).skipped == ["right"]


def test_swapped_ids_are_known_to_a_rerun(store, tmp_path):
    merge(store, pool := tmp_path / "pool")
    for old, new in (("other", "spare"), ("secret-a", "other"), ("spare", "secret-a")):
        rename(pool, old, new)
    assert len(merge(store, pool).skipped) == 3
    np.testing.assert_array_equal(
        featstore.open_store(pool)["other"].features(10), vectors(0)["10x"]
    )
    assert remove(pool, slides="other").slides == ["other"]
    assert featstore.open_store(pool).slide_ids == ["secret-a", "secret-b"]


def test_an_open_store_sees_later_changes(store, tmp_path):
    assert "secret-a" in store
    remove(store.location, slides="secret-a")
    assert "secret-a" not in store
    for seeds in ({"other": 20}, {"secret-b": 21}):
        merge(other_encoder(tmp_path / min(seeds), seeds), store.location)
        assert store.feature_sets[-1] == "uni-10x"
        assert "uni-10x" in {slide.id: slide for slide in store.slides()}[min(seeds)].feature_sets
