import pytest

from featstore_heads import train
from tests.explore.lab import make_lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Read only. Tests that change the store copy it."""
    return make_lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="session")
def model(lab):
    options = {"target": "diagnosis", "positive": "<b>sick</b>", "split_by": "slide", "folds": 3}
    options |= {"labels": lab / "labels.csv", "site_column": "site", "head": "linear"}
    return train(lab / "lab.zarr", out=lab / "model", **options).model
