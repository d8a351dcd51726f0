"""`featstore extract` on one GPU, from slides to store, as a whole process.

    python -m benchmarks.gpu WORK_DIR [--slides 32] [--workers 1 auto] [--kinds 20x 40x]

The slides are synthetic scans of 22 × 18 mm. Those of a kind are links to one file, so the disk
plays no part. "Steady" leaves out the start: it counts from when a quarter of the work is done.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.paving import paved_slide

KINDS = {"20x": ((43_826, 35_842), 0.5021), "40x": ((87_062, 71_234), 0.2527)}
_COMMAND = [sys.executable, "-c", "from featstore_cli.commands import main; main()"]


def slides(work: Path, kind: str, count: int) -> list[Path]:
    first = paved_slide(work / kind / "0.svs", *KINDS[kind], seed=1)
    paths = [first.with_stem(str(number)) for number in range(count)]
    for path in paths:
        if not path.exists():
            path.hardlink_to(first)
    return paths


def measured(paths: list[Path], workers: str, device: str) -> str:
    options = ["--device", device, "--log-format", "json"]
    options += [] if workers == "auto" else ["--workers", workers]
    ended, started = [], time.perf_counter()
    with tempfile.TemporaryDirectory(dir=paths[0].parent.parent) as store:
        command = [*_COMMAND, "extract", *paths, "--store", store, *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            for line in job.stderr:
                event = json.loads(line) if line.startswith("{") else {"event": "error"}
                if event["event"] == "slide":
                    ended.append(time.perf_counter())
                elif event["event"] == "summary":
                    embeddings = event["embeddings"]
                elif event["event"] == "error":
                    print(line, end="", file=sys.stderr)
        seconds = time.perf_counter() - started
    if job.returncode:
        raise SystemExit("The extraction failed.")
    skipped = max(1, len(ended) // 4)
    steady = embeddings * (1 - skipped / len(ended)) / (ended[-1] - ended[skipped - 1])
    return f"{embeddings:,} | {seconds:.1f} | {embeddings / seconds:,.0f} | {steady:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--slides", type=int, default=32)
    parser.add_argument("--workers", nargs="+", default=["1", "auto"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=[*KINDS])
    parser.add_argument("--device", default="cuda:0")
    asked = parser.parse_args()
    print(
        "| Slides | Processes | Embeddings | Seconds | Per second | Steady |\n" + "|---" * 6 + "|"
    )
    for kind in asked.kinds:
        paths = slides(asked.work, kind, asked.slides)
        for workers in asked.workers:
            print(f"| {kind} | {workers} | {measured(paths, workers, asked.device)} |", flush=True)


if __name__ == "__main__":
    main()
