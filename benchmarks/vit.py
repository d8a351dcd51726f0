"""A ViT-S at 20× beside LazySlide: the same slide and weights, as whole processes.

python -m benchmarks.vit WORK_DIR [BATCH...] runs LazySlide at each batch size (8 by default), from
a venv of its own under WORK_DIR. That venv needs timm too.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.paving import paved_slide
from benchmarks.peers import PEERS, python_of
from benchmarks.process import FEATSTORE, timed

VIT = "timm/vit_small_patch14_reg4_dinov2.lvd142m"


def main(work: Path, batches: list[str]) -> None:
    slide = paved_slide(
        work / "scan-vit.svs", (7_313, 5_921), 0.499, seed=1
    )  # LazySlide never upsamples
    with tempfile.TemporaryDirectory(dir=work) as store:
        options = "--encoder", VIT, "--scales", 20, "--device", "cpu", "--json"
        run = timed(FEATSTORE, "extract", slide, "--store", store, *options)
    runs = {f"featstore, {run.json()['arithmetic']['20x']}": (run, run.json()["embeddings"])}
    # Without -P, this folder's coverage.py would hide the package of that name from Numba.
    script = Path(__file__).with_name("peer_job.py")
    command = python_of("lazyslide", work), "-P", script, "vit", VIT
    for batch in batches:
        with tempfile.TemporaryDirectory(dir=work) as out:
            run = timed(*command, out, batch, slide)
        count = json.loads(run.stdout.splitlines()[-1])["embeddings"]
        runs[f"LazySlide {PEERS['lazyslide']}, batch {batch}"] = run, count
    print("| Tool | Embeddings | Per second | Per CPU second | Peak GB |\n|---|---|---|---|---|")
    for tool, (run, count) in runs.items():
        rates = f"{count / run.seconds:.1f} | {count / run.cpu_seconds:.2f}"
        print(f"| {tool} | {count:,} | {rates} | {run.peak_gb:.2f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or ["8"])
