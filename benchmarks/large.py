"""Memory on very large slides, and time on a very large store.

python -m benchmarks.large WORK_DIR slides|store
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import featstore
from benchmarks.paving import paved_slide
from benchmarks.process import FEATSTORE, timed
from featstore.slides.discovery import SlideSource

MANY = 10_000


def slides(work: Path) -> None:
    """The tissue is a fraction of each, so that this takes minutes; all of each is masked."""
    for path in (
        paved_slide(work / "wide.svs", (100_000, 80_000), 0.2527, tissue=0.3),
        paved_slide(work / "one-level.svs", (40_000, 40_000), 0.5021, downsamples=(1,), tissue=0.3),
    ):
        with tempfile.TemporaryDirectory(dir=work) as store:
            run = timed(FEATSTORE, "extract", path, "--store", store, "--json")
        embeddings = run.json()["embeddings"]
        print(f"{path.name}: {embeddings} embeddings, {run.seconds:.0f} s, {run.peak_gb:.2f} GB")


def store(work: Path) -> None:
    folder, location = work / "many", work / "many.zarr"
    if not location.exists():
        _fill(folder, location)
    listing = "import featstore, sys; print(len(featstore.open_store(sys.argv[1]).slide_ids))"
    for label, command in {
        "open and list": (sys.executable, "-c", listing, location),
        "info": (FEATSTORE, "info", location),
        "resume": (FEATSTORE, "extract", folder, "--store", location),
    }.items():
        print(f"{label}, {MANY:,} slides: {min(timed(*command).seconds for _ in range(3)):.2f} s")


def _fill(folder: Path, location: Path) -> None:
    """One small slide is really extracted, and its arrays are committed again under other ids."""
    first = paved_slide(folder / "s0.svs", (480, 480), 0.5, downsamples=(1,), tissue=2)
    timed(FEATSTORE, "extract", first, "--store", location)
    opened, data = featstore.open_store(location), first.read_bytes()
    slide = opened["s0"]
    values: dict[str, np.ndarray] = {name: slide.array(name) for name in slide.record.arrays}
    for number in range(1, MANY):
        source = SlideSource(f"s{number}", folder / f"s{number}.svs")
        source.path.write_bytes(data + source.id.encode())
        own = {"id": source.id, "fingerprint": source.fingerprint(), "stamp": source.stamp()}
        opened.commit(slide.record.model_copy(update=own), values)


if __name__ == "__main__":
    {"slides": slides, "store": store}[sys.argv[2]](Path(sys.argv[1]))
