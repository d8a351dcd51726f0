import pytest

from featstore.pretrain import pretrain
from tests import synthetic
from tests.pretrain.runs import QUICK


@pytest.fixture(scope="session")
def slides(tmp_path_factory):
    """Two synthetic slides of 3 × 2 patches at 10×. The first has a TCGA barcode."""
    folder = tmp_path_factory.mktemp("slides")
    for seed, name in enumerate(["TCGA-AA-0001-01Z-00-DX1", "b"]):
        synthetic.write_svs(folder / f"{name}.svs", synthetic.tissue(448, 672, seed), 1.0)
    return folder


@pytest.fixture(scope="session")
def trained(slides, tmp_path_factory):
    """The folder of an undisturbed run."""
    out = tmp_path_factory.mktemp("trained")
    pretrain(slides, out, **QUICK)
    return out
