import pytest

from tests.explore.lab import make_lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Read only. Tests that change the store copy it."""
    return make_lab(tmp_path_factory.mktemp("lab"))
