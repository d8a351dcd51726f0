"""The CSV files that training and scoring write."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from featstore.storage import outputs
from featstore.tables.csv_files import csv_bytes, csv_text
from featstore_heads.evaluation.decision import Decision
from featstore_heads.settings import ENSEMBLE

Row = dict[str, Any]


@contextmanager
def whole_file(path: Path) -> Iterator[io.TextIOBase]:
    """A text file that appears only once it is complete."""
    with outputs.whole_file(path) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        yield file


def append_rows(file: io.TextIOBase, rows: Sequence[Row], *, header: bool) -> None:
    if header:
        file.write(csv_text([rows[0].keys()]))
    file.write(csv_text(row.values() for row in rows))


def table_bytes(rows: Sequence[Row]) -> bytes:
    return csv_bytes([rows[0].keys(), *(row.values() for row in rows)])


def shown_class(probabilities: np.ndarray) -> int:
    """Whose probability stands for a slide: the positive class's, or the likeliest of many."""
    return 1 if len(probabilities) == 2 else int(probabilities.argmax())


def probability_cells(pooled: Mapping[str, np.ndarray]) -> Row:
    """`probability`, then one cell per feature set, from each one's (K,) probabilities."""
    shown = shown_class(pooled[ENSEMBLE])
    sets = {name: float(values[shown]) for name, values in pooled.items() if name != ENSEMBLE}
    return {"probability": float(pooled[ENSEMBLE][shown]), **sets}


def decision_cells(probabilities: np.ndarray, decision: Decision, classes: Sequence[str]) -> Row:
    """The call and the calibrated probability, and which class the probabilities are of."""
    calibrated = decision.calibrate(probabilities)[shown_class(probabilities)]
    cells = {"call": classes[decision.call(probabilities)], "calibrated": float(calibrated)}
    if len(classes) == 2:
        return cells | {"threshold": decision.threshold, "positive_class": classes[1]}
    return cells | dict(zip(class_columns(classes), probabilities.tolist(), strict=True))


def class_columns(classes: Iterable[str]) -> list[str]:
    return [f"probability_{name}" for name in classes]
