"""Two labs in separate folders, with synthetic slides. Only zips pass between them."""

import csv
import getpass
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import featstore
from featstore.encoders.resnet50.encoder import encoder_bytes
from featstore.encoders.resnet50.weights import DEFAULT_ENCODER, load_resnets
from featstore.errors import FeatstoreError, FeatureSpaceError, SettingsError, StoreError
from featstore.exchange import pack
from featstore.extract import extract
from featstore.patient_ids import patient_digest
from featstore.store import arrays
from featstore.store.records import Pretraining
from tests import synthetic
from tests.stores import content, forge, run

OUTLINED, POSITIVE = range(6), (0, 1, 8)


def scan(folder, number, positive, mpp, seed):
    """Two locations. Only the left one, which gets the outline, shows the class."""
    side, grain = round(224 / mpp), round(4 / mpp)
    left = synthetic.tissue(side, side, seed, grain=grain * (1 if positive else 2))
    right = synthetic.tissue(side, side, seed + 1000, grain=grain * 6)
    name = f"{folder.name}-biopsy{number:02}"
    synthetic.write_svs(folder / f"slides/{name}.svs", np.hstack([left, right]), mpp)
    return name, side


def found_lab(folder, mpp, seed):
    """Twelve slides, half of them outlined. Both labs number their patients from P000."""
    (folder / "outlines").mkdir(parents=True)
    rows = ["slide,patient,status"]
    for number in range(12):
        name, side = scan(folder, number, number in POSITIVE, mpp, seed + number)
        rows.append(f"{name},P{number:03},{'yes' if number in POSITIVE else 'no'}")
        ring = [[0, 0], [side, 0], [side, side], [0, side], [0, 0]]
        feature = {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"classification": {"name": "Tumor"}},
        }
        if number in OUTLINED:
            (folder / f"outlines/{name}.geojson").write_text(json.dumps(feature))
    (folder / "clinic.csv").write_text("\n".join(rows) + "\n")


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def searchable(path):
    with zipfile.ZipFile(path) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
    return path.read_bytes()


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """North has extracted with a stain target of its own, and South has its slides."""
    north, south = (tmp_path_factory.mktemp("labs") / name for name in ("north", "south"))
    found_lab(north, 0.5, seed=0)
    found_lab(south, 0.8, seed=100)
    Image.fromarray(synthetic.tissue(400, 400, strength=(1.2, 0.8))).save(north / "t.png")
    (north / "slides/broken.svs").write_text("not a slide")
    options = [
        "--scales",
        10,
        "--stain-target",
        north / "t.png",
        "--annotations",
        north / "outlines",
    ]
    run("extract", north / "slides", "--store", north / "cohort.zarr", *options, status=1)
    return north, south


def test_a_whole_study(labs, monkeypatch):
    north, south = labs
    monkeypatch.chdir(north)
    run("pack", "cohort.zarr", "a.zip", "--pseudonymize", "--labels=clinic.csv", "--columns=status")
    shutil.copy("a.zip", south)

    monkeypatch.chdir(south)
    assert json.loads(run("verify", "a.zip", "--probe", "--json").stdout)["probe"]["ok"]
    run("extract", "slides", "--store", "b.zarr", "--like", "a.zip", "--annotations", "outlines")
    run("merge", "a.zip", "b.zarr", "--into", "pool.zarr")
    with zipfile.ZipFile("a.zip") as archive:
        table = archive.read("labels.csv") + (south / "clinic.csv").read_bytes()
    (south / "pool.csv").write_bytes(table)
    options = [
        "--labels=pool.csv",
        "--target=status",
        "--region=tumor",
        "--folds=3",
        "--head=linear",
    ]
    trained = json.loads(run("train", "pool.zarr", *options, "--out=model", "--json").stdout)
    assert trained["slides"] == 2 * len(OUTLINED)
    assert trained["auc"]["ensemble"]["slide"] > 0.9
    predictions = read_csv(south / "model/predictions.csv")
    assert sorted(row["site"] for row in predictions) == ["a"] * 6 + ["b"] * 6
    run("pack", "model", "model.zip")
    shutil.copy("model.zip", north)

    monkeypatch.chdir(north)
    truth = {scan(north / "new", n, n < 2, 0.5, 200 + n)[0]: n < 2 for n in range(5)}
    run("verify", "model.zip")
    run("extract", "new/slides", "--store", "new.zarr", "--like", "model.zip")
    assert "--region auto" in run("score", "model.zip", "new.zarr", "--out=s.csv", status=1).stderr
    run("score", "model.zip", "new.zarr", "--out=s.csv", "--region=auto", "--heatmaps=maps")
    ranked = sorted(read_csv(north / "s.csv"), key=lambda row: -float(row["probability"]))
    assert [truth[row["slide"]] for row in ranked] == [True, True, False, False, False]
    run("score", south / "model", "new.zarr", "--out=t.csv", "--region=auto")
    packed, whole = read_csv(north / "s.csv"), read_csv(north / "t.csv")
    assert packed == [row | {"in_training": "unknown"} for row in whole]

    pooled = featstore.open_store(south / "pool.zarr").records()
    own = featstore.open_store("cohort.zarr").records()
    private = ["biopsy", "P000", "thumbnail/", *(record.fingerprint for record in own)]
    assert not [word for word in private if word.encode() in searchable(north / "a.zip")]
    private += [word for r in pooled for word in (r.id, r.fingerprint, r.patient) if word]
    private += ["predictions", "report", "cohort.json"]
    assert not [word for word in private if word.encode() in searchable(north / "model.zip")]


