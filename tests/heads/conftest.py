import pytest

from tests.heads import cohorts


def draw(rng, rows, label, patient):
    return cohorts.shifted(rng, rows, label, patient) + 0.8 * rng.normal(size=cohorts.DIM)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """30 patients with two slides each, and a signal that is clear but not perfect."""
    return cohorts.make(tmp_path_factory.mktemp("cohort"), [0, 0, 1] * 10, draw=draw, slides=2)


@pytest.fixture(scope="session")
def trained(cohort, tmp_path_factory):
    return cohort.train(tmp_path_factory.mktemp("trained") / "model")


@pytest.fixture(scope="session")
def newcomers(tmp_path_factory):
    """Other patients, from the same source as `cohort`."""
    return cohorts.make(tmp_path_factory.mktemp("new"), [0, 1] * 10, draw=draw, name="n", seed=1)
