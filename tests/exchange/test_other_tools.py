import json

import anndata
import h5py
import numpy as np
import pytest
import torch

import featstore
from featstore.errors import FeatstoreError, FeatureSpaceError, SettingsError
from featstore.exchange import export, import_features
from tests.stores import TUMOR, centers, make_store, run, vectors

CLAM = {"format": "clam", "encoder": "mine", "patch_size": 224, "scale": 10, "mpp": 0.5}
CORNERS = [[448 * n, 0] for n in range(5)]  # of `centers` at 10x


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "s", {"a.1": 1, "007": 2})


def write_h5(path, attributes=(), **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def test_clam_gets_its_h5_and_its_bare_tensor(store, tmp_path):
    run("export", store.location, "--format", "clam", "--scale", 10, "--out", tmp_path / "o")
    with h5py.File(tmp_path / "o/h5_files/a.1.h5") as file:
        assert (file["features"].dtype, file["coords"].dtype) == (np.float32, np.int64)
        assert file["coords"][:].tolist() == CORNERS
        np.testing.assert_array_equal(file["features"], vectors(1)["10x"])
    tensor = torch.load(tmp_path / "o/pt_files/007.pt", weights_only=True)
    assert tensor.dtype == torch.float32
    np.testing.assert_array_equal(tensor, vectors(2)["10x"])


def test_trident_gets_its_folders_and_attributes_for_the_scale(store, tmp_path):
    export(store, tmp_path, format="trident", scale=5)
    with h5py.File(tmp_path / "5x_224px_0px_overlap/features_mine/007.h5") as file:
        assert file["coords"][1].tolist() == [224, -224]
        assert dict(file["coords"].attrs) == {
            "patch_size": 224,
            "patch_size_level0": 896,
            "level0_magnification": 20,
            "target_magnification": 5,
            "overlap": 0,
            "name": "007",
            "level0_width": 2464,
            "level0_height": 672,
        }


def test_stamp_gets_microns(store, tmp_path):
    export(store, tmp_path, format="stamp")
    with h5py.File(tmp_path / "007.h5") as file:
        assert (file["feats"].dtype, file["coords"].dtype) == (np.float16, np.float32)
        assert file["coords"][1].tolist() == [224, 0]
        stated = {"unit": "um", "tile_size_um": 224, "tile_size_px": 224, "feat_type": "tile"}
        assert dict(file.attrs) == stated | {"extractor": "mine", "level0_mpp": 0.5}


def test_anndata_gets_a_row_per_location_of_the_region(store, tmp_path):
    store.set_outlines("007", [TUMOR])
    done = export(store, tmp_path, format="anndata", region="tumor")
    assert (done.exported, list(done.left_out)) == (["007"], ["a.1"])
    data = anndata.read_h5ad(tmp_path / "007.h5ad")
    np.testing.assert_array_equal(data.X, vectors(2)["10x"][:1])
    assert (data.obsm["spatial"].tolist(), data.obs.slide.tolist()) == ([[224, 224]], ["007"])


def test_export_stays_in_its_folder_and_overwrites_nothing(tmp_path):
    store = make_store(tmp_path / "s", {"../up": 1, "..%2Fup": 2, "é ü": 3}, encoder="../..")
    for format in ("stamp", "trident"):
        done = export(store, tmp_path / "o/ut", format=format)
    assert sorted(done.renamed) == ["..%2Fup", "../up"]
    assert len(list(tmp_path.rglob("*.h5"))) == len(list((tmp_path / "o/ut").rglob("*.h5"))) == 6
    with pytest.raises(FeatstoreError, match="--overwrite"):
        export(store, tmp_path / "o/ut", format="stamp", scale=5)


@pytest.mark.parametrize("format", ["clam", "trident", "stamp"])
@pytest.mark.parametrize("mpp", [0.5, 0.2527])
def test_a_round_trip_keeps_features_and_positions(tmp_path, format, mpp):
    store = make_store(tmp_path / "s", {})
    store.add_slide("a.1", centers=centers() + 0.3, mpp=mpp, features=vectors(1))
    export(store, tmp_path / "o", format=format, scale=10)
    options = CLAM | {"mpp": mpp} if format == "clam" else {"format": format}
    assert import_features(tmp_path / "o", tmp_path / "t", **options).imported == ["a.1"]
    assert import_features(tmp_path / "o", tmp_path / "t", **options).skipped == ["a.1"]
    back = featstore.open_store(tmp_path / "t")
    assert back.space == store.space.at(["10x"])
    assert back["a.1"].record.geometry.mpp == pytest.approx((mpp, mpp))
    np.testing.assert_array_equal(back["a.1"].features(10), vectors(1)["10x"])
    # A CLAM file does not say that its patches were cut between two pyramid levels.
    slack = 5 if format == "clam" and mpp != 0.5 else 1
    np.testing.assert_allclose(back["a.1"].centers, centers() + 0.3, atol=slack)


def test_what_a_file_does_not_say_is_asked_for_all_at_once(store, tmp_path):
    export(store, tmp_path / "o", format="clam")
    command = ["import", tmp_path / "o", "--format", "clam", "--store", tmp_path / "t"]
    asked = run(*command, "--encoder", "mine", status=2).stderr
    assert all(option in asked for option in ("--patch-size PX", "--scale X", "--mpp UM"))
    assert "--encoder NAME" not in asked
    assert not (tmp_path / "t").exists()


def test_stamps_own_files_need_each_slides_resolution_and_no_more(tmp_path):
    said = {"unit": "um", "tile_size_um": 256.0, "tile_size_px": 224, "extractor": "uni"}
    for seed, name in enumerate("ab"):
        write_h5(
            tmp_path / f"in/{name}.h5", said, feats=vectors(seed, 1)["5x"], coords=[[256.0, 0]]
        )
    with pytest.raises(SettingsError, match=r"Give\n  --mpp[^\n]*$"):
        import_features(tmp_path / "in", tmp_path / "t", format="stamp")
    with pytest.raises(SettingsError, match="says 224, not 256"):
        import_features(tmp_path / "in", tmp_path / "t", format="stamp", mpp=1, patch_size=256)
    (table := tmp_path / "t.csv").write_text("FILENAME,PATIENT,mpp\na.h5,P1,0.25\nb.h5,P2,0.5\n")
    import_features(tmp_path / "in", tmp_path / "t", format="stamp", slide_table=table)
    store = featstore.open_store(tmp_path / "t")
    assert store.scales == ["8.75x"]
    assert [store[s].centers.tolist() for s in "ab"] == [[[1536, 512]], [[768, 256]]]
    assert store["b"].record.patient == "P2"


def test_features_of_two_widths_never_share_a_store(tmp_path):
    for scale, rows in vectors(1).items():
        write_h5(tmp_path / f"in/{scale}.h5", features=rows, coords=CORNERS)
    with pytest.raises(FeatureSpaceError, match="vector width at 10x: 8 against 4"):
        import_features(tmp_path / "in", tmp_path / "t", **CLAM)


def test_bad_files_fail_alone(tmp_path):
    folder, rows = tmp_path / "in", vectors(1)["10x"]
    private = write_h5(tmp_path / "private.h5", features=rows)
    write_h5(folder / "good.h5", features=rows, coords=CORNERS)
    write_h5(folder / "none.h5", features=rows[:0], coords=np.empty((0, 2)))
    write_h5(folder / "nan.h5", features=rows * np.nan, coords=CORNERS)
    write_h5(folder / "short.h5", features=rows[:4], coords=CORNERS)
    write_h5(folder / "stamp.h5", feats=rows, coords=CORNERS)
    write_h5(folder / "link.h5", features=h5py.ExternalLink(private, "features"), coords=CORNERS)
    (folder / "cut.h5").write_bytes((folder / "good.h5").read_bytes()[:900])
    for name, count in (("huge", 10**12), ("unwritten", 5)):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("features", (count, 8), "f4", chunks=(1, 8))
            file.create_dataset("coords", (count, 2), "i8", chunks=(1, 2))
    options = [f"--{name.replace('_', '-')}={value}" for name, value in CLAM.items()]
    command = ["import", folder, "--store", tmp_path / "t", *options, "--json"]
    done = json.loads(run(*command, status=1).stdout)
    assert (done["imported"], done["empty"]) == (["good"], ["none"])
    assert sorted(done["failed"]) == ["cut", "huge", "link", "nan", "short", "stamp", "unwritten"]

    write_h5(folder / "good.h5", features=rows * 2, coords=CORNERS)
    assert "other features" in json.loads(run(*command, status=1).stdout)["failed"]["good"]


@pytest.mark.parametrize(
    ("pattern", "dataset", "half", "options"),
    [
        ("clam_*", "features", 128, {"format": "clam", "scale": 20}),
        ("mopadi_*", "feats", 256, {"format": "stamp", "scale": 10, "coords": "level0"}),
    ],
)
def test_real_files_of_other_tools(samples, tmp_path, pattern, dataset, half, options):
    (path,) = (samples / "features").glob(pattern)
    import_features(path, tmp_path, encoder="theirs", patch_size=256, mpp=0.4942, **options)
    slide = featstore.open_store(tmp_path)[path.stem]
    with h5py.File(path) as file:
        np.testing.assert_array_equal(slide.centers, file["coords"][:] + half)
        np.testing.assert_allclose(slide.features(options["scale"]), file[dataset], 1e-3, 1e-7)