def test_a_pack_holds_no_path_user_name_or_scanner_text(labs, tmp_path):
    north, _ = labs
    assert b"SCANNERTEXT" in (north / "slides/north-biopsy00.svs").read_bytes()
    sent = pack(north / "cohort.zarr", tmp_path / "p.zip", thumbnails=True).file
    stamp = featstore.open_store(north / "cohort.zarr").records()[0].stamp
    words = [str(north.parent), north.parent.name, "cohort.zarr", ".svs", "t.png", stamp]
    words += ["SCANNERTEXT", "Aperio", "broken", f"/{getpass.getuser()}", f'"{getpass.getuser()}']
    assert not [word for word in words if word.encode() in searchable(sent)]
    assert featstore.open_store(sent)["north-biopsy00"].thumbnail is not None


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_harm_to_any_one_file_of_a_store_is_caught_or_harmless(labs, tmp_path, harm):
    north, store = labs[0], tmp_path / "s"
    options = {"labels": north / "clinic.csv", "columns": "status", "thumbnails": True}
    sent = pack(north / "cohort.zarr", tmp_path / "p.zip", slides="north-biopsy00", **options)
    shutil.unpack_archive(sent.file, store)
    whole, harmless, rng = content(store), set(), np.random.default_rng(0)
    for file in sorted(path for path in store.rglob("*") if path.is_file()):
        data = file.read_bytes()
        for at in rng.integers(len(data), size=1 if harm == "delete" else 6):
            file.unlink()
            flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
            if harm != "delete":
                file.write_bytes(flipped if harm == "flip" else data[:at])
            try:
                passed = featstore.verify(store).ok
            except StoreError:
                passed = False
            if passed:
                assert content(store) == whole
                harmless.add(file.name)
            else:
                with pytest.raises(StoreError):
                    content(store)
        file.write_bytes(data)
    assert harmless == {"zarr.json"}  # those of empty groups


def test_a_probe_that_this_machine_does_not_reproduce_stops_the_work(labs, tmp_path):
    store = shutil.copytree(labs[0] / "cohort.zarr", tmp_path / "s")
    other = np.roll(featstore.open_store(store).probe["10x"], 1, axis=0)
    for name, data in arrays.to_files({"probe/10x": other}).items():
        (store / name).write_bytes(data)
    described = arrays.describe(other).model_dump(mode="json")
    forge(store / "zarr.json", lambda header: header["probe"].update({"10x": described}))
    assert "does not reproduce" in run("verify", store, "--probe", status=1).stderr
    with pytest.raises(FeatureSpaceError, match="does not reproduce"):
        extract(labs[1] / "slides", tmp_path / "new", like=store)
    assert not (tmp_path / "new").exists()


def test_like_cannot_be_overruled(labs, tmp_path):
    for options in ({"stain": "none"}, {"scales": 5}):
        with pytest.raises(SettingsError):
            extract(labs[1] / "slides", tmp_path / "s", like=labs[0] / "cohort.zarr", **options)


def test_self_trained_encoders_travel_with_a_model_but_their_slides_do_not(labs, tmp_path):
    north, south = labs
    tensors = load_resnets(DEFAULT_ENCODER, ["10x"])["10x"].tensors
    seen = featstore.open_store(north / "cohort.zarr")["north-biopsy00"].record.fingerprint
    secrets = {"fingerprints": [seen], "patients": [patient_digest("P000")]}
    record = Pretraining(scale="10x", stain="none", stain_target=None, settings={}, **secrets)
    (encoders := tmp_path / "encoders").mkdir()
    changed = tensors | {"bn1.bias": tensors["bn1.bias"] + 0.01}
    (encoders / "10x.safetensors").write_bytes(encoder_bytes(changed, record))
    extract(north / "slides", tmp_path / "s", scales=10, encoder=encoders)
    weights = featstore.open_store(tmp_path / "s").space.sets["10x"].weights

    options = {"pseudonymize": True, "labels": north / "clinic.csv", "columns": "status"}
    sent = pack(tmp_path / "s", tmp_path / "s.zip", **options).file
    slide = south / "slides/south-biopsy00.svs"
    for given in (None, DEFAULT_ENCODER):
        with pytest.raises(FeatureSpaceError, match=f"needs these weights:\n.*{weights}"):
            extract(slide, tmp_path / "t", like=sent, encoder=given)

    options = ["--target=status", "--folds=3", "--head=linear", "--out", tmp_path / "model"]
    assert "pretrain" in run("train", sent, "--labels", sent, *options).stderr.lower()
    model = pack(tmp_path / "model", tmp_path / "model.zip").file
    shutil.rmtree(encoders)
    with pytest.raises(FeatstoreError, match=f"(?s){weights}.*--encoder"):
        pack(tmp_path / "model", tmp_path / "again.zip")
    for path in (sent, model):
        data = searchable(path)
        assert not any(found[0].encode() in data for found in secrets.values())
    assert extract(slide, tmp_path / "t", like=model).extracted == ["south-biopsy00"]
    run("score", model, tmp_path / "t", "--out", tmp_path / "scores.csv")
