"""A folder of pictures: `pictures.csv` and `NAME.labels.png` for each.

The columns are picture, mpp, stain (`he` or `other`) and, for fitting, an optional weight.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

UNKNOWN, GLASS, TISSUE, FAT, INK = range(5)
"""The values of a label picture."""


@dataclass(frozen=True)
class Picture:
    name: str
    mpp: float
    is_he: bool
    weight: float
    rgb: np.ndarray
    labels: np.ndarray


def read_pictures(folder: Path) -> Iterator[Picture]:
    with (folder / "pictures.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    for row in rows:
        path = folder / row["picture"]
        rgb = np.array(Image.open(path).convert("RGB"))
        labels = np.array(Image.open(path.with_suffix(".labels.png")))
        yield Picture(
            path.stem,
            float(row["mpp"]),
            row["stain"] == "he",
            float(row.get("weight", 1)),
            rgb,
            labels,
        )
