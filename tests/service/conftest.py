import pytest

from featstore.extract import extract
from tests import synthetic


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """Many small slides, so that a job spends much of its time claiming and committing."""
    folder = tmp_path_factory.mktemp("archive")
    for number in range(20):
        scene = synthetic.tissue(224, 224 * (1 + number % 3), number)
        synthetic.write_svs(folder / f"s{number:02}.svs", scene, 1)
    synthetic.write_svs(folder / "blank.svs", synthetic.glass(224, 224), 1)
    return folder


@pytest.fixture(scope="session")
def undisturbed(archive, tmp_path_factory):
    store = tmp_path_factory.mktemp("undisturbed")
    assert len(extract(archive, store, scales=10, device="cpu").extracted) == 20
    return store
