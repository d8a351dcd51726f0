"""Each head as a whole process, beside its baseline, on synthetic stores with a weak signal.

python -m benchmarks.heads WORK_DIR [--size small|large] [--parts PART,...]

The parts are blend, linear, paper, mlp and attention, and when asked for, memory and accuracy.
The small store takes 1.2 GB of WORK_DIR, and the large one 12.3 GB.
"""

import argparse
import csv
import sys
from pathlib import Path
from statistics import mean, median

from benchmarks.process import FEATSTORE, Run, timed

SIZES = {"small": (200, 500, 0.7), "large": (400, 2500, 0.5)}
"""Slides, rows per slide, and a signal that leaves room above each scale's AUC."""

FITS = 15
PAPER_EPOCHS = 100


class Bench:
    def __init__(
        self, work: Path, slides: int, rows: int, signal: float, scales: int = 3, seed: int = 3
    ) -> None:
        self.model = work / "model"
        self.rows = slides * rows
        # In a process of its own, since a child's peak memory starts at its parent's.
        made = timed(
            sys.executable,
            "-m",
            "benchmarks.heads_stores",
            work,
            slides,
            rows,
            signal,
            scales,
            seed,
        )
        self.store, self.labels = made.json()
        self.large = self.rows > 200_000

    def train(self, *options: object) -> Run:
        table = ("--labels", self.labels, "--target", "label")
        return timed(
            FEATSTORE, "train", self.store, *table, "--out", self.model, "--json", *options
        )

    def baseline(self, *options: object) -> Run:
        """On the folds of the last `train`."""
        module = "benchmarks.heads_baselines"
        return timed(sys.executable, "-m", module, options[0], self.store, self.model, *options[1:])

    def epoch_rows(self) -> int:
        """The rows in one epoch of all five folds of a scale: each slide trains in three."""
        with (self.model / "predictions.csv").open() as file:
            return 3 * sum(int(row["locations"]) for row in csv.DictReader(file))


def blend(bench: Bench) -> None:
    runs = [(bench.train("--head", "blend"), bench.train("--head", "linear")) for _ in range(3)]
    ours, theirs = (median(run.seconds for run in own) for own in zip(*runs, strict=True))
    print(
        f"blend: {ours:.1f} s, {runs[0][0].peak_gb:.1f} GB, {_aucs(runs[0][0])}; linear "
        f"{theirs:.1f} s, {_aucs(runs[0][1])}; {ours / theirs:.2f}x its time (medians of three)"
    )


def linear(bench: Bench) -> None:
    runs = [bench.train("--head", "linear") for _ in range(3)]
    fits = 2 if bench.large else FITS
    plain = bench.baseline("logistic", "--fits", fits)
    found = plain.json()
    unrun = (FITS - fits) * mean(found["fitting"])
    unrun += (3 - len(found["loading"])) * mean(found["loading"])
    ours, theirs = median(run.seconds for run in runs), plain.seconds + unrun
    print(
        f"linear: {ours:.1f} s (median of {', '.join(f'{run.seconds:.1f}' for run in runs)}), "
        f"{runs[0].peak_gb:.1f} GB; LogisticRegression {theirs:.0f} s ({fits} of {FITS} fits run), "
        f"{plain.peak_gb:.1f} GB; {theirs / ours:.1f}x"
    )
    for name, levels in found["auc"].items():
        for level, areas in levels.items():
            own = runs[0].json()["metrics"]["auc"][name][level]["folds"][: len(areas)]
            print(f"  {name} {level} AUC, {len(areas)} folds: {mean(own):.3f} / {mean(areas):.3f}")


def paper(bench: Bench) -> None:
    epochs = 2 if bench.large else 6
    run = bench.train("--preset", "paper", "--epochs", epochs, "--scales", "10")
    rows, plain = epochs * bench.epoch_rows(), bench.baseline("loop")
    steady = plain.json()["rows_per_second"]
    # The loop's process, had it gone on at its steady rate through the same rows.
    ours, theirs = (
        rows / run.seconds,
        rows / (plain.seconds + (rows - plain.json()["rows"]) / steady),
    )
    print(
        f"mlp --preset paper ({epochs} epochs, one scale): {ours:,.0f} rows/s; plain loop "
        f"{theirs:,.0f} rows/s (extrapolated; {steady:,.0f} steady); {ours / theirs:.2f}x"
    )


def mlp(bench: Bench) -> None:
    run = bench.train("--head", "mlp")
    rate = bench.baseline("loop").json()["rows_per_second"]
    theirs = PAPER_EPOCHS * 3 * bench.epoch_rows() / rate
    print(
        f"mlp: {run.seconds:.0f} s, {run.peak_gb:.1f} GB, {_aucs(run)}; plain loop {theirs:,.0f} s "
        f"(extrapolated from {rate:,.0f} rows/s); {theirs / run.seconds:.0f}x"
    )


def attention(bench: Bench) -> None:
    run = bench.train("--head", "attention")
    print(f"attention: {run.seconds:.0f} s, {run.peak_gb:.1f} GB, {_aucs(run)}")


def memory(bench: Bench) -> None:
    size = sum(path.stat().st_size for path in Path(bench.store).rglob("*") if path.is_file()) / 1e9
    for head in ("blend", "linear", "mlp"):
        run = bench.train("--head", head, "--memory", f"{size / 4:.2f}GB")
        print(
            f"{head} on {size:.1f} GB with a budget of {size / 4:.2f} GB: peak {run.peak_gb:.2f} "
            f"GB, {run.seconds:.0f} s, {_aucs(run)}"
        )


def accuracy(bench: Bench) -> None:
    """On a store that is small enough for all 100 epochs of the paper's recipe."""
    small = Bench(bench.model.parent, 200, 24, 1.3, scales=1)
    for name, options in (
        ("mlp", ("--head", "mlp")),
        ("mlp --preset paper", ("--preset", "paper")),
    ):
        print(f"{name} on 200 x 24 rows at one scale: {_aucs(small.train(*options))}")


def _aucs(run: Run) -> str:
    found = run.json()["auc"]["ensemble"]
    return f"AUC {found['patch']:.3f} by patch and {found['slide']:.3f} by slide"


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (blend, linear, paper, mlp, attention, memory, accuracy)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--parts", default="blend,linear,paper,mlp,attention")
    parser.add_argument("--seed", type=int, default=3, help="draws the store")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.work, *SIZES[options.size], seed=options.seed)
    for name in filter(None, options.parts.split(",")):
        parts[name](bench)
        sys.stdout.flush()
