"""featstore beside LazySlide and TIAToolbox: the same slides and weights, as whole processes.

python -m benchmarks.peers WORK_DIR installs each peer in a venv of its own under WORK_DIR.
"""

import json
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

from benchmarks.extraction import standard_slides
from benchmarks.paving import paved_slide
from benchmarks.process import FEATSTORE, timed

PEERS = {"lazyslide": "0.13.0", "tiatoolbox": "2.1.3"}


class Row(NamedTuple):
    tool: str
    scales: str
    embeddings: int
    seconds: float
    peak_gb: float

    @property
    def rate(self) -> float:
        return self.embeddings / self.seconds


def python_of(peer: str, work: Path) -> Path:
    python, ready = work / peer / "bin/python", work / peer / "installed"
    if not ready.exists():
        venv.create(work / peer, with_pip=True)
        wanted = [f"{peer}=={PEERS[peer]}", "torchvision", "safetensors"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        ready.touch()
    return python


def peer_rows(peer: str, work: Path, slides: list[Path]) -> list[Row]:
    """The process does 10× first, so the time until then is that of a job at 10× alone."""
    weights = hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors")
    command = python_of(peer, work), Path(__file__).with_name("peer_job.py"), peer, weights

    def job(*arguments: object) -> dict:
        with tempfile.TemporaryDirectory(dir=work) as out:
            return json.loads(timed(*command, out, *arguments).stdout.splitlines()[-1])

    batch = job("best", paved_slide(work / "biopsy.svs", (5_113, 4_217), 0.5021))["batch"]
    started = time.time()
    stages = job(batch, *slides)["stages"]
    return [
        Row(
            f"{peer} {PEERS[peer]}, batch {batch}",
            scales,
            sum(stage["embeddings"] for stage in done),
            done[-1]["ended"] - started,
            done[-1]["peak_gb"],
        )
        for scales, done in (("10", stages[:1]), ("2.5,5,10", stages))
    ]


def our_row(work: Path, slides: list[Path], scales: str, precision: str) -> Row:
    with tempfile.TemporaryDirectory(dir=work) as store:
        options = "--scales", scales, "--precision", precision, "--device", "cpu", "--json"
        run = timed(FEATSTORE, "extract", *slides, "--store", store, *options)
    tool = f"featstore, {run.json()['arithmetic']['10x']}"
    return Row(tool, scales, run.json()["embeddings"], run.seconds, run.peak_gb)


def main(work: Path) -> None:
    slides = standard_slides(work)
    peers = [row for peer in PEERS for row in peer_rows(peer, work, slides)]
    ours = [our_row(work, slides, s, p) for p in ("auto", "int8") for s in ("10", "2.5,5,10")]
    print("| Tool | Scales | Embeddings | Per second | × faster peer | s a slide | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    for row in sorted(peers + ours, key=lambda row: row.scales):
        best = max(peer.rate for peer in peers if peer.scales == row.scales)
        print(
            f"| {row.tool} | {row.scales} | {row.embeddings:,} | {row.rate:.1f} "
            f"| {row.rate / best:.1f} | {row.seconds / len(slides):.0f} | {row.peak_gb:.2f} |"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
