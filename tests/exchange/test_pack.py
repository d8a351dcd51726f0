import csv
import io
import json
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import zarr

import featstore
import featstore_heads
from featstore.errors import DamagedStoreError, FeatstoreError, SettingsError
from featstore.exchange import pack
from featstore.patient_ids import patient_digest
from featstore.store import documents, models
from featstore.store.creation import ensure_store
from featstore.store.records import Pretraining
from featstore.tables.columns import read_table
from tests.stores import TUMOR, make_store, run, vectors

SLIDES = {"biopsy-one": 1, "biopsy-two": 2, "resection": 3}
PATIENTS = {"biopsy-one": "Case 17", "biopsy-two": "case 17", "resection": "Case 18"}


@pytest.fixture
def store(tmp_path):
    store = make_store(tmp_path / "s", SLIDES, patients=PATIENTS)
    store.set_outlines("resection", [TUMOR])
    store.note_failure("broken-slide", "It is truncated.")
    return store


@pytest.fixture
def labels(tmp_path):
    path = tmp_path / "clinic.csv"
    path.write_text(
        "patient,status,grade,birthday,report\n"
        "CASE 17,-,=1+1,1950-02-03,case 17.pdf\nCase 18,+,-2.5,1960-04-05,\n"
    )
    return path


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_plain_zarr_reads_a_subset_of_slides_and_scales_from_the_zip(store, tmp_path):
    run("pack", store.location, tmp_path / "p.zip", "--slides", "Resection.svs", "--scales", "5")
    with zarr.storage.ZipStore(tmp_path / "p.zip", mode="r") as zipped:
        slides = zarr.open_group(zipped, mode="r")["slides"]
        assert list(slides) == ["resection"]
        assert sorted(slides["resection"]) == ["5x", "centers"]
        np.testing.assert_array_equal(slides["resection/5x"][:], vectors(3)["5x"])
    assert featstore.open_store(tmp_path / "p.zip")["resection"].outlines == [TUMOR]
    assert featstore.verify(tmp_path / "p.zip").ok
    for word in (b"biopsy", b"Case 17", b"broken"):
        assert word not in (tmp_path / "p.zip").read_bytes()


def test_slides_may_be_listed_in_a_table_and_must_exist(store, tmp_path):
    (tmp_path / "t.csv").write_text("slide_id\nbiopsy-two\n")
    done = pack(store, tmp_path / "p.zip", slides=str(tmp_path / "t.csv"))
    assert featstore.open_store(done.file).slide_ids == ["biopsy-two"]
    with pytest.raises(SettingsError, match="no single slide fits biopsy-3"):
        pack(store, tmp_path / "q.zip", slides=["resection", "biopsy-3"])


def test_pseudonyms_keep_patients_together_and_the_key_leads_back(store, labels, tmp_path):
    options = ["--pseudonymize", "--labels", labels, "--columns", "status,grade", "--json"]
    result = run("pack", store.location, tmp_path / "p.zip", *options)
    assert json.loads(result.stdout)["key"] == str(tmp_path / "p.key.csv")
    assert "3 slide pseudonyms" in result.stderr
    assert "status, grade" in result.stderr
    data = (tmp_path / "p.zip").read_bytes().lower()
    fingerprints = [record.fingerprint for record in store.records()]
    for secret in [*SLIDES, "case 1", "1950", "birthday", ".key", *fingerprints]:
        assert secret.encode() not in data

    key = {row["slide"]: row for row in rows_of((tmp_path / "p.key.csv").read_text())}
    received = featstore.open_store(tmp_path / "p.zip")
    one, two, three = (received[key[slide]["slide_pseudonym"]] for slide in SLIDES)
    np.testing.assert_array_equal(two.features(10), vectors(2)["10x"])
    assert one.record.patient == two.record.patient != three.record.patient
    assert three.outlines == [TUMOR]
    assert (tmp_path / "p.key.csv").stat().st_mode & 0o077 == 0

    with zipfile.ZipFile(tmp_path / "p.zip") as archive:
        table = {row.pop("slide"): row for row in rows_of(archive.read("labels.csv").decode())}
    assert table[one.id] == {"patient": one.record.patient, "status": "-", "grade": "'=1+1"}
    read = read_table(tmp_path / "p.zip", {"grade": ["grade"]})
    assert {row.cells["grade"] for row in read.rows} == {"=1+1", "-2.5"}


def test_pseudonyms_repeat_under_one_key_and_only_under_it(store, tmp_path):
    def ids(name, slides, **options):
        done = pack(store, tmp_path / name, slides=slides, pseudonymize=True, **options)
        (record,) = featstore.open_store(done.file).records()
        return record.id, record.patient

    first = ids("1.zip", "biopsy-one")
    second = ids("2.zip", "biopsy-two", key=tmp_path / "1.key.csv")
    assert (first[0] != second[0], first[1] == second[1]) == (True, True)
    assert ids("1.zip", "biopsy-one", overwrite=True) == first
    assert len(rows_of((tmp_path / "1.key.csv").read_text())) == 2
    assert set(ids("3.zip", "biopsy-one")).isdisjoint(first)


