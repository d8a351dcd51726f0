"""A cohort whose features tell the patient, and whose labels are random, must score at chance.

That holds however it has been packed, renamed, zipped, merged or encoded again.
"""

import shutil
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import featstore
import featstore_heads
from featstore.exchange import merge, pack
from tests.heads.cohorts import centers, read_csv, write_csv

PATIENTS, DIM, ROWS = 40, 64, 6
CHANCE = 0.8  # three standard errors above 0.5. With a leak the AUC is near 1
STEPS = ("pack", "pseudonymize", "pseudonymize and lose the key", "zip", "merge", "re-encode")


@dataclass(frozen=True)
class Batch:
    """`patients` gives each slide's true patient, whatever the slide is called by now."""

    path: Path
    patients: dict
    key_lost: bool = False


class Lab:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.numbers = folder, np.random.default_rng(seed), count()
        self.looks = 3 * self.rng.normal(size=(2 * PATIENTS, DIM))
        self.labels = np.concatenate([self.rng.permutation(PATIENTS) % 2 for _ in range(2)])

    def place(self, suffix=""):
        return self.folder / f"n{next(self.numbers)}{suffix}"

    def store(self, slides):
        """From each slide's id, patient and rows."""
        store = featstore.create_store(self.place(), encoder="mine", dims={"10x": DIM})
        for slide, patient, rows in slides:
            features = {"10x": rows}
            store.add_slide(slide, centers=centers(ROWS), mpp=1, features=features, patient=patient)
        return Path(store.location)

    def scan(self, name, patients):
        noise = self.rng.normal(size=(len(patients), ROWS, DIM))
        path = self.store(
            (f"{name}{p}", f"P{p}", self.looks[p] + own)
            for p, own in zip(patients, noise, strict=True)
        )
        return Batch(path, {f"{name}{p}": p for p in patients})

    def send(self, batch, step):
        if step == "pack" or (step == "zip" and batch.path.is_file()):
            return replace(batch, path=pack(batch.path, self.place(".zip")).file)
        if step == "zip":
            return replace(batch, path=Path(shutil.make_archive(self.place(), "zip", batch.path)))
        if step == "merge":
            merge(batch.path, path := self.place())
            return replace(batch, path=path)
        if step == "re-encode":
            slides = featstore.open_store(batch.path).slides()
            noise = 1 + 0.005 * self.rng.normal(size=(len(slides), ROWS, DIM))
            path = self.store(
                (f"x{s.id}", s.record.patient, s.features("10x") * own)
                for s, own in zip(slides, noise, strict=True)
            )
            return replace(
                batch, path=path, patients={f"x{s}": p for s, p in batch.patients.items()}
            )
        done = pack(batch.path, self.place(".zip"), pseudonymize=True)
        names = {row["slide"]: row["slide_pseudonym"] for row in read_csv(done.key)}
        if lost := "lose" in step:
            done.key.unlink()
        patients = {names[slide]: patient for slide, patient in batch.patients.items()}
        return Batch(done.file, patients, batch.key_lost or lost)

    def travel(self, batch, most=3):
        for step in self.rng.choice(STEPS, self.rng.integers(most + 1)):
            batch = self.send(batch, step)
        return batch

    def table(self, *batches):
        slides = {slide: p for batch in batches for slide, p in batch.patients.items()}
        rows = [{"slide": slide, "y": self.labels[p]} for slide, p in slides.items()]
        return write_csv(self.place(".csv"), rows)

    def train(self, *batches, stores=None):
        options = {"target": "y", "head": "linear", "out": self.place()}
        stores = stores or [batch.path for batch in batches]
        return featstore_heads.train(stores, labels=self.table(*batches), **options)

    def score(self, model, batch, **options):
        options |= {"labels": self.table(batch), "out": self.place(".csv")}
        return featstore_heads.score(model, batch.path, **options)


@pytest.mark.parametrize("seed", range(10))
def test_a_cross_validated_figure_is_at_chance_where_the_overlap_can_be_known(tmp_path, seed):
    lab = Lab(tmp_path, seed)
    first, same_slides = lab.scan("a", range(PATIENTS)), seed % 2
    second = lab.send(first, "re-encode") if same_slides else lab.scan("b", range(PATIENTS))
    first, second = lab.travel(first), lab.travel(second)
    stores = None
    if lab.rng.random() < 0.4:
        merge([first.path, second.path], stores := lab.place(), skip_duplicates=True)
    result = lab.train(first, second, stores=stores)
    if not same_slides and (first.key_lost or second.key_lost):
        assert any("key is not at hand" in caution for caution in result.results.cautions)
        return
    patients = first.patients | second.patients
    assert len({(patients[row["slide"]], row["fold"]) for row in result.predictions}) == PATIENTS
    assert result.results.patients == PATIENTS
    assert result.auc["ensemble"]["slide"] < CHANCE


@pytest.mark.parametrize("seed", range(8))
def test_an_external_figure_is_at_chance_or_withheld_and_strangers_get_theirs(tmp_path, seed):
    lab = Lab(tmp_path, seed)
    own = lab.scan("a", range(PATIENTS))
    model = lab.train(trained := lab.travel(own, 2)).model
    if packed := seed % 2:
        model = pack(model, lab.place(".zip")).file

    again = lab.score(model, lab.travel(own), independent=True)
    assert {row["in_training"] for row in again.rows} == {"slide"} and again.auc is None
    assert lab.score(model, lab.travel(lab.scan("b", range(PATIENTS)))).auc is None

    strangers = lab.travel(lab.scan("c", range(PATIENTS, 2 * PATIENTS)), 2)
    result = lab.score(model, strangers)
    if packed or trained.key_lost or strangers.key_lost:
        assert "--independent" in result.withheld
        result = lab.score(model, strangers, independent=True)
    assert result.validation.slides == PATIENTS
    assert result.auc["ensemble"]["slide"] < CHANCE


def test_a_leak_that_nothing_reveals_would_be_seen_by_these_tests(tmp_path):
    lab = Lab(tmp_path, 0)
    hidden = lab.send(lab.scan("b", range(PATIENTS)), "pseudonymize and lose the key")
    model = lab.train(lab.scan("a", range(PATIENTS))).model
    assert lab.score(model, hidden, independent=True).auc["ensemble"]["slide"] > CHANCE


def test_a_pack_keeps_one_id_under_two_origins_together_without_its_key(tmp_path):
    lab = Lab(tmp_path, 0)
    first, second = (lab.scan(name, range(PATIENTS)) for name in "ab")
    merge([first.path, second.path], pool := lab.place())
    sent = lab.send(Batch(pool, first.patients | second.patients), "pseudonymize and lose the key")
    rows = lab.train(sent).predictions
    assert len({row["patient"] for row in rows}) == 2 * PATIENTS
    assert len({(sent.patients[row["slide"]], row["fold"]) for row in rows}) == PATIENTS
