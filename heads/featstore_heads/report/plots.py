"""The report's plots, as SVG files that stand alone.

Importing Matplotlib and drawing them there would add 0.5 s of CPU time to a linear head's
`train`, which takes about 3 s.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from featstore.store.set_names import set_title
from featstore_heads.settings import ENSEMBLE
from featstore_heads.trainers.interface import Curve

SIDE = 220
"""Of the square that the data is drawn in, in the SVG's units."""

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Okabe and Ito
BLACK, GREY = "#1e232a", "#8a929c"


@dataclass(frozen=True)
class Line:
    """`band` is a low and a high y for each x. `dots` and `marks` are places in `x`."""

    x: np.ndarray
    y: np.ndarray
    colour: str
    label: str | None = None
    width: float = 1.3
    dashed: bool = False
    dots: Sequence[int] = ()
    marks: Sequence[int] = ()
    band: tuple[np.ndarray, np.ndarray] | None = None


@dataclass(frozen=True)
class Plot:
    """The first and last tick of an axis are its ends.

    `counts` are rows under the x axis: a name, a colour and a number for each tick.
    """

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    x_ticks: np.ndarray = field(default_factory=lambda: np.linspace(0, 1, 6))
    y_ticks: np.ndarray = field(default_factory=lambda: np.linspace(0, 1, 6))
    counts: Sequence[tuple[str, str, Sequence[int]]] = ()

    def points(self, x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
        x = np.interp(x, self.x_ticks[[0, -1]], [0, SIDE])
        y = np.interp(y, self.y_ticks[[0, -1]], [SIDE, 0])
        return list(zip(x.round(1).tolist(), y.round(1).tolist(), strict=True))

    def path(self, x: np.ndarray, y: np.ndarray) -> str:
        """Without the points that lie within a level stretch."""
        points = self.points(x, y)
        bends = np.ones(len(y), bool)
        bends[1:-1] = (y[1:-1] != y[:-2]) | (y[1:-1] != y[2:])
        return " ".join(f"{points[at][0]:g},{points[at][1]:g}" for at in np.flatnonzero(bends))

    def outline(self, line: Line) -> str:
        assert line.band
        return f"{self.path(line.x, line.band[0])} {self.path(line.x[::-1], line.band[1][::-1])}"

    @property
    def legend(self) -> list[Line]:
        return list({line.label: line for line in self.lines if line.label}.values())


def guide(x: Sequence[float], y: Sequence[float]) -> Line:
    return Line(np.array(x), np.array(y), GREY, width=0.8, dashed=True)


def ticks(values: np.ndarray) -> np.ndarray:
    """About five round numbers that span the values."""
    low, high = float(values.min()), float(values.max())
    rough = (max(high - low, 1e-4 * max(abs(low), abs(high))) or 1) / 5
    unit = 10 ** np.floor(np.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    last = np.ceil(high / step - 1e-9)
    first = min(np.floor(low / step + 1e-9), last - 1)
    return np.arange(first, last + 1) * step + 0.0


def colour_of(column: str, columns: Sequence[str]) -> str:
    return BLACK if column == ENSEMBLE else PALETTE[columns.index(column) % len(PALETTE)]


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
            xs, ys = (ticks(np.concatenate([getattr(ln, axis) for ln in lines])) for axis in "xy")
            plots.append(Plot(title, first.x_label, y_label, lines, xs, ys))
    return plots
