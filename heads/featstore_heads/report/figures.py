"""What the part of a report that depends on the task has to provide."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from featstore_heads.evaluation.summary import Case
from featstore_heads.outcomes import Outcome
from featstore_heads.report.plots import Plot

EXAMPLES = 6


class Slide(NamedTuple):
    """A slide's first case, all its cases, and the mean of their (K,) ensemble outputs."""

    case: Case
    cases: Sequence[Case]
    prediction: np.ndarray

    def outcome(self) -> Outcome:
        return Outcome.average(case.outcome for case in self.cases)


class Example(NamedTuple):
    """A slide whose heatmap of one `output` is shown."""

    slide: Slide
    caption: str
    output: int = 0


class Figures(NamedTuple):
    """`plots` are by the names that the task's template uses."""

    plots: Mapping[str, Sequence[Plot]]
    examples: Sequence[Example]