def test_tcga_slides_stay_groupable_and_unknown_patients_are_pointed_out(tmp_path):
    ids = {"TCGA-AA-0001-01Z-00-DX1": 1, "TCGA-AA-0001-01Z-00-DX2": 2, "other": 3}
    done = pack(make_store(tmp_path / "s", ids), tmp_path / "p.zip", pseudonymize=True)
    patients = [record.patient for record in featstore.open_store(done.file).records()]
    assert len(set(patients)) == 2
    assert "No patient is known for 1 slide(s) (other)" in done.notes[0]
    assert b"TCGA" not in done.file.read_bytes()


def test_an_encoders_lists_of_slides_and_patients_become_a_flag(store, tmp_path):
    seen = Pretraining(
        scale="10x",
        stain="none",
        stain_target=None,
        settings={"method": "neighbor", "slides": "digest-of-slides"},
        fingerprints=[store["biopsy-one"].record.fingerprint, "not-in-the-store"],
        patients=[patient_digest("Case 18")],
    )
    ensure_store(tmp_path / "t", store.space, {}, {"10x": seen})
    done = pack(make_store(tmp_path / "t", SLIDES, patients=PATIENTS), tmp_path / "p.zip")
    flags = [record.pretrained for record in featstore.open_store(done.file).records()]
    assert flags == [True, False, True]
    for secret in ("not-in-the-store", "digest-of-slides", *seen.patients):
        assert secret.encode() not in done.file.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Choose the columns.*status, grade"),
        ({"columns": "statsu"}, "Near names: status"),
        ({"columns": "patient"}, "its own ids"),
        ({"columns": "report", "pseudonymize": True}, "gives away"),
        ({"columns": "status", "scales": 20}, "has the scales"),
    ],
)
def test_a_pack_that_would_mislead_or_leak_is_not_written(
    store, labels, tmp_path, options, message
):
    with pytest.raises(FeatstoreError, match=message):
        pack(store, tmp_path / "out/p.zip", labels=labels, **options)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_and_damage_is_not_passed_on(store, labels, tmp_path):
    (tmp_path / "p.zip").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert "--overwrite" in run("pack", store.location, tmp_path / "p.zip", status=1).stderr
    with pytest.raises(FeatstoreError, match="not a key"):
        pack(store, tmp_path / "q.zip", pseudonymize=True, key=labels)
    (tmp_path / "s/slides/resection/5x/c/0/0").write_bytes(b"")
    with pytest.raises(DamagedStoreError, match="Slide resection"):
        pack(store, tmp_path / "p.zip", pseudonymize=True, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_a_store_in_s3_is_packed_and_merged_back(store, s3, tmp_path):
    run("merge", store.location, "--into", s3.url)
    run("pack", s3.url, tmp_path / "p.zip")
    received = featstore.open_store(tmp_path / "p.zip")
    np.testing.assert_array_equal(received["resection"].features(5), vectors(3)["5x"])
    assert received["resection"].outlines == [TUMOR]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    store = make_store(folder / "s", {f"s{n}": n for n in range(6)})
    (folder / "t.csv").write_text("slide,y\n" + "".join(f"s{n},{n % 2}\n" for n in range(6)))
    options = {"target": "y", "head": "linear", "folds": 3, "split_by": "slide"}
    featstore_heads.train(store, labels=folder / "t.csv", out=folder / "m", **options)
    return store, pack(folder / "m", folder / "m.zip").file


@pytest.mark.parametrize(
    ("name", "tensors", "changes"),
    [
        ("heads/10x-r1f1.safetensors", {"weight": np.zeros((0, 2**40), np.float32)}, {}),
        ("reference.safetensors", {"other": np.zeros(3)}, {}),
        ("../outside.safetensors", {"weight": np.zeros(3)}, {}),
        (None, None, {"classes": ["a", "b", "c"]}),
        (None, None, {"sets": ["40x"]}),
        (None, None, {"region": "other"}),
    ],
)
def test_a_model_whose_checksums_hold_may_still_be_refused(model, tmp_path, name, tensors, changes):
    store, packed = model
    shutil.unpack_archive(packed, copy := tmp_path / "m")
    run("score", copy, store.location, "--out", tmp_path / "fine.csv")
    manifest = models.unseal((copy / "model.json").read_bytes()) | changes
    if name:
        (copy / name).write_bytes(data := safetensors.numpy.save(tensors))
        manifest["files"][name] = documents.checksum(data)
    (copy / "model.json").write_bytes(models.seal(manifest))
    assert (
        "damaged"
        in run("score", copy, store.location, "--out", tmp_path / "s.csv", status=1).stderr
    )
