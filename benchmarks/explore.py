"""Times of `search`, `qc` and the viewer, on large synthetic stores that are kept in WORK_DIR.

python -m benchmarks.explore WORK_DIR search|recall|real|ten-million|qc|viewer

`viewer` needs Chromium, and FEATSTORE_SAMPLES for the pictures that pave its slide.
"""

import resource
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks.explore_stores import grid, vector_store
from benchmarks.paving import samples
from benchmarks.process import FEATSTORE, timed
from featstore.explore import Searcher, searching
from featstore.explore.codes import unit
from featstore.store import Store, create_store

QUERIES, TOP = 50, 20


def million(work: Path) -> Store:
    return vector_store(work / "million.zarr", 400, 2500)


def _queries(store: Store) -> list[tuple[str, int]]:
    rng, slides = np.random.default_rng(0), store.slides()
    chosen = (slides[at] for at in rng.integers(len(slides), size=QUERIES))
    return [(slide.id, int(rng.integers(len(slide)))) for slide in chosen]


def _command(store: Store, label: str, *options: str, times: int = 3) -> None:
    command = FEATSTORE, "search", store.location, "--slide", store.slide_ids[0], "--row", 0
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = min(timed(*command, *options) for _ in range(times))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / times
    print(f"{label}: {run.seconds:.2f} s, {cpu:.2f} s of CPU, {run.peak_gb:.2f} GB")


def search(work: Path) -> None:
    store = million(work)
    shutil.rmtree(work / "million.zarr/.search", ignore_errors=True)
    _command(store, "1,000,000 rows, with building the index", times=1)
    _command(store, "1,000,000 rows, a new process")
    _command(store, "1,000,000 rows, --exact", "--exact", times=1)
    _command(vector_store(work / "exact.zarr", 40, 2500), "100,000 rows, a new process")
    recall(work)


def recall(work: Path) -> None:
    store = million(work)
    print_recall(store, _queries(store))


def real(work: Path) -> None:
    """HIPT's features of TCGA slides, in tcga/*.safetensors under FEATSTORE_SAMPLES."""
    store = create_store(work / "tcga.zarr", encoder="hipt", dims={"10x": 192})
    for path in sorted(samples().glob("tcga/*.safetensors")):
        for name, rows in load_file(path).items():
            if name not in store:
                store.add_slide(name, centers=grid(len(rows)), mpp=0.5, features={"10x": rows})
    searching.EXACT_ROWS = 0
    print(f"{len(store):,} slides, {sum(map(len, store.slides())):,} rows")
    print_recall(store, _queries(store))


def print_recall(store: Store, queries: list[tuple[str, int]]) -> None:
    """Against one pass over all rows, which serves every query."""
    name, slides = store.feature_sets[-1], store.slides()
    vectors = unit(np.stack([store[slide].array(name)[row] for slide, row in queries]))
    cosines = np.concatenate([unit(slide.array(name)) @ vectors.T for slide in slides])
    starts = dict(zip(store.slide_ids, np.cumsum([0, *map(len, slides)]), strict=False))
    searcher, shares, seconds = Searcher(store, memory=2**30), [], []
    for own, (slide, row) in zip(cosines.T, queries, strict=True):
        started = time.perf_counter(), time.process_time()
        hits = searcher.search(slide, row, top=TOP).hits
        seconds.append((time.perf_counter() - started[0], time.process_time() - started[1]))
        best = np.argpartition(-own, TOP + 1)[: TOP + 1]
        shares.append(np.isin([starts[hit.slide] + hit.row for hit in hits], best).mean())
    wall, cpu = np.median(seconds[1:], axis=0)
    print(f"kept in memory, as in the viewer: median {wall:.3f} s, {cpu:.3f} s of CPU")
    print(f"share of the exact top {TOP}: mean {np.mean(shares):.3f}, lowest {min(shares):.2f}")


def qc(work: Path) -> None:
    run = timed(FEATSTORE, "qc", million(work).location, "--out", work / "qc")
    print(f"qc of 400 slides and 1,000,000 rows: {run.seconds:.1f} s, {run.peak_gb:.2f} GB")


def viewer(work: Path) -> None:
    from benchmarks import explore_viewer  # or its memory would count in each command's peak

    explore_viewer.viewer(work)


def ten_million(work: Path) -> None:
    """The million's slides ten times over, as hard links. Copies share their index entries."""
    source, target = million(work), work / "ten-million.zarr"
    store = create_store(target, encoder="synthetic", dims={"10x": 2048})
    for slide in source.slides():
        for name in (f"{slide.id}-{copy}" for copy in range(10)):
            if name not in store:
                store.commit_files(slide.record.model_copy(update={"id": name}), {})
                for array in slide.record.arrays:
                    origin = work / "million.zarr/slides" / slide.id / array
                    linked = target / "slides" / name / array
                    shutil.copytree(
                        origin, linked, copy_function=lambda a, b: Path(b).hardlink_to(a)
                    )
    _command(store, "10,000,000 rows, first search", times=1)
    _command(store, "10,000,000 rows, a new process", times=1)


if __name__ == "__main__":
    parts = {"search": search, "recall": recall, "ten-million": ten_million}
    parts |= {"real": real, "qc": qc, "viewer": viewer}
    parts[sys.argv[2]](Path(sys.argv[1]))
