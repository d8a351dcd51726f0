import json

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import featstore
import featstore_heads
from featstore.errors import FeatstoreError, SettingsError
from featstore.exchange import export, import_features, merge, pack
from tests.stores import TUMOR, run

ROWS = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float16)
CORNERS = np.array([[512 * (n % 3), 512 * (n // 3)] for n in range(6)]) + 100


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def bring(tmp_path, name="s", **options):
    done = import_features(
        tmp_path / "in", tmp_path / name, format="vectors", encoder="e", **options
    )
    return done, featstore.open_store(tmp_path / name)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_every_kind_of_file_gives_the_same_rows(folder, tmp_path):
    tensor = torch.from_numpy(ROWS).float()
    torch.save(tensor.requires_grad_(), folder / "bare.1.pt")
    torch.save({"feats": tensor[None], "note": "x"}, folder / "dict.pt")
    np.save(folder / "one.npy", ROWS.astype(np.float64))
    np.savez(folder / "unnamed.npz", ROWS)
    np.savez_compressed(folder / "named.npz", features=ROWS, other=[1])
    write_h5(folder / "hdf.h5", anything=ROWS)
    done, store = bring(tmp_path, scale=20)
    assert done.imported == ["bare.1", "dict", "hdf", "named", "one", "unnamed"]
    for slide in done.imported:
        np.testing.assert_array_equal(store[slide].features("20x"), ROWS)
    assert bring(tmp_path, scale=20)[0].skipped == done.imported


@pytest.mark.parametrize(
    ("options", "shift", "microns"),
    [({}, 256, np.nan), ({"patch_size": 256, "scale": 10, "mpp": 0.25}, 512, 153)],
)
def test_coordinates_are_top_left_corners(folder, tmp_path, options, shift, microns):
    np.savez(folder / "a.npz", features=ROWS, coords=CORNERS)
    store = bring(tmp_path, **options)[1]
    np.testing.assert_array_equal(store["a"].centers, CORNERS + shift)
    np.testing.assert_equal(store.to_pandas().x_um[0], microns)
    assert bring(tmp_path, **options)[0].skipped == ["a"]


class Plain:
    pass


def test_a_bad_file_fails_alone_and_is_named(folder, tmp_path):
    np.save(folder / "a.npy", ROWS)
    torch.save(Plain(), folder / "object.pt")
    np.save(folder / "pickled.npy", np.array([Plain()]))
    np.save(folder / "wide.npy", np.ones((2, 9)))
    np.save(folder / "nan.npy", ROWS * np.nan)
    np.savez(folder / "two.npz", ROWS, ROWS)
    write_h5(folder / "short.h5", features=ROWS, coords=CORNERS[:3])
    (folder / "cut.pt").write_bytes(b"")
    np.save(folder / "none.npy", ROWS[:0])
    done = bring(tmp_path)[0]
    assert (done.imported, done.empty, len(done.failed)) == (["a"], ["none"], 7)
    assert all(slide in reason for slide, reason in done.failed.items())
    assert "Python objects" in done.failed["object"] and "Python objects" in done.failed["pickled"]
    with pytest.raises(SettingsError, match="--encoder"):
        import_features(folder, tmp_path / "t", format="vectors")


def test_without_coordinates_no_position_is_made_up(folder, tmp_path):
    np.save(folder / "a.npy", ROWS)
    store = bring(tmp_path)[1]
    assert [*store["a"].record.arrays] == ["10x"] and store["a"].record.geometry is None
    assert store.to_pandas()[["x", "y", "x_um", "y_um"]].isna().all(axis=None)
    assert "unknown size at unknown µm/px" in run("info", store.location).output
    with pytest.raises(FeatstoreError, match="without coordinates"):
        store.set_outlines("a", [TUMOR])
    for format in ("trident", "stamp"):
        with pytest.raises(FeatstoreError, match="without coordinates"):
            export(store, tmp_path / format, format=format)
    export(store, tmp_path / "clam", format="clam")
    assert [path.name for path in (tmp_path / "clam").iterdir()] == ["pt_files"]
    export(store, tmp_path / "ann", format="anndata")
    data = anndata.read_h5ad(tmp_path / "ann/a.h5ad")
    assert not data.obsm and "x" not in data.obs and "mpp" not in data.uns["featstore"]
    pack(store, tmp_path / "p.zip")
    merge([tmp_path / "p.zip", store.location], tmp_path / "m")
    np.testing.assert_array_equal(featstore.open_store(tmp_path / "m")["a"].features("10x"), ROWS)


def test_only_slides_with_coordinates_get_heatmaps(folder, tmp_path):
    rng = np.random.default_rng(1)
    for n in range(12):
        placed = {"coords": CORNERS} if n == 0 else {}
        np.savez(folder / f"s{n}.npz", features=rng.normal(n % 2, size=(6, 8)), **placed)
    table = pd.DataFrame(
        {"slide": [f"s{n}" for n in range(12)], "y": [0, 1] * 6, "patient": range(12)}
    )
    table.to_csv(tmp_path / "y.csv", index=False)
    store, model = bring(tmp_path)[1], tmp_path / "model"
    featstore_heads.train(
        store, labels=tmp_path / "y.csv", target="y", out=model, folds=3, head="linear"
    )
    assert "No heatmap" in (model / "report.html").read_text()
    outputs = {
        "out": tmp_path / "o.csv",
        "locations": tmp_path / "l.csv",
        "heatmaps": tmp_path / "h",
    }
    with pytest.warns(UserWarning, match="without coordinates"):
        featstore_heads.score(model, store, **outputs)
    assert sorted(path.name for path in (tmp_path / "h").iterdir()) == ["s0.geojson", "s0.png"]
    square = json.loads((tmp_path / "h/s0.geojson").read_text())["features"][0]["geometry"]
    assert square["coordinates"][0][::2] == [[100, 100], [612, 612], [100, 100]]
    rows = pd.read_csv(tmp_path / "l.csv", dtype=str, keep_default_na=False)
    assert len(rows) == 72 and set(rows.x[rows.slide != "s0"]) == {""}


def test_real_tensors_import(samples, tmp_path):
    path = min((samples / "features").glob("TCGA-*.pt"))
    done = import_features(path, tmp_path / "s", format="vectors", encoder="hipt")
    stored = featstore.open_store(tmp_path / "s")[done.imported[0]].features("10x")
    np.testing.assert_allclose(stored, torch.load(path, weights_only=True), atol=5e-3)


def test_placeholder_coordinates_are_no_positions(folder, tmp_path):
    np.savez(folder / "a.npz", features=ROWS, coords=np.zeros_like(CORNERS))
    assert not bring(tmp_path)[1]["a"].has_positions


def test_a_file_of_coordinates_is_not_taken_for_a_slide(folder, tmp_path):
    np.save(folder / "a_coords.npy", CORNERS)
    np.save(folder / "a_features.npy", ROWS)
    with pytest.raises(FeatstoreError, match=r"a_coords\.npy seems to hold coordinates"):
        bring(tmp_path)
    assert not (tmp_path / "s").exists()
