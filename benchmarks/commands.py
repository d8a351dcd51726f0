"""Commands as whole processes, on inputs of other shapes than the main benchmark's.

python -m benchmarks.commands WORK_DIR [WORD...] runs the cases that have one of the words.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.paving import paved_slide
from benchmarks.process import FEATSTORE, timed


def tiny_slides(folder: Path) -> Path:
    first = paved_slide(folder / "t0.svs", (912, 470), 0.5021, downsamples=(1,), tissue=2, seed=3)
    for number in range(1, 1000):
        if not (path := folder / f"t{number}.svs").exists():
            path.write_bytes(first.read_bytes() + path.stem.encode())
    return folder


def main(work: Path, words: list[str]) -> None:
    biopsy = paved_slide(work / "biopsy.svs", (5_113, 4_217), 0.5021)
    wavelet = paved_slide(work / "jpeg2000.svs", (9_007, 7_013), 0.4942, jpeg2000=True, seed=4)
    fine = paved_slide(work / "biopsy-40x.svs", (17_021, 14_009), 0.2456, seed=5)
    huge = paved_slide(work / "huge.svs", (69_301, 56_677), 0.5021, downsamples=(1, 4, 16, 32))
    tiny = tiny_slides(work / "tiny")
    cases = {
        "`--help`": ["--help"],
        "`extract`, a 20× biopsy": ["extract", biopsy, "--store", "a"],
        "`extract`, the same with `--overlap 0.5`": [
            "extract",
            biopsy,
            "--store",
            "b",
            "--overlap",
            0.5,
        ],
        "`extract`, a 40× biopsy": ["extract", fine, "--store", "c"],
        "`extract`, JPEG 2000 at 20×": ["extract", wavelet, "--store", "d"],
        "`extract`, 1,000 tiny slides": ["extract", tiny, "--store", "e"],
        "`info`, those tiny slides": ["info", "e"],
        "`verify`, those tiny slides": ["verify", "e"],
        "`preview`, the biopsy": ["preview", biopsy, "--out", "f"],
        "`preview`, a 35 × 28 mm slide": ["preview", huge, "--out", "g"],
    }
    print("| Command | Seconds | Embeddings/s | Peak GB |\n|---|---|---|---|")
    for label, arguments in cases.items():
        if not words or any(word in label for word in words):
            extracting = arguments[0] == "extract"
            run = timed(FEATSTORE, *arguments, *["--json"] * extracting)
            rate = f"{run.json()['embeddings'] / run.seconds:.0f}" if extracting else ""
            print(f"| {label} | {run.seconds:.2f} | {rate} | {run.peak_gb:.2f} |", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, contextlib.chdir(scratch):
        main(folder, sys.argv[2:])
