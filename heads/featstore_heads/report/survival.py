"""The figures of a survival model's report."""

from collections.abc import Sequence

import numpy as np

from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Tested
from featstore_heads.evaluation.survival import kaplan_meier, risk_groups, risk_table
from featstore_heads.model import Manifest
from featstore_heads.report.figures import EXAMPLES, Example, Figures, Slide
from featstore_heads.report.numbers import number
from featstore_heads.report.plots import PALETTE, Line, Plot, ticks

_GROUPS = (("Low", PALETTE[0]), ("High", PALETTE[5]))


def figures(
    model: Manifest, results: Results, tested: Tested, columns: list[str], slides: Sequence[Slide]
) -> Figures:
    targets, high = risk_groups(tested)
    times, lines, counts = ticks(np.r_[0, targets[:, 0]]), [], []
    for (name, colour), own in zip(_GROUPS, (targets[~high], targets[high]), strict=True):
        if len(own):
            lines.append(_curve(own, colour, f"{name} risk"))
            counts.append((name, colour, risk_table(own, times)[1].tolist()))
    x_label, y_label = f"Time ({model.settings.target})", "Share without the event"
    plot = Plot("Kaplan–Meier curves by risk group", x_label, y_label, lines, times, counts=counts)

    ranked, half = sorted(slides, key=lambda slide: -slide.prediction[0]), EXAMPLES // 2
    examples = []
    for slide in [*ranked[:half], *ranked[half:][-half:]]:
        time, event = slide.case.subject.value
        ending = f"{'event' if event else 'censored'} at {time:g}"
        examples.append(Example(slide, f"risk {number(slide.prediction[0])}, {ending}"))
    return Figures({"groups": [plot]}, examples)


def _curve(targets: np.ndarray, colour: str, name: str) -> Line:
    """Two points at each time: before its events, and after them."""
    found, times = kaplan_meier(targets), np.unique(targets[:, 0])
    steps = np.stack([np.searchsorted(found.times, times, side) for side in ("left", "right")])
    y, low, high = (np.r_[1, values][np.r_[0, steps.T.ravel()]] for values in found[1:])
    censored = 2 + 2 * np.flatnonzero(np.isin(times, targets[targets[:, 1] == 0, 0]))
    label = f"{name} (n = {len(targets):,}, events = {int(targets[:, 1].sum()):,})"
    x = np.r_[0, times.repeat(2)]
    return Line(x, y, colour, label, marks=censored.tolist(), band=(low, high))
