"""Commands and API calls as whole processes, on inputs of other shapes than the main benchmark's.

python -m benchmarks.commands WORK_DIR [WORD...] runs the cases that have one of the words. The
stores of earlier cases stay in WORK_DIR/out for the later ones.
"""

import contextlib
import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.paving import paved_slide, paving_of
from benchmarks.process import FEATSTORE, timed

TINY = 1000
TRAIN = "--labels ../tiny.csv --target label --split-by slide --region tissue"
OPEN = "import featstore; store = featstore.open_store('tiny')"

# What is timed, and its arguments. The last one names what the command makes.
COMMANDS = {
    "`--help`": "--help",
    "`extract`, a 20× biopsy": "extract ../biopsy.svs --store a",
    "`extract`, the same with `--overlap 0.5`": "extract ../biopsy.svs --overlap 0.5 --store b",
    "`extract`, a 40× biopsy": "extract ../biopsy-40x.svs --store c",
    "`extract`, JPEG 2000 at 20×": "extract ../jpeg2000.svs --store d",
    "`extract`, JPEG 2000 at 40×": "extract ../jpeg2000-40x.svs --store e",
    "`extract --scales 10`, a huge resection": "extract ../huge.svs --scales 10 --store huge",
    "`preview`, the biopsy": "preview ../biopsy.svs --out f",
    "`preview`, the huge resection": "preview ../huge.svs --out g",
    "`extract`, 1,000 tiny slides": "extract ../tiny --store tiny",
    "`extract` again, those tiny slides": "extract ../tiny --store tiny --json",
    "`preview`, those tiny slides": "preview ../tiny --out h",
    "`info`, their store": "info tiny --json",
    "`verify`, their store": "verify tiny --json",
    "`annotate`, their store": "annotate tiny ../outlines --json",
    "`train --head linear`, their store": f"train tiny {TRAIN} --head linear --out model",
    "`score`, their store": "score model tiny --out scores.csv",
    "`score --heatmaps`, their store": "score model tiny --out scores.csv --heatmaps i",
    "`pack`, their store": "pack tiny tiny.zip",
    "`merge`, their store": "merge tiny.zip --into j",
    "`export` to STAMP, their store": "export tiny --format stamp --out k",
    "`import` from STAMP, their store": "import k --format stamp --store l",
}
CALLS = {
    "`features` of every slide, their store": "[s.features('10x') for s in store.slides()]",
    "`to_pandas`, their store": "store.to_pandas()",
    "`to_dask` and a mean, their store": "store.to_dask('10x').mean(axis=0).compute()",
    "`to_torch` and every bag, their store": "list(store.to_torch('10x', region='tissue'))",
}


def make_tiny_slides(work: Path) -> None:
    """Two locations each, with an outline and a label."""
    if (work / "tiny.csv").exists():
        return
    paving, corners = (
        np.asarray(paving_of(3)),
        np.random.default_rng(0).integers(4800, size=(TINY, 2)),
    )
    ring = [[0, 0], [450, 0], [450, 450], [0, 450], [0, 0]]
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    for folder in ("tiny", "outlines"):
        (work / folder).mkdir(exist_ok=True)
    for number, (x, y) in enumerate(corners):
        (work / f"outlines/t{number}.geojson").write_text(json.dumps(outline))
        tifffile.imwrite(
            work / f"tiny/t{number}.svs",
            paving[y : y + 470, x : x + 912],
            tile=(240, 240),
            compression="jpeg",
            description="Aperio-style synthetic slide|MPP = 0.5021",
            metadata=None,
        )
    (work / "tiny.csv").write_text(
        "slide,label\n" + "".join(f"t{n},{n % 2}\n" for n in range(TINY))
    )


def make_slides(work: Path) -> None:
    paved_slide(work / "biopsy.svs", (5_113, 4_217), 0.5021)
    paved_slide(work / "biopsy-40x.svs", (17_021, 14_009), 0.2456, seed=5)
    paved_slide(work / "jpeg2000.svs", (9_007, 7_013), 0.4942, jpeg2000=True, seed=4)
    paved_slide(work / "jpeg2000-40x.svs", (17_021, 14_009), 0.2456, jpeg2000=True, seed=6)
    paved_slide(work / "huge.svs", (69_301, 56_677), 0.5021, downsamples=(1, 4, 16, 32))
    make_tiny_slides(work)


def row(label: str) -> str:
    if label in CALLS:
        run = timed(sys.executable, "-c", f"{OPEN}; {CALLS[label]}")
        return f"| {label} | | {run.seconds:.2f} | | {run.peak_gb:.2f} |"
    arguments = COMMANDS[label].split()
    made = Path(arguments[-1])
    shutil.rmtree(made, ignore_errors=True) if made.is_dir() else made.unlink(missing_ok=True)
    counted = arguments[0] == "extract" and "--json" not in arguments
    run = timed(FEATSTORE, *arguments, *["--json"] * counted)
    count = run.json()["embeddings"] if counted else 0
    embeddings, rate = (f"{count:,}", f"{count / run.seconds:.0f}") if counted else ("", "")
    return f"| {label} | {embeddings} | {run.seconds:.2f} | {rate} | {run.peak_gb:.2f} |"


if __name__ == "__main__":
    folder, words = Path(sys.argv[1]).absolute(), sys.argv[2:]
    (folder / "out").mkdir(parents=True, exist_ok=True)
    # In a process of its own, since a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as apart:
        apart.submit(make_slides, folder).result()
    print("| Command | Embeddings | Seconds | Per second | Peak GB |\n|---|---|---|---|---|")
    with contextlib.chdir(folder / "out"):
        for name in (*COMMANDS, *CALLS):
            if not words or any(word in name for word in words):
                print(row(name), flush=True)
