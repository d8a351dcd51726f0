"""Small stores of synthetic vectors, and ways to look into and tamper with them."""

import json

import numpy as np
from click.testing import CliRunner

import featstore
from featstore.store import Outline, documents
from featstore_cli.commands import main

DIMS = {"10x": 8, "5x": 4}
SQUARE = [[0, 0], [500, 0], [500, 500], [0, 500], [0, 0]]
TUMOR = Outline(name="Tumor", geometry={"type": "Polygon", "coordinates": [SQUARE]})


def vectors(seed, rows=5, dims=DIMS):
    rng = np.random.default_rng(seed)
    return {scale: rng.normal(size=(rows, dim)).astype(np.float16) for scale, dim in dims.items()}


def centers(rows=5):
    """A row of patches that touch at 10x and 0.5 µm/px. Only the first is inside `TUMOR`."""
    return np.stack([224 + 448 * np.arange(rows), np.full(rows, 224)], axis=1)


def make_store(path, seeds, *, patients=None, rows=5, encoder="mine"):
    """`seeds` maps slide ids to seeds. One seed is one slide."""
    store = featstore.create_store(path, encoder=encoder, dims=DIMS)
    for slide, seed in seeds.items():
        patient = (patients or {}).get(slide)
        features = vectors(seed, rows)
        store.add_slide(slide, centers=centers(rows), mpp=0.5, features=features, patient=patient)
    return store


def other_encoder(path, seeds):
    """The set `uni-10x`, on the locations that `make_store` gives."""
    made = featstore.create_store(path, encoder="uni", dims={"uni-10x": 8})
    for slide, seed in seeds.items():
        made.add_slide(
            slide, centers=centers(), mpp=0.5, features=vectors(seed, dims={"uni-10x": 8})
        )
    return made


def content(location):
    """All that a reader can get from a store."""
    store = featstore.open_store(location)
    slides = [store[record.id] for record in store.records()]
    return (
        store.header,
        {scale: rows.tobytes() for scale, rows in store.probe.items()},
        {name: store.read(name) for name in store.attachments},
        [(s.record, s.outlines, [s.array(n).tobytes() for n in s.record.arrays]) for s in slides],
    )


def forge(path, change):
    """Edit a record as a sender could, with a checksum that holds."""
    document = json.loads(path.read_text())
    attributes = document["attributes"]
    change(attributes["featstore"])
    attributes["checksum"] = documents.digest(attributes["featstore"])
    path.write_text(json.dumps(document))


def run(*arguments, status=0):
    """The command's result. An error that would show a traceback fails the test."""
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
