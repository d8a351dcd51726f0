"""The whole job on a small synthetic cohort, through the public API."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import featstore_heads
from featstore.errors import FeatstoreError
from featstore.extract import Progress, extract
from featstore_cli.workflows.synthetic import draw_slide

NOTICE = (
    "These slides and labels are synthetic: featstore drew them. "
    "The results show how the tool works, and say nothing about any disease."
)

_NOTICE_FILE = "SYNTHETIC.txt"


@dataclass(frozen=True)
class Demo:
    trained: featstore_heads.TrainResult
    scored: featstore_heads.ScoreResult


def demo(
    folder: str | os.PathLike[str] = "featstore-demo",
    *,
    patients: int = 30,
    new_slides: int = 4,
    log: Callable[[str], None] = lambda message: None,
    progress: Callable[[Progress], None] | None = None,
) -> Demo:
    """Draw a cohort in `folder`, extract it, train on it, and score a few more slides."""
    root = Path(folder).expanduser()
    if root.exists() and any(root.iterdir()) and not (root / _NOTICE_FILE).exists():
        raise FeatstoreError(f"{root} holds other files. Give a new or empty folder for the demo.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _NOTICE_FILE).write_text(NOTICE + "\n")
    log(NOTICE)
    log(f"1/4 Drawing slides in {root}")
    _draw_cohort(root, patients, new_slides)
    log("2/4 Extracting embeddings at three scales")
    for slides, store in (("slides", "cohort.zarr"), ("new-slides", "new.zarr")):
        summary = extract(root / slides, root / store, progress=progress)
        if not summary.ok:
            raise FeatstoreError("\n".join(summary.errors.values()))
    log("3/4 Training and cross-validating")
    trained = featstore_heads.train(
        root / "cohort.zarr",
        labels=root / "labels.csv",
        target="synthetic_infiltrate",
        positive="dense",
        out=root / "model",
        log=log,
    )
    log("4/4 Scoring slides that training never saw")
    scored = featstore_heads.score(
        trained.model, root / "new.zarr", out=root / "scores.csv", heatmaps=root / "heatmaps"
    )
    return Demo(trained, scored)


def _draw_cohort(root: Path, patients: int, new_slides: int) -> None:
    """The two classes' infiltrates meet in the middle, and every fifth patient has two slides."""
    rng = np.random.default_rng(0)
    rows, infiltrates = ["slide,patient,synthetic_infiltrate"], {}
    for patient in range(1, patients + 1):
        label, span = ("dense", (0.3, 1.0)) if patient % 2 else ("sparse", (0.0, 0.35))
        for letter in "ab" if patient % 5 == 0 else "a":
            slide = f"synthetic-{patient:02}{letter}"
            rows.append(f"{slide},P{patient:02},{label}")
            infiltrates[root / "slides" / f"{slide}.tif"] = rng.uniform(*span)
    for number, infiltrate in enumerate(np.linspace(0.05, 0.9, new_slides), start=1):
        infiltrates[root / "new-slides" / f"synthetic-new-{number}.tif"] = infiltrate
    (root / "labels.csv").write_text("\n".join(rows) + "\n")
    for path in infiltrates:
        path.parent.mkdir(exist_ok=True)
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(draw_slide, infiltrates, infiltrates.values(), range(len(infiltrates))))
