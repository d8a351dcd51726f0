"""The figures of a classifier's report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from featstore.store.set_names import set_title
from featstore_heads import metrics
from featstore_heads.evaluation.classification import ClassificationMetrics, calibrated
from featstore_heads.evaluation.intervals import Bootstrap, Estimate
from featstore_heads.evaluation.measure import Items
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.roc import GRID, Roc, roc_by_class
from featstore_heads.evaluation.summary import Case, Tested, bootstrap_of, has_level, items
from featstore_heads.model import Manifest
from featstore_heads.report.figures import EXAMPLES, Example, Figures, Slide
from featstore_heads.report.numbers import number, shortened
from featstore_heads.report.plots import BLACK, GREY, PALETTE, Line, Plot, colour_of, guide
from featstore_heads.settings import ENSEMBLE

_PATCHES_PER_CURVE = 50_000  # of a fold; enough to place a curve to about a pixel
_CHANCE = guide([0, 1], [0, 1])


def figures(
    model: Manifest, results: Results, tested: Tested, columns: list[str], slides: Sequence[Slide]
) -> Figures:
    bootstrap, plots = bootstrap_of(tested, model.settings.seed), defaultdict(list)
    assert isinstance(results.metrics, ClassificationMetrics)
    for level in reversed(results.levels):
        rocs, precisions = [], []
        for column in (own for own in columns if has_level(tested, own, level)):
            folds = list(_folds(tested, column, level, bootstrap))
            curves, colour = roc_by_class(folds, bootstrap), colour_of(column, columns)
            name = set_title(column if len(columns) > 1 else model.sets[0])
            width, area = 1.3 + 0.7 * (column == ENSEMBLE), results.metrics.auc[column][level]
            rocs.append(_roc_line(Roc.mean(list(curves.values())), colour, name, area, width))
            precision, share = _precision(folds)
            precisions.append(Line(GRID, precision, colour, name, width))
            if (column, level) == (ENSEMBLE, "slide") and results.metrics.per_class:
                plots["classes"] = _class_plots(curves, results.classes, results.metrics)
        plots["roc"].append(_roc_plot(f"ROC by {level}", rocs))
        lines = [guide([0, 1], [share, share]), *precisions]
        plots["precision"].append(
            Plot(f"Precision and recall by {level}", "Recall", "Precision", lines)
        )
    plots["calibration"] = [calibration_plot([case for own in tested for case in own])]
    return Figures(plots, _worst(slides, results.classes))


def _folds(tested: Tested, column: str, level: str, bootstrap: Bootstrap) -> Iterator[Items]:
    for cases in tested:
        step = 1 + sum(len(case.outcome.rows) for case in cases) // _PATCHES_PER_CURVE
        labels, scores, owners = items(cases, column, level, step)
        yield Items(labels, scores, bootstrap.numbers(c.subject.cluster for c in cases)[owners])


def _roc_line(roc: Roc, colour: str, name: str, area: Estimate, width: float = 1.3) -> Line:
    figure = f"AUC {number(area.value)} ({number(area.low)} to {number(area.high)})"
    y, low, high = (np.r_[0, values] for values in (roc.sensitivity, *roc.band()))
    return Line(
        np.r_[0, GRID], y, colour, f"{shortened(name, 20)}: {figure}", width, band=(low, high)
    )


def _roc_plot(title: str, lines: list[Line]) -> Plot:
    return Plot(title, "1 − specificity", "Sensitivity", [_CHANCE, *lines])


def _class_plots(
    curves: dict[int, Roc], classes: Sequence[str], found: ClassificationMetrics
) -> list[Plot]:
    """With no more classes in a plot than there are colours."""
    plots = []
    for some in np.array_split(list(curves), -(-len(curves) // len(PALETTE))):
        lines = [
            _roc_line(curves[k], colour, classes[k], found.per_class[classes[k]].auc)
            for k, colour in zip(some.tolist(), PALETTE, strict=False)
        ]
        plots.append(_roc_plot("ROC of each class by slide", lines))
    return plots


def _precision(folds: Sequence[Items]) -> tuple[np.ndarray, float]:
    """The mean precision at each recall of `GRID`, and that of chance."""
    precision, shares = [], []
    for labels, scores, _ in folds:
        for k in np.intersect1d(metrics.evaluated_classes(scores.shape[1]), labels):
            ranking = metrics.Ranking(labels == k, scores[:, k])
            reached = np.searchsorted(ranking.rates()[1], np.maximum(GRID, 1e-12) - 1e-13)
            found = ranking.positives.cumsum()
            precision.append((found / (found + ranking.negatives.cumsum()))[reached])
            shares.append((labels == k).mean())
    return np.mean(precision, axis=0), float(np.mean(shares))


def calibration_plot(cases: Sequence[Case]) -> Plot:
    """Observed against predicted shares, in bins that hold equally many predictions."""
    labels = np.array([case.subject.label for case in cases])
    raw = np.stack([case.prediction for case in cases])
    evaluated = list(metrics.evaluated_classes(raw.shape[1]))
    truth = np.eye(raw.shape[1])[labels][:, evaluated].ravel()
    count = int(np.clip(len({case.subject.id for case in cases}) // 10, 2, 10))
    lines = [_CHANCE]
    for name, colour, found in (("raw", GREY, raw), ("calibrated", BLACK, calibrated(cases))):
        scores = found[:, evaluated].ravel()
        bins = np.array_split(np.argsort(scores, kind="stable"), count)
        x, y = (np.array([values[own].mean() for own in bins]) for values in (scores, truth))
        lines.append(Line(x, y, colour, name, dots=range(count)))
    return Plot("Calibration by slide", "Predicted probability", "Observed share", lines)


def _worst(slides: Sequence[Slide], classes: Sequence[str]) -> list[Example]:
    """Of each class in turn, the slides whose own label got the least probability."""
    ranked = defaultdict(list)
    for slide in sorted(slides, key=lambda own: own.prediction[own.case.subject.label]):
        ranked[slide.case.subject.label].append(slide)
    places = [
        (place, slide.prediction[label], slide)
        for label, own in ranked.items()
        for place, slide in enumerate(own)
    ]
    examples = []
    for _, _, slide in sorted(places, key=lambda entry: entry[:2])[:EXAMPLES]:
        label, decision = slide.case.subject.label, slide.case.decision
        caption = f"labelled {classes[label]}, predicted {classes[decision.call(slide.prediction)]}"
        if decision.threshold is not None:
            caption += f" at a threshold of {decision.threshold:.2f}"
        examples.append(Example(slide, caption, 1 if len(classes) == 2 else label))
    return examples
