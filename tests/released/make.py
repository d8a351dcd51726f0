"""Writes this release's synthetic store, pack and model: python -m tests.released.make.

Run it once for each new format version. The files of earlier versions are never made again.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import featstore_heads
from featstore.exchange import pack
from featstore.store import FeatureSpace, Geometry, SlideRecord
from featstore.store.creation import ensure_store
from featstore.store.records import FORMAT_VERSION, Pretraining, Sampling, StainFit
from featstore.store.space import Recipe, Stains
from tests.stores import TUMOR, centers

ROWS = {"long": 1025, "é 1/2": 3, "s2": 4, "s3": 4, "s4": 4, "s5": 4}
SCALES = {"5x": 2, "10x": 1}  # µm/px
MASK = np.eye(3, 4, dtype=np.uint8)
THUMBNAIL = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
PROBE = np.arange(9, dtype=np.float32).reshape(3, 3)


def features(slide, scale):
    """Quarters, which float16 holds exactly. Slides at odd places are positive."""
    number, rows = list(ROWS).index(slide), np.arange(ROWS[slide])[:, None]
    return ((rows * [1, 2, 3] + number + SCALES[scale]) % 7 / 4 + number % 2).astype(np.float16)


def make_store(path):
    stains = Stains(haematoxylin=(0.6, 0.7, 0.3), eosin=(0.2, 0.9, 0.3), strength=(2, 1))
    scale = {"patch_px": 224, "dim": 3, "encoder": "synthetic", "weights": "0" * 64}
    scale |= {"pixel_rule": 1, "input_mean": (0.5,) * 3, "input_std": (0.25,) * 3}
    scale |= {"stain": "vahadane", "stain_target": stains}
    space = FeatureSpace(sets={name: Recipe(mpp=mpp, **scale) for name, mpp in SCALES.items()})
    trained = Pretraining(
        scale="10x", stain="vahadane", stain_target=stains, settings={}, fingerprints=["file 0"]
    )
    store = ensure_store(path, space, dict.fromkeys(SCALES, PROBE), {"10x": trained})
    for number, slide in enumerate([*ROWS, "blank"]):
        record = SlideRecord(
            id=slide,
            status="done" if slide in ROWS else "empty",
            fingerprint=f"file {number}",
            stamp="0" * 16,
            geometry=Geometry(mpp=(0.5, 0.5), size=(500_000, 448)),
            sampling=Sampling(stride_um=224, tissue_rule=1),
            stain=StainFit(stains=stains, gain=(1, 1e-5)),
            arithmetic=dict.fromkeys(SCALES, "float32"),
            mask_mpp=16,
            thumbnail_mpp=16,
            origin="north",
            patient=f"P{number}",
        )
        values = {"mask": MASK, "thumbnail": THUMBNAIL}
        if slide in ROWS:
            values["centers"] = centers(ROWS[slide]).astype(np.float64)
            values |= {scale: features(slide, scale) for scale in SCALES}
        with store.claim(slide):
            store.commit(record, values)
    store.set_outlines("long", [TUMOR])
    store.note_failure("broken", "It is truncated.")
    return store


def main():
    out = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    out.mkdir()
    with tempfile.TemporaryDirectory() as work:
        store, labels = make_store(Path(work, "store")), Path(work, "labels.csv")
        shutil.make_archive(out / "store", "zip", store.location)
        rows = "".join(f"{slide},{number % 2}\n" for number, slide in enumerate(ROWS))
        labels.write_text(f"slide,y\n{rows}", encoding="utf-8")
        pack(store, out / "pack.zip", labels=labels, columns="y", thumbnails=True)
        options = {"target": "y", "head": "linear", "folds": 3, "region": "tissue"}
        model = featstore_heads.train(
            store, labels=labels, out=Path(work, "model"), **options
        ).model
        manifest = featstore_heads.model.Model(model).manifest  # its encoder has no weights to pack
        unpacked = manifest.model_copy(update={"self_trained": []})
        (model / "model.json").write_bytes(featstore_heads.model.seal(unpacked))
        pack(model, out / "model.zip")
        featstore_heads.score(out / "model.zip", store, out=out / "scores.csv")


if __name__ == "__main__":
    main()
