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
from featstore.storage.outputs import check_folder, text_kind, whole_file, write_whole
from featstore_cli.workflows.synthetic import draw_slide
from featstore_heads.scoring.files import ScoreFiles
from featstore_heads.training.draft import check_model_folder

NOTICE = (
    "These slides and labels are synthetic: featstore drew them. "
    "The results show how the tool works, and say nothing about any disease."
)

_NOTICE_FILE = "SYNTHETIC.txt"
_TARGET = "synthetic_infiltrate"
_NOTICE = text_kind("the demo's notice", "featstore drew them")
_LABELS = text_kind("the demo's label table", rf"\Aslide,patient,{_TARGET}\r?\n")
_SLIDE = text_kind("a slide that the demo drew", "drawn by featstore demo")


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
    """Draw a cohort in `folder`, extract it, train on it, and score a few more slides.

    Parameters
    ----------
    folder
        Gets the synthetic slides, the stores, the model and the scores.
    patients, new_slides
        How many patients to train on, and how many further slides to score.
    log, progress
        Are called with each message, and with the progress of extraction.
    """
    root = Path(folder).expanduser()
    labels, infiltrates = _cohort(root, patients, new_slides)
    _check_outputs(root, list(infiltrates))
    write_whole(root / _NOTICE_FILE, f"{NOTICE}\n".encode())
    log(NOTICE)
    log(f"1/4 Drawing slides in {root}")
    write_whole(root / "labels.csv", labels.encode())
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(_draw, infiltrates, infiltrates.values(), range(len(infiltrates))))
    log("2/4 Extracting embeddings at three scales")
    for slides, store in (("slides", "cohort.zarr"), ("new-slides", "new.zarr")):
        summary = extract(root / slides, root / store, precision="mixed", progress=progress)
        if not summary.ok:
            raise FeatstoreError("\n".join(summary.errors.values()))
    log("3/4 Training and cross-validating")
    trained = featstore_heads.train(
        root / "cohort.zarr",
        labels=root / "labels.csv",
        target=_TARGET,
        positive="dense",
        out=root / "model",
        log=log,
    )
    assert isinstance(trained, featstore_heads.TrainResult)
    log("4/4 Scoring slides that training never saw")
    scored = featstore_heads.score(
        trained.model, root / "new.zarr", out=root / "scores.csv", heatmaps=root / "heatmaps"
    )
    return Demo(trained, scored)


def _check_outputs(root: Path, slides: list[Path]) -> None:
    check_folder(root, "folder")
    if any(root.glob("[!.]*")) and not _NOTICE.recognises(root / _NOTICE_FILE):
        raise FeatstoreError(f"{root} holds other files. Give a new or empty folder for the demo.")
    _LABELS.check(root / "labels.csv", "folder")
    for path in slides:
        _SLIDE.check(path, "folder")
    check_model_folder(root / "model", _TARGET)
    ScoreFiles(root / "scores.csv", heatmaps=root / "heatmaps").check(path.stem for path in slides)


def _draw(path: Path, infiltrate: float, seed: int) -> None:
    with whole_file(path) as staged:
        draw_slide(staged, infiltrate, seed)


def _cohort(root: Path, patients: int, new_slides: int) -> tuple[str, dict[Path, float]]:
    """The label table, and each slide's amount of infiltrate.

    The two classes overlap slightly, and every fifth patient has two slides.
    """
    rng = np.random.default_rng(0)
    rows, infiltrates = [f"slide,patient,{_TARGET}"], {}
    for patient in range(1, patients + 1):
        label, span = ("dense", (0.3, 1.0)) if patient % 2 else ("sparse", (0.0, 0.35))
        for letter in "ab" if patient % 5 == 0 else "a":
            slide = f"synthetic-{patient:02}{letter}"
            rows.append(f"{slide},P{patient:02},{label}")
            infiltrates[root / "slides" / f"{slide}.tif"] = rng.uniform(*span)
    for number, infiltrate in enumerate(np.linspace(0.05, 0.9, new_slides), start=1):
        infiltrates[root / "new-slides" / f"synthetic-new-{number}.tif"] = infiltrate
    return "\n".join(rows) + "\n", infiltrates
