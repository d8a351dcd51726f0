"""A scored slide's heatmaps as arrays, for whoever draws them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL.Image import Image

from featstore.store import StoredSlide
from featstore.text import capitalised
from featstore_heads.scoring.ensemble import Scored
from featstore_heads.settings import ENSEMBLE
from featstore_heads.tasks import Task
from featstore_heads.tasks.interface import ColourScale


@dataclass(frozen=True)
class ScoredRows:
    """The (N,) scores of `rows`, which are rows of each of `sets`."""

    sets: tuple[str, ...]
    rows: np.ndarray
    values: np.ndarray

    @property
    def set(self) -> str:
        """The set whose patch stands for a location."""
        return "10x" if "10x" in self.sets else self.sets[-1]


@dataclass(frozen=True)
class Heatmaps:
    """`layers` are by name, and the first is the best to show alone.

    `attention` has any weights of each set, as multiples of an equal share.
    """

    title: str
    score: float
    scale: ColourScale
    layers: dict[str, ScoredRows]
    attention: dict[str, ScoredRows]
    warning: str | None

    @property
    def main(self) -> ScoredRows:
        return next(iter(self.layers.values()))


class Figures(Protocol):
    """Draws what needs the slides themselves, which the heads never read."""

    def of_slide(self, slide: StoredSlide, found: Heatmaps) -> tuple[Image, Image] | None:
        """A large heatmap and a gallery, if the slide is at hand."""

    def of_cohort(self) -> Image | None:
        """A gallery of all slides so far."""


def warning(scored: Scored, task: Task) -> str | None:
    unlike = f"This slide is unlike the training slides. Its {task.plural} may not be reliable."
    return unlike if scored.distance > 1 else None


def heatmaps(scored: Scored, task: Task) -> Heatmaps:
    """The ensemble and each set. With several grids, each grid's mean stands for the ensemble."""
    outcome = scored.outcome
    shown, layers = task.shown(outcome.pooled[ENSEMBLE]), {}
    for sets, rows in sorted(
        outcome.rows.grids.items(), key=lambda grid: (-len(grid[0]), -len(grid[1]))
    ):
        if len(sets) > 1:
            whole = len(outcome.rows.grids) == 1
            name = ENSEMBLE if whole else f"mean of {', '.join(sets)}"
            layers[name] = ScoredRows(sets, rows, outcome.grid_mean(sets)[:, shown])
        for name in sets:
            layers[name] = ScoredRows((name,), rows, outcome.locations[name][:, shown])
    title, scale = capitalised(task.title(shown)), task.colour_scale(scored.decision)
    attention = {
        name: ScoredRows((name,), outcome.rows.of(name), weights * len(weights))
        for name, weights in outcome.attention.items()
    }
    score = float(outcome.pooled[ENSEMBLE][shown])
    return Heatmaps(title, score, scale, layers, attention, warning(scored, task))
