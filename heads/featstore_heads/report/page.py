"""Fills the report's template."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from featstore.store.set_names import set_title
from featstore_heads.data.folds import Fold
from featstore_heads.data.study import Study
from featstore_heads.evaluation.intervals import FOLD_OVERLAP, RESAMPLES
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Case, Tested, has_level
from featstore_heads.model import Manifest
from featstore_heads.outcomes import Outcome
from featstore_heads.report import heatmap, plots
from featstore_heads.report.recipe import departures, recipe
from featstore_heads.settings import ENSEMBLE
from featstore_heads.trainers.interface import Curve, Head

_WORST_SLIDES = 6
_PANEL_PX = 240


def training_report(
    manifest: Manifest,
    results: Results,
    study: Study,
    folds: Sequence[Fold],
    tested: Tested,
    curves: Mapping[tuple[str, str], Curve | None],
    head: Head,
) -> str:
    """`curves` is by feature set and fold name."""
    first = [(name, curves[name, f.name]) for name in study.sets for f in folds if f.repeat == 1]
    shown = [(name, curve) for name, curve in first if curve]
    return _render(
        manifest,
        results,
        tested,
        folds=folds,
        training_plots=plots.training_plots(shown, study.sets),
        recipe=recipe(manifest, study.subjects, head, list(curves.values())),
        departures=departures(manifest, study),
    )


def validation_report(manifest: Manifest, results: Results, cases: Sequence[Case]) -> str:
    made = recipe(manifest, [case.subject for case in cases], None, [])
    return _render(manifest, results, [cases], folds=[], recipe=made)


def _render(manifest: Manifest, results: Results, tested: Tested, **context: Any) -> str:
    cases = [case for own in tested for case in own]
    columns = [*manifest.sets, ENSEMBLE] if len(manifest.sets) > 1 else [ENSEMBLE]
    curves = [
        plots.ranking_plots(tested, level, [c for c in columns if has_level(tested, c, level)])
        for level in ("slide", "patch")
    ]
    left_out = defaultdict(list)
    for slide, reason in results.left_out.items():
        left_out[reason].append(slide)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        set_title=set_title,
        model=manifest,
        results=results,
        columns=columns,
        levels=results.levels,
        roc_plots=[pair[0] for pair in curves],
        precision_plots=[pair[1] for pair in curves],
        calibration=plots.calibration_plot(cases),
        cohort=_cohort(cases, results.classes),
        left_out=left_out,
        worst=_worst(cases, results.classes, columns),
        ramp=[f"rgb{colour}" for colour in heatmap.RAMP],
        resamples=RESAMPLES,
        overlap=FOLD_OVERLAP,
        side=plots.SIDE,
        **context,
    )
    return page.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def _cohort(cases: Sequence[Case], classes: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each class that has slides."""
    slides = {case.subject.id: case.subject for case in cases}.values()
    rows = []
    for label in sorted({subject.label for subject in slides}):
        own = [subject for subject in slides if subject.label == label]
        sizes = [len(subject.rows) for subject in own]
        rows.append(
            {
                "name": classes[label],
                "slides": len(own),
                "patients": len({subject.cluster for subject in own}),
                "locations": sum(sizes),
                "sizes": np.percentile(sizes, [50, 0, 100]).round().astype(int).tolist(),
            }
        )
    return rows


def _worst(
    cases: Sequence[Case], classes: Sequence[str], columns: Sequence[str]
) -> list[dict[str, Any]]:
    """Of each class in turn, the slides whose own label got the least probability."""
    seen = defaultdict(list)
    for case in cases:
        seen[case.subject.id].append(case)
    ranked = defaultdict(list)
    for own in seen.values():
        label = own[0].subject.label
        ranked[label].append((np.mean([case.prediction[label] for case in own]), own))
    places = [
        (place, probability, own)
        for entries in ranked.values()
        for place, (probability, own) in enumerate(sorted(entries, key=lambda entry: entry[0]))
    ]
    shown = []
    for _, _, own in sorted(places, key=lambda entry: entry[:2])[:_WORST_SLIDES]:
        subject, outcome = own[0].subject, Outcome.average(case.outcome for case in own)
        k = 1 if len(classes) == 2 else subject.label
        values = {c: outcome.locations[c][:, k] for c in columns if c in outcome.locations}
        threshold = own[0].decision.threshold
        centre = 0.5 if threshold is None else threshold
        pictures = heatmap.panels(subject.slide, outcome.rows, values, _PANEL_PX, centre)
        shown.append(
            {
                "subject": subject,
                "label": classes[subject.label],
                "call": classes[own[0].decision.call(outcome.pooled[ENSEMBLE])],
                "threshold": threshold,
                "pooled": {column: outcome.pooled[column][k] for column in columns},
                "pictures": {name: _data_url(picture) for name, picture in pictures.items()},
            }
        )
    return shown


def _data_url(picture: Image.Image) -> str:
    data = io.BytesIO()
    picture.save(data, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
