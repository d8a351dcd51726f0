import pytest

from tests import synthetic


@pytest.fixture
def slides(tmp_path):
    """A folder with two small slides of two locations each."""
    for seed, name in enumerate("ab"):
        synthetic.write_svs(tmp_path / f"slides/{name}.svs", synthetic.tissue(448, 896, seed), 0.5)
    return tmp_path / "slides"
