"""Times the sharing commands on a synthetic store: python -m benchmarks.sharing DIR SLIDES ROWS.

DIR must not exist, and is removed at the end. Each command is timed as a whole process.
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np

import featstore
from benchmarks.process import FEATSTORE, timed

DIMS = {"2.5x": 2048, "5x": 2048, "10x": 2048}


def make_store(path: Path, slides: int, rows: int) -> None:
    store, rng = (
        featstore.create_store(path, encoder="synthetic", dims=DIMS),
        np.random.default_rng(0),
    )
    values = rng.random((rows, 2048), np.float32).astype(np.float16)
    centers = np.stack(np.divmod(np.arange(rows), 100), axis=1) * 448 + 224
    for number in range(slides):
        values[0, :2] = divmod(number, 1024)  # so that no two slides are the same
        store.add_slide(
            f"s{number}", centers=centers, mpp=0.5, features=dict.fromkeys(DIMS, values)
        )


def main(folder: Path, slides: int, rows: int) -> None:
    store, zipped, out = folder / "store.zarr", folder / "pack.zip", folder / "out"
    make_store(store, slides, rows)
    size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    print(f"{slides} slides of {rows} rows, {size / 1e9:.2f} GB, in the page cache")
    started = time.perf_counter()
    for path in store.rglob("*"):
        if path.is_file():
            path.read_bytes()
    print(f"{'reading its files':20}{time.perf_counter() - started:6.2f} s")
    commands = {
        "verify": ["verify", store],
        "pack": ["pack", store, zipped, "--pseudonymize"],
        "verify the zip": ["verify", zipped],
        "merge": ["merge", zipped, "--into", out / "merged"],
        "export stamp": ["export", store, "--format", "stamp", "--out", folder / "stamp"],
        "import stamp": ["import", folder / "stamp", "--format", "stamp", "--store", out / "new"],
    }
    for name in ("trident", "clam", "anndata"):
        commands[f"export {name}"] = ["export", store, "--format", name, "--out", out]
    for name, command in commands.items():
        run = timed(FEATSTORE, *command)
        print(f"{name:20}{run.seconds:6.2f} s {run.peak_gb:5.2f} GB", flush=True)
        shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    work = Path(sys.argv[1])
    work.mkdir(parents=True)
    try:
        main(work, int(sys.argv[2]), int(sys.argv[3]))
    finally:
        shutil.rmtree(work)
