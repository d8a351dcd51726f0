"""Default `featstore extract`, as a whole process, beside the plain loop.

python -m benchmarks.extraction WORK_DIR
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.paving import paved_slide
from benchmarks.process import FEATSTORE, timed


def standard_slides(work: Path) -> list[Path]:
    """Two scans of 11 × 9 mm, at resolutions and sizes that are not round, as real ones are."""
    return [
        paved_slide(work / "scan-20x.svs", (21_913, 17_921), 0.5021, seed=1),
        paved_slide(work / "scan-40x.svs", (43_531, 35_617), 0.2527, seed=2),
    ]


def plain_rates(slides: list[Path]) -> list[float]:
    return [timed(sys.executable, "-m", "benchmarks.plain_loop", s, 8).json() for s in slides]


def main(work: Path) -> None:
    slides = standard_slides(work)
    before = plain_rates(slides)
    with tempfile.TemporaryDirectory(dir=work) as store:
        run = timed(FEATSTORE, "extract", *slides, "--store", store, "--device", "cpu", "--json")
    after = plain_rates(slides)  # on both sides, in case the machine's speed drifts
    plain = statistics.harmonic_mean(before + after)
    summary = run.json()
    rate = summary["embeddings"] / run.seconds
    print(
        f"plain loop  {plain:6.1f}/s  (20×, 40×, 20×, 40×: {[round(r, 1) for r in before + after]})"
    )
    print(
        f"featstore   {rate:6.1f}/s  ({summary['embeddings']} embeddings in {run.seconds:.1f} s, "
        f"{run.peak_gb:.2f} GB, {summary['arithmetic']['10x']})"
    )
    print(f"ratio       {rate / plain:6.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
