import shutil
from pathlib import Path

import pytest

from featstore.exchange import pack
from tests import synthetic
from tests.heads import cohorts


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A synthetic lab: stores `s.zarr` and `n.zarr` with their labels, two models and a slide."""
    folder = tmp_path_factory.mktemp("lab")
    cohort = cohorts.make(folder, [0, 1] * 6, scales=["10x"])
    new = cohorts.make(folder, [0, 1] * 2, scales=["10x"], name="n", seed=1, rows=4)
    for name in ("model", "other"):
        cohort.train(folder / name, folds=3)
    pack(new.store, folder / "sent.zip", pseudonymize=True)
    synthetic.write_svs(folder / "slides/a.svs", synthetic.tissue(224, 448), 1.0)
    return folder


@pytest.fixture
def lab(template, tmp_path, monkeypatch):
    """A copy of the lab, as the current folder."""
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "lab"))
    return Path()
