"""Seconds a slide beside LazySlide and TIAToolbox: the same slides and weights, as whole processes.

python -m benchmarks.peers WORK_DIR installs each peer in a venv of its own under WORK_DIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

from benchmarks.paving import paved_slide
from benchmarks.process import FEATSTORE, timed

PEERS = {"lazyslide": "0.13.0", "tiatoolbox": "2.1.3"}
ONE, THREE = "10", "2.5,5,10"
MPP = 0.5021
SLIDES = {  # in mm; the tissue is an ellipse across nine tenths of each
    "tiny": {"tiny": (1.0, 1.0)},
    "small": {"biopsy": (1.2, 11.1), "resection": (7.5, 6.1)},
    "large": {"biopsy": (1.2, 11.1), "resection": (11.0, 9.0)},
}


class Row(NamedTuple):
    tool: str
    scales: str
    embeddings: int
    seconds: float
    cpu_seconds: float
    peak_gb: float


def python_of(peer: str, work: Path) -> Path:
    python, ready = work / peer / "bin/python", work / peer / "installed"
    if not ready.exists():
        venv.create(work / peer, with_pip=True)
        wanted = [f"{peer}=={PEERS[peer]}", "torchvision", "safetensors"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        ready.touch()
    return python


def peer_rows(peer: str, work: Path, slide: Path, batch: str) -> list[Row]:
    """The process does 10× first, so the time until then is that of a job at 10× alone."""
    weights = hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors")
    # Without -P, this folder's modules would hide the peers' own of the same names.
    command = python_of(peer, work), "-P", Path(__file__).with_name("peer_job.py"), peer, weights

    def job(*arguments: object) -> dict:
        with tempfile.TemporaryDirectory(dir=work) as out:
            return json.loads(timed(*command, out, *arguments).stdout.splitlines()[-1])

    if not (warm := work / peer / "warm").exists():  # the first run compiles, and fills caches
        job(4, paved_slide(work / "warm-up.svs", (2_000, 2_000), MPP))
        warm.touch()
    if batch == "best":
        batch = job("best", paved_slide(work / "biopsy.svs", (5_113, 4_217), MPP))["batch"]
    started = time.time()
    stages = job(batch, slide)["stages"]
    return [
        Row(
            f"{peer} {PEERS[peer]}, batch {batch}",
            scales,
            sum(stage["embeddings"] for stage in done),
            done[-1]["ended"] - started,
            done[-1]["cpu"],
            done[-1]["peak_gb"],
        )
        for scales, done in ((ONE, stages[:1]), (THREE, stages))
    ]


def our_row(work: Path, slide: Path, scales: str, options: str) -> Row:
    with tempfile.TemporaryDirectory(dir=work) as store:
        given = "--store", store, "--scales", scales, *options.split(), "--device", "cpu", "--json"
        run = timed(FEATSTORE, "extract", slide, *given)
    tool = f"{f'featstore {options}'.strip()} ({run.json()['arithmetic']['10x']})"
    return Row(tool, scales, run.json()["embeddings"], run.seconds, run.cpu_seconds, run.peak_gb)


def our_jobs(name: str, also: list[str]) -> Iterator[tuple[str, str]]:
    for options in ("", *(f"--precision {precision}" for precision in also), "--dense"):
        yield from ((ONE, options), (THREE, options))
    if name != "biopsy":
        yield THREE, "--dense --overlap 0.5"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    parser.add_argument("--size", choices=SLIDES, default="small")
    parser.add_argument("--batch", default="4", help="of the peers; best tries sizes from 2 to 32")
    parser.add_argument("--also", action="append", default=[], choices=("float32", "int8"))
    given = parser.parse_args()
    slides = {
        name: paved_slide(
            given.work / f"{w}x{h}mm.svs", (int(w * 1000 / MPP), int(h * 1000 / MPP)), MPP, seed=3
        )
        for name, (w, h) in SLIDES[given.size].items()
    }
    loop = "-m", "benchmarks.plain_loop", [*slides.values()][-1], 1 if "tiny" in slides else 10
    plain = timed(sys.executable, *loop).json()
    print(f"The plain loop makes {plain:.1f} embeddings a second.\n")
    print(
        "| Slide | Scales | Tool | Seconds | Sooner than the faster peer | Embeddings "
        "| Rate beside the plain loop | CPU seconds | Peak GB |\n" + "|---" * 9 + "|"
    )
    for name, slide in slides.items():
        peers = [row for peer in PEERS for row in peer_rows(peer, given.work, slide, given.batch)]
        ours = [our_row(given.work, slide, *job) for job in our_jobs(name, given.also)]
        for row in sorted(peers + ours, key=lambda row: row.scales):
            best = min(peer.seconds for peer in peers if peer.scales == row.scales)
            print(
                f"| {name} | {row.scales} | {row.tool} | {row.seconds:.1f} "
                f"| {best / row.seconds:.2f}× | {row.embeddings:,} "
                f"| {row.embeddings / row.seconds / plain:.2f}× | {row.cpu_seconds:.0f} "
                f"| {row.peak_gb:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
