"""Fills the report's template."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from featstore.drawing import data_url, jpeg_url
from featstore.store.set_names import set_title
from featstore.text import capitalised
from featstore_heads.data.folds import Fold
from featstore_heads.data.study import Study
from featstore_heads.evaluation.intervals import FOLD_OVERLAP, RESAMPLES
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.screen import FALSE_DISCOVERY_RATE, ScreenResult
from featstore_heads.evaluation.summary import Case, Tested
from featstore_heads.model import Manifest
from featstore_heads.outcomes import mean
from featstore_heads.report import classification, heatmap, numbers, plots, regression, survival
from featstore_heads.report.figures import Example, Slide
from featstore_heads.report.recipe import departures, describe_region, recipe
from featstore_heads.settings import ENSEMBLE, Settings
from featstore_heads.tasks import Task
from featstore_heads.trainers.interface import Curve, Head

_FIGURES = {
    "classification": classification.figures,
    "regression": regression.figures,
    "survival": survival.figures,
}
"""By task. Each also has a template of its name."""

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


def screen_report(
    result: ScreenResult, study: Study, task: Task, ask: Settings, head: str, **context: Any
) -> str:
    return _page(
        "screen",
        result=result,
        sets=study.sets,
        region=describe_region(study.region, ask.min_region_fraction),
        measure=task.measure,
        ask=ask,
        head=head,
        rate=FALSE_DISCOVERY_RATE,
        **context,
    )


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a template is used once, so that would cost more than it saves
    )
    environment.filters |= {"short": numbers.shortened, "capitalised": capitalised}
    environment.globals |= {
        "set_title": set_title,
        "number": numbers.number,
        "quantity": numbers.quantity,
        "p_value": numbers.p_value,
        "count": "{:,}".format,
        "draw": _draw,
        "resamples": RESAMPLES,
        "overlap": FOLD_OVERLAP,
        "software": f"featstore {version('featstore-wsi')}",
    }
    return environment


def _draw(drawn: Sequence[plots.Plot]) -> Markup:
    """Each plot, and a link that saves it."""
    cells = []
    for plot in drawn:
        svg = _environment().get_template("plot.svg.jinja").render(plot=plot, side=plots.SIDE)
        url = data_url("image/svg+xml", svg.encode())
        link = Markup('<a class="save" download="{}.svg" href="{}">Save as SVG</a>')
        cells.append(f'<div class="plot">{svg}{link.format(_slug(plot.title), url)}</div>')
    return Markup(f'<div class="plots">{"".join(cells)}</div>')


def _slug(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))


def _page(template: str, **context: Any) -> str:
    """With its headings listed at `<nav>`. Users' text is escaped, so it can hold neither tag."""
    page = _environment().get_template(f"{template}.html.jinja").render(**context)
    headings = re.findall("<h2>(.*?)</h2>", page)
    contents = "".join(f'<li><a href="#{_slug(text)}">{text}</a></li>' for text in headings)
    page = re.sub("<h2>(.*?)</h2>", lambda h: f'<h2 id="{_slug(h[1])}">{h[1]}</h2>', page)
    page = page.replace("<nav></nav>", f'<nav aria-label="Contents"><ul>{contents}</ul></nav>')
    return page.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def _render(manifest: Manifest, results: Results, tested: Tested, **context: Any) -> str:
    cases, task = [case for own in tested for case in own], manifest.task
    columns = [*manifest.sets, ENSEMBLE] if len(manifest.sets) > 1 else [ENSEMBLE]
    left_out, seen = defaultdict(list), defaultdict(list)
    for name, reason in results.left_out.items():
        left_out[reason].append(name)
    for case in cases:
        seen[case.subject.id].append(case)
    slides = [Slide(own[0], own, mean(case.prediction for case in own)) for own in seen.values()]
    figures = _FIGURES[task.name](manifest, results, tested, columns, slides)
    return _page(
        task.name,
        model=manifest,
        measure=task.measure,
        scale=task.colour_scale(cases[0].decision),
        results=results,
        columns=columns,
        levels=results.levels,
        plots=figures.plots,
        cohort=_cohort(cases, results.classes),
        left_out=left_out,
        examples=[_example(task, example, columns) for example in figures.examples],
        ramp=[f"rgb{colour}" for colour in heatmap.RAMP],
        **context,
    )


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


def _example(task: Task, example: Example, columns: Sequence[str]) -> dict[str, Any]:
    slide, caption, k = example
    subject, outcome = slide.case.subject, slide.outcome()
    scale = task.colour_scale(slide.case.decision)
    shown = (column for column in columns if column in outcome.locations)
    values = {column: scale.fraction(outcome.locations[column][:, k]) for column in shown}
    centre = scale.fraction(scale.centre)
    pictures = heatmap.panels(subject.slide, outcome.rows, values, _PANEL_PX, centre)
    return {
        "subject": subject,
        "caption": caption,
        "pooled": {column: scale.text(outcome.pooled[column][k]) for column in columns},
        "pictures": {
            name: jpeg_url(own, quality=88, subsampling=0) for name, own in pictures.items()
        },
    }
