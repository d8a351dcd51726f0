import anndata
import h5py
import numpy as np
import pytest

import featstore
from featstore.errors import FeatstoreError
from featstore.exchange import export, import_features
from featstore.store import Geometry, SlideRecord
from tests.stores import centers, make_store, vectors

CLAM = {"encoder": "mine", "patch_size": 224, "scale": 10, "mpp": 0.5}
IDS = ["a\rb", "a\0b", "'x", "Müller Иванов", "a/b", "100%"]
CENTERS = centers() + 90_000.0


def oblong(path, mpp):
    store = make_store(path, {})
    record = SlideRecord(id="a", status="done", fingerprint="f", geometry=Geometry(mpp=mpp))
    store.commit(record, {"centers": CENTERS, **vectors(1)})
    return store


@pytest.mark.parametrize(
    ("format", "mpp"),
    [("stamp", (0.5, 1.0)), ("stamp", (0.2520, 0.2531)), ("trident", (0.2520, 0.2531))],
)
def test_centres_return_where_pixels_are_not_square(tmp_path, format, mpp):
    export(oblong(tmp_path / "s", mpp), tmp_path / "o", format=format)
    import_features(tmp_path / "o", tmp_path / "t", format=format)
    back = featstore.open_store(tmp_path / "t")["a"]
    assert back.record.geometry.mpp == pytest.approx(mpp)
    np.testing.assert_allclose(back.centers, CENTERS, atol=0.75)


@pytest.mark.parametrize("format", ["clam", "trident"])
def test_formats_of_square_patches_refuse_oblong_pixels(tmp_path, format):
    with pytest.raises(FeatstoreError, match=r"0\.5 × 1 µm"):
        export(oblong(tmp_path / "s", (0.5, 1.0)), tmp_path / "o", format=format)
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("format", ["clam", "trident", "stamp"])
def test_any_id_returns(tmp_path, format):
    store = make_store(tmp_path / "s", {slide: seed for seed, slide in enumerate(IDS)})
    export(store, tmp_path / "o", format=format)
    options = CLAM if format == "clam" else {}
    import_features(tmp_path / "o", tmp_path / "t", format=format, **options)
    back = featstore.open_store(tmp_path / "t")
    for seed, slide in enumerate(IDS):
        np.testing.assert_array_equal(back[slide].features(10), vectors(seed)["10x"])


def test_anndata_holds_any_id(tmp_path):
    store = make_store(tmp_path / "s", dict.fromkeys(IDS, 1), patients={s: s for s in IDS})
    export(store, tmp_path / "o", format="anndata")
    found = {anndata.read_h5ad(path).obs.slide.iloc[0] for path in (tmp_path / "o").iterdir()}
    assert found == {*IDS, "a%00b"} - {"a\0b"}


def test_features_with_a_leading_axis_of_one_are_imported(tmp_path):
    rows = vectors(1)["10x"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(features=rows[None], coords=centers()[None] - 224)
    import_features(tmp_path / "a.h5", tmp_path / "t", format="clam", **CLAM)
    back = featstore.open_store(tmp_path / "t")["a"]
    np.testing.assert_array_equal(back.features(10), rows)
    np.testing.assert_array_equal(back.centers, centers())


@pytest.mark.parametrize("scale", ["2.5x", "5x", "10x"])
def test_stamps_heatmap_has_a_cell_for_every_tile(tmp_path, scale):
    cells = np.indices((5, 4)).reshape(2, -1).T
    centers, rows = (112 + 224 * cells) / 0.2527, np.arange(40.0).reshape(20, 2)
    store = featstore.create_store(tmp_path / "s", encoder="mine", dims={scale: 2})
    store.add_slide("a", centers=centers, mpp=0.2527, features={scale: rows})
    export(store, tmp_path / "o", format="stamp")
    with h5py.File(tmp_path / "o/a.h5") as file:
        coords, side = file["coords"][:], file.attrs["tile_size_um"]
    stride = min(np.diff(np.unique(axis)).min() for axis in coords.T)  # as STAMP finds it
    np.testing.assert_array_equal(np.round(coords / stride), cells)
    np.testing.assert_allclose(coords + side / 2, centers * 0.2527, atol=1e-3)
    import_features(tmp_path / "o", tmp_path / "t", format="stamp")
    back = featstore.open_store(tmp_path / "t")
    assert back.space == store.space
    np.testing.assert_allclose(back["a"].centers, centers, atol=0.01)
