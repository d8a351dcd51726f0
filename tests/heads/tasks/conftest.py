"""Synthetic cohorts whose targets follow one hidden number per patient."""

import numpy as np
import pytest

import featstore_heads
from tests.heads import cohorts

OPTIONS = {
    "survival": {"time": "days", "event": "status"},
    "regression": {"target": "size", "task": "regression"},
    "classification": {"target": "grade", "positive": "high"},
}


def make(folder, patients, seed, **more):
    """The image shows `hidden`. The risk also rises with `age`, which the image does not show."""
    rng = np.random.default_rng(seed)
    hidden, age = rng.normal(size=(2, patients))
    ends = rng.exponential(100 * np.exp(-3 * hidden - 2.5 * age))
    lost, size = rng.exponential(1000, patients), 50 + 10 * (hidden + age)

    def draw(rng, rows, label, patient):
        return rng.normal(size=(rows, cohorts.DIM)) + hidden[patient] * (np.arange(cohorts.DIM) < 4)

    made = cohorts.make(folder, range(patients), draw=draw, seed=seed, rows=8, **more)
    for row in made.table:
        at = row.pop("label")
        row |= {"days": int(min(ends[at], lost[at]) / 5) * 5, "size": round(size[at], 2)}
        row |= {"status": "1:DECEASED" if ends[at] < lost[at] else "0:LIVING"}
        row |= {"age": round(60 + 10 * age[at]), "site": "AB"[at % 2], "hidden": hidden[at]}
        row |= {"grade": "high" if size[at] > 50 else "low"}
    cohorts.write_csv(made.labels, made.table)
    return made


def train(made, out, kind, **options):
    options = {"labels": made.labels} | OPTIONS[kind] | options
    return featstore_heads.train(made.store, out=out, **options)


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    return make(tmp_path_factory.mktemp("clinic"), 60, 0, slides=2)


@pytest.fixture(scope="session")
def other_clinic(tmp_path_factory):
    return make(tmp_path_factory.mktemp("other"), 40, 1, name="n")


@pytest.fixture(scope="session")
def models(clinic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    options = {"covariate": "age", "site_column": "site"}
    return {kind: train(clinic, folder / kind, kind, **options) for kind in OPTIONS}
