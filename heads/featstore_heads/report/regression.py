"""The figures of a regression's report."""

from collections.abc import Sequence

import numpy as np

from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Tested, by_patient
from featstore_heads.model import Manifest
from featstore_heads.report.figures import EXAMPLES, Example, Figures, Slide
from featstore_heads.report.numbers import quantity
from featstore_heads.report.plots import PALETTE, Line, Plot, guide, ticks


def figures(
    model: Manifest, results: Results, tested: Tested, columns: list[str], slides: Sequence[Slide]
) -> Figures:
    targets, predictions, _ = by_patient(tested)
    axis, name = ticks(np.r_[targets, predictions]), model.settings.target
    points = Line(targets[:, 0], predictions[:, 0], PALETTE[0], width=0, dots=range(len(targets)))
    ends = axis[[0, -1]].tolist()
    title = f"Predictions by {'patient' if results.patients else 'slide'}"
    plot = Plot(
        title, f"Observed {name}", f"Predicted {name}", [guide(ends, ends), points], axis, axis
    )

    ranked = sorted(slides, key=lambda slide: slide.prediction[0] - slide.case.subject.value[0])
    half, examples = EXAMPLES // 2, []
    for slide in [*ranked[:half], *ranked[half:][-half:]]:
        observed, predicted = slide.case.subject.value[0], slide.prediction[0]
        examples.append(Example(slide, f"observed {observed:g}, predicted {quantity(predicted)}"))
    return Figures({"scatter": [plot]}, examples)
