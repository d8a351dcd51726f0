"""How far the 8-bit convolutions stray from float32, on real tissue that calibration never saw.

python -m benchmarks.int8_accuracy WORK_DIR keeps its stores there, and uses them again.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from PIL import Image

import featstore
import featstore_heads
from benchmarks.paving import samples
from featstore.encoders.encoder import FLOAT32, MIXED
from featstore.encoders.resnet50.weights import load_resnets
from featstore.extract import extract
from featstore.stain.apply import Repainter
from featstore.stain.fit import DEFAULT_TARGET, fit_slide
from featstore.store import Store

_CPU = torch.device("cpu")
_JOINED = 9  # images of the cohort, which then have about the 100 locations that `auto` asks for
_PICTURES = {  # each with the factors by which it is reduced
    "Other scans": {
        "slides/OS-1-detail.ome.tif": (1, 2, 4),
        "slides/tcga-cr-7395-01a-01-ts1.svs": (1, 2, 4, 8),
        "slides/CropBreastSlide.tiff": (1, 2, 4),
    },
    "Ink": {f"faults/{name}.png": (1, 2) for name in ("red-pen", "black-pen")},
    "Fat, film and IHC": {f"faults/{name}.png": (1, 2) for name in ("fat", "lilac-film", "ihc")},
}


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return torch.cosine_similarity(torch.tensor(a).double(), torch.tensor(b).double()).numpy()


def show(name: str, found: np.ndarray, more: str = "") -> None:
    print(
        f"| {name} | {len(found):,} | {found.mean():.5f} | {found.min():.5f} | {more}", flush=True
    )


def crops(file: str, factors: tuple[int, ...]) -> Iterator[torch.Tensor]:
    """Six patches a factor, from the palest to the darkest. Every other one is normalised."""
    path = samples() / file
    whole = Image.open(path) if path.suffix == ".png" else Image.fromarray(tifffile.imread(path))
    for factor in factors:
        rgb = np.asarray(whole.convert("RGB").reduce(factor))
        rgb = np.pad(rgb, [(0, -side % 224) for side in rgb.shape[:2]] + [(0, 0)], "maximum")
        cells = (
            rgb.reshape(len(rgb) // 224, 224, -1, 224, 3).swapaxes(1, 2).reshape(-1, 224, 224, 3)
        )
        repaint = Repainter(
            fit_slide(rgb[::8, ::8].reshape(-1, 3), DEFAULT_TARGET), DEFAULT_TARGET, _CPU
        )
        ranks = np.unique(np.linspace(0, len(cells) - 1, 6).astype(int))
        for number, at in enumerate(np.argsort(-cells.mean((1, 2, 3)))[ranks]):
            patch = torch.tensor(cells[at]).permute(2, 0, 1)
            yield (repaint(patch) if (number + factor) % 2 else patch).float()


def hard_patches() -> None:
    encoder = load_resnets("timm/resnet50.tv_in1k", ["10x"])["10x"]
    networks = [encoder.network(_CPU, how) for how in (FLOAT32, MIXED)]
    groups = {
        name: torch.stack([patch for item in files.items() for patch in crops(*item)])
        for name, files in _PICTURES.items()
    }
    scans = groups["Other scans"][1::2]
    folded = scans.clone()
    folded[..., 60:170] *= scans.flip(2)[..., 60:170] / 255
    groups["Folds (synthetic: two layers of those scans)"] = folded.round()
    groups["Near-blank (synthetic: those scans at 15% contrast)"] = (207 + 0.15 * scans).round()
    for name, patches in groups.items():
        exact, fast = (torch.cat([run(part) for part in patches.split(4)]) for run in networks)
        redone = torch.isclose(exact, fast, atol=1e-4).all(1).sum()
        show(name, cosines(exact.numpy(), fast.numpy()), f"{redone} in float32")


def train(store: Path, out: Path, **options: Any) -> featstore_heads.TrainResult:
    labels = {"labels": samples() / "cohort/labels.csv", "target": "diagnosis"}
    return featstore_heads.train(
        store, **labels, positive="malignant", split_by="slide", out=out, **options
    )


def cohort(work: Path) -> None:
    paths = [work / f"{precision}.zarr" for precision in ("float32", "mixed")]
    for path in paths:
        if not path.exists():
            extract(samples() / "cohort/slides", path, precision=path.stem, device="cpu")
    stores = [featstore.open_store(path) for path in paths]
    for name in stores[0].feature_sets:
        exact, fast = (np.concatenate([s[i].features(name) for i in s.slide_ids]) for s in stores)
        found = cosines(exact, fast)
        show(f"The cohort at {name}", found, f"{(found > 0.999999).sum()} in float32")
    names, images = stores[0].feature_sets, np.array(stores[0].slide_ids)
    moves = defaultdict(list)
    for third in range(3):
        unseen, rng = images[third::3], np.random.default_rng(third)
        groups = {
            1: unseen[:, None],
            _JOINED: [rng.permutation(unseen)[:_JOINED] for _ in range(50)],
        }
        with tempfile.TemporaryDirectory() as folder:
            seen = joined(stores[0], np.setdiff1d(images, unseen)[:, None], Path(folder, "seen"))
            pairs = {
                size: [joined(s, own, Path(folder, f"{size}-{k}")) for k, s in enumerate(stores)]
                for size, own in groups.items()
            }
            for head in ("blend", "linear", "mlp", "attention"):
                model = train(seen, Path(folder, head), head=head).model
                for size, pair in pairs.items():
                    scored = [
                        featstore_heads.score(model, p, out=work / "scores.csv") for p in pair
                    ]
                    moves[size, head] += [
                        [(a[column], b[column]) for column in ("probability", *names)]
                        for a, b in zip(*(own.rows for own in scored), strict=True)
                    ]
    print(f"\n| Images a slide | Head | Between 0.2 and 0.8 | Ensemble | {' | '.join(names)} |")
    for (size, head), found in sorted(moves.items()):
        before, after = np.moveaxis(found, -1, 0)
        unsure = f"{np.sum(np.abs(before[:, 0] - 0.5) < 0.3)} of {len(before)}"
        largest = " | ".join(f"{move:.3f}" for move in np.abs(after - before).max(0))
        print(f"| {size} | {head} | {unsure} | {largest} |", flush=True)


def joined(store: Store, groups: Iterable[np.ndarray], path: Path) -> Path:
    """A store with one slide for each group of images. A single image keeps its name."""
    names = store.feature_sets
    made = featstore.create_store(path, encoder="resnet50", dims=dict.fromkeys(names, 2048))
    for number, group in enumerate(groups):
        rows = {name: np.concatenate([store[i].features(name) for i in group]) for name in names}
        centers = 112 + 224 * np.indices((len(rows[names[0]]), 1)).reshape(2, -1).T
        slide = str(group[0]) if len(group) == 1 else f"joined-{number}"
        made.add_slide(slide, centers=centers, mpp=1, features=rows)
    return path


def dense_auc(work: Path) -> None:
    if not (work / "dense.zarr").exists():
        slides = samples() / "cohort/slides"
        extract(slides, work / "dense.zarr", dense=True, precision="mixed", device="cpu")
    for name in ("float32", "mixed", "dense"):
        with tempfile.TemporaryDirectory() as model:
            found = train(work / f"{name}.zarr", Path(model), head="blend", repeats=5)
        print(f"The ensemble's AUC, {name}: {found.auc['ensemble']}", flush=True)


if __name__ == "__main__":
    print("| Patches | Rows | Mean cosine | Lowest |")
    hard_patches()
    cohort(Path(sys.argv[1]))
    dense_auc(Path(sys.argv[1]))
