"""How well an encoder's features tell benign from malignant in the sample cohort."""

from pathlib import Path
from typing import Any

import featstore_heads
from benchmarks.paving import samples
from featstore.extract import extract


def cohort_auc(folder: Path, repeats: int = 1, **extraction: Any) -> dict[str, dict[str, float]]:
    """By scale and level, with a linear head."""
    extract(samples() / "cohort/slides", folder / "store.zarr", **extraction)
    return featstore_heads.train(
        folder / "store.zarr",
        labels=samples() / "cohort/labels.csv",
        target="diagnosis",
        positive="malignant",
        split_by="slide",
        head="linear",
        repeats=repeats,
        out=folder / "model",
    ).auc
