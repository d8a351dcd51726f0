"""What survival and regression share: one output, which is a score on an open scale."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from featstore_heads.data.folds import (
    Fold,
    FoldError,
    make_folds,
    refuse_linked_origins,
    require_ids,
)
from featstore_heads.data.study import Subject, targets_of
from featstore_heads.evaluation.decision import Decision
from featstore_heads.settings import Settings
from featstore_heads.tasks.interface import ColourScale, Task
from featstore_heads.trainers.interface import Head
from featstore_heads.trainers.slide_ridge import HEADS, Ridge, choose_ridge

_COLOUR_REACH = 3  # standard deviations of the slides' scores, on each side of the median


class Continuous(Task):
    heads = tuple(HEADS)

    @property
    def outputs(self) -> int:
        return 1

    @abstractmethod
    def stratifications(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        """(N,) strata to spread evenly over the folds: the finest first, then coarser ones."""

    def make_folds(self, subjects: Sequence[Subject], ask: Settings) -> list[Fold]:
        require_ids(subjects, ask.split_by)
        problem = None
        for strata in self.stratifications(targets_of(subjects)) if subjects else ():
            names, places = np.unique(strata, return_inverse=True)
            dealt = [replace(s, label=at) for s, at in zip(subjects, places.tolist(), strict=True)]
            with suppress(FoldError):
                folds = make_folds(dealt, list(map(str, names)), ask)
                if not (problem := self.fold_problem(subjects, folds)):
                    return folds
        if ask.split_by == "site":
            refuse_linked_origins(subjects)
        raise FoldError(
            f"Found no split by {ask.split_by} with {self.needs} in every fold: "
            f"{problem or 'there are too few'}. Use fewer --folds or another --split-by, or add "
            "labelled slides."
        )

    def fold_problem(self, subjects: Sequence[Subject], folds: Sequence[Fold]) -> str | None:
        for fold in folds:
            roles = {"test": fold.test, "validation": fold.validation, "training": fold.train}
            for role, mask in roles.items():
                if not self.can_measure(compress(subjects, mask)):
                    return f"the {role} slides of fold {fold.number} lack {self.needs}"
        return None

    def head(self, head: Any = None, preset: str | None = None, epochs: int | None = None) -> Head:
        if isinstance(head, Head) and not isinstance(head, type):
            return head
        return Ridge(self.loss, choose_ridge(head, preset, epochs, self.name))

    def output_problem(self, outputs: np.ndarray) -> str | None:
        return None if np.isfinite(outputs).all() else "they must be finite"

    def decide(self, targets: np.ndarray, pooled: np.ndarray) -> Decision:
        median, spread = float(np.median(pooled)), float(pooled.std())
        spread = max(spread, 1e-6 * abs(median)) or 1.0
        return Decision(slopes=[], offsets=[], threshold=median, spread=spread)

    def fits(self, decision: Decision) -> bool:
        return decision.threshold is not None and (decision.spread or 0) > 0

    def colour_scale(self, decision: Decision) -> ColourScale:
        median, reach = decision.threshold or 0, _COLOUR_REACH * (decision.spread or 1)
        return ColourScale(median - reach, median, median + reach, "the training median")
