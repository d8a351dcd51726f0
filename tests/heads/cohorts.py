"""Small synthetic stores and their label tables."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import featstore
import featstore_heads
from featstore.store import Outline

DIM = 16
STEP = 448  # level-0 pixels between locations
WIDTH = 4  # locations in a row of the grid


def centers(rows):
    return np.stack([np.arange(rows) % WIDTH, np.arange(rows) // WIDTH], axis=1) * STEP + STEP / 2


def top_rows(count, name="Tumour"):
    """An outline around the first `count` rows of the grid."""
    right, bottom = WIDTH * STEP, count * STEP
    ring = [[0, 0], [right, 0], [right, bottom], [0, bottom], [0, 0]]
    return Outline(name=name, geometry={"type": "Polygon", "coordinates": [ring]})


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


@dataclass
class Synthetic:
    store: featstore.store.Store
    table: list[dict]
    labels: Path

    @property
    def path(self):
        return self.store.name

    def train(self, out, **options):
        options = {"labels": self.labels, "target": "label", "head": "linear"} | options
        return featstore_heads.train(self.store, out=out, **options)

    def options(self, out):
        """For `featstore train`."""
        return [self.path, "--labels", str(self.labels), "--target", "label", "--out", str(out)]


def shifted(rng, rows, label, patient):
    """Noise, with each class moved along an axis of its own."""
    return rng.normal(size=(rows, DIM)) + 1.5 * np.eye(DIM)[label]


def make(folder, labels, *, draw=shifted, slides=1, rows=12, scales=("5x", "10x"), **more):
    """A patient per label, with `slides` slides each. `draw` makes a slide's vectors.

    `name` starts the ids. `rows`, `site` and `mpp` may be functions of the patient's number.
    """
    name, rng = more.get("name", "s"), np.random.default_rng(more.get("seed", 0))
    dim = draw(rng, 1, 0, 0).shape[1]
    store = featstore.create_store(
        folder / f"{name}.zarr", encoder="synthetic", dims=dict.fromkeys(scales, dim)
    )
    table = []
    for patient, label in enumerate(labels):
        size = rows(patient) if callable(rows) else rows
        for index in range(slides):
            slide = more["ids"][patient] if "ids" in more else f"{name}{patient:03}-{index}"
            store.add_slide(
                slide,
                centers=centers(size),
                mpp=more["mpp"](patient) if "mpp" in more else 0.5,
                features={scale: draw(rng, size, label, patient) for scale in scales},
            )
            text = more["classes"][label] if "classes" in more else label
            site = {"site": more["site"](patient)} if "site" in more else {}
            table.append({"slide": slide, "patient": f"{name}P{patient:03}", "label": text} | site)
    return Synthetic(store, table, write_csv(folder / f"{name}.csv", table))


def ramps(folder):
    """Three slides whose vectors need no random numbers, for models that must outlive releases."""

    def draw(rng, rows, label, patient):
        return np.sin(np.arange(rows * DIM).reshape(rows, DIM) * (patient + 1)) + label

    return make(folder, [0, 1, 0], draw=draw, scales=["10x"], name="ramp")
