"""The report's plots, as coordinates for the page's own SVG.

Importing Matplotlib and drawing them there would add 0.5 s of CPU time to a linear head's
`train`, which takes about 3 s.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from featstore.store.set_names import set_title
from featstore_heads import metrics
from featstore_heads.evaluation.classification import calibrated
from featstore_heads.evaluation.summary import Case, Tested, items
from featstore_heads.settings import ENSEMBLE
from featstore_heads.trainers.interface import Curve

SIDE = 220
"""Of the square that the data is drawn in, in the SVG's units."""

_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Okabe and Ito
_BLACK, _GREY = "#1e232a", "#8a929c"
_PATCHES_PER_CURVE = 50_000  # of a fold; enough to place a curve to about a pixel
_GRID = np.linspace(0, 1, 441)


@dataclass(frozen=True)
class Line:
    x: np.ndarray
    y: np.ndarray
    colour: str
    label: str | None = None
    width: float = 1.3
    dashed: bool = False
    dots: Sequence[int] = ()


@dataclass(frozen=True)
class Plot:
    """The first and last tick of an axis are its ends."""

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    x_ticks: np.ndarray = field(default_factory=lambda: np.linspace(0, 1, 6))
    y_ticks: np.ndarray = field(default_factory=lambda: np.linspace(0, 1, 6))

    def points(self, line: Line) -> list[tuple[float, float]]:
        x = np.interp(line.x, self.x_ticks[[0, -1]], [0, SIDE])
        y = np.interp(line.y, self.y_ticks[[0, -1]], [SIDE, 0])
        return list(zip(x.round(1).tolist(), y.round(1).tolist(), strict=True))

    def path(self, line: Line) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in self.points(line))

    @property
    def legend(self) -> list[Line]:
        return list({line.label: line for line in self.lines if line.label}.values())


def _ticks(values: np.ndarray) -> np.ndarray:
    """About five round numbers that span the values."""
    low, high = float(values.min()), float(values.max())
    rough = max(high - low, 0.05) / 5
    unit = 10 ** np.floor(np.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    last = np.ceil(high / step - 1e-9)
    first = min(np.floor(low / step + 1e-9), last - 1)
    return (np.arange(first, last + 1) * step).round(10) + 0.0


def colour_of(column: str, columns: Sequence[str]) -> str:
    return _BLACK if column == ENSEMBLE else _PALETTE[columns.index(column) % len(_PALETTE)]


def ranking_plots(tested: Tested, level: str, columns: Sequence[str]) -> tuple[Plot, Plot]:
    """ROC and precision-recall curves, averaged over the folds like the figures in the tables."""
    rocs, precisions, shares = [], [], []
    for column in columns:
        true_rates, precision = [], []
        for cases in tested:
            step = 1 + sum(len(case.outcome.rows) for case in cases) // _PATCHES_PER_CURVE
            labels, scores, _ = items(cases, column, level, step)
            for k in np.intersect1d(metrics.evaluated_classes(scores.shape[1]), labels):
                ranking = metrics.Ranking(labels == k, scores[:, k])
                false, true = ranking.rates()
                true_rates.append(np.interp(_GRID, np.r_[0, false], np.r_[0, true]))
                reached = np.searchsorted(true, np.maximum(_GRID, 1e-12) - 1e-13)
                found = ranking.positives.cumsum()
                precision.append((found / (found + ranking.negatives.cumsum()))[reached])
                shares.append((labels == k).mean())
        style = colour_of(column, columns), set_title(column), 1.3 + (column == ENSEMBLE)
        rocs.append(Line(np.r_[0, _GRID], np.r_[0, np.mean(true_rates, axis=0)], *style))
        precisions.append(Line(_GRID, np.mean(precision, axis=0), *style))
    chance = _guide(np.full(2, np.mean(shares)))
    return (
        Plot(f"ROC by {level}", "1 − specificity", "Sensitivity", [_guide(_GRID[[0, -1]]), *rocs]),
        Plot(f"Precision and recall by {level}", "Recall", "Precision", [chance, *precisions]),
    )


def _guide(y: np.ndarray) -> Line:
    return Line(_GRID[[0, -1]], y, _GREY, width=0.8, dashed=True)


def calibration_plot(cases: Sequence[Case]) -> Plot:
    """Observed against predicted shares, in bins that hold equally many predictions."""
    labels = np.array([case.subject.label for case in cases])
    raw = np.stack([case.prediction for case in cases])
    evaluated = list(metrics.evaluated_classes(raw.shape[1]))
    truth = np.eye(raw.shape[1])[labels][:, evaluated].ravel()
    count = int(np.clip(len({case.subject.id for case in cases}) // 10, 2, 10))
    lines = [_guide(_GRID[[0, -1]])]
    for name, colour, found in (("raw", _GREY, raw), ("calibrated", _BLACK, calibrated(cases))):
        scores = found[:, evaluated].ravel()
        bins = np.array_split(np.argsort(scores, kind="stable"), count)
        x, y = (np.array([values[own].mean() for own in bins]) for values in (scores, truth))
        lines.append(Line(x, y, colour, name, dots=range(count)))
    return Plot("Calibration by slide", "Predicted probability", "Observed share", lines)


def training_plots(curves: Sequence[tuple[str, Curve]], sets: Sequence[str]) -> list[Plot]:
    """One line per feature set and fold, with a dot at the point that validation chose."""
    plots = []
    for title, series in (("Validation", "validation"), ("Training loss", "training_loss")):
        lines = [
            Line(np.array(curve.x), np.array(y), colour_of(name, sets), set_title(name),
                 width=0.9, dots=[curve.chosen])
            for name, curve in curves
            if (y := getattr(curve, series))
        ]  # fmt: skip
        if lines:
            first = curves[0][1]
            y_label = first.y_label if series == "validation" else "Cross-entropy"
            ticks = (_ticks(np.concatenate([getattr(ln, axis) for ln in lines])) for axis in "xy")
            plots.append(Plot(title, first.x_label, y_label, lines, *ticks))
    return plots
