import pickle

import numpy as np
import pytest
import torch

import featstore
from featstore.errors import DamagedStoreError, SettingsError
from featstore.exchange import pack
from tests.stores import TUMOR, centers, make_store, vectors


@pytest.fixture
def store(tmp_path):
    store = make_store(tmp_path / "s", {"b": 2, "a": 1}, patients={"a": "P1"})
    store.set_outlines("a", [TUMOR])
    return store


def test_the_dask_array_and_the_table_have_matching_rows(store):
    features, table = store.to_dask(10), store.to_pandas()
    assert features.chunks == ((5, 5), (8,))
    np.testing.assert_array_equal(features[(table.slide == "b").to_numpy()], vectors(2)["10x"])
    assert table.row.tolist() == [0, 1, 2, 3, 4] * 2
    np.testing.assert_array_equal(table[["x_um", "y_um"]][:5], centers() / 2)
    assert table.in_Tumor[:5].tolist() == [True, False, False, False, False]
    assert table.in_Tumor[5:].isna().all()  # not outlined, so unknown
    assert table.patient.isna().tolist() == [False] * 5 + [True] * 5


def test_the_dask_array_reads_only_what_is_computed_and_refuses_damage(store, tmp_path):
    (tmp_path / "s/slides/b/10x/c/0/0").unlink()
    features = store.to_dask("10x")
    np.testing.assert_array_equal(features[:5], vectors(1)["10x"])
    with pytest.raises(DamagedStoreError, match="Slide b"):
        features.compute()


def test_an_empty_store_gives_empty_views(tmp_path):
    store = make_store(tmp_path, {})
    assert store.to_dask(5).compute().shape == (0, 4)
    assert len(store.to_pandas()) == len(store.to_torch(5)) == 0


def test_views_of_a_zip_can_be_sent_to_workers(store, tmp_path):
    packed = featstore.open_store(pack(store, tmp_path / "p.zip").file)
    features, bags = pickle.loads(
        pickle.dumps([packed.to_dask(5), packed.to_torch(5, None, "any")])
    )
    np.testing.assert_array_equal(features[5:], vectors(2)["5x"])
    assert bags[0]["features"].shape == (1, 4)


def test_bags_come_through_a_data_loader_with_their_labels(store):
    bags = store.to_torch("10x", labels={"b": 1, "a": 0}, region="tissue")
    first, second = torch.utils.data.DataLoader(bags, batch_size=None)
    assert (first["slide"], first["label"], second["label"]) == ("b", 1, 0)
    assert first["features"].dtype == torch.float32
    np.testing.assert_array_equal(first["features"], vectors(2)["10x"])


def test_bags_never_mix_outlined_and_whole_slides(store):
    with pytest.raises(SettingsError, match="choose the rows"):
        store.to_torch("10x")
    bags = store.to_torch("10x", region="tumor")
    assert bags.slide_ids == ["a"]
    np.testing.assert_array_equal(bags[0]["centers"], centers()[:1])
