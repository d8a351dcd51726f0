"""The figures that `train` and `score` print."""

from collections.abc import Callable, Mapping, Sequence

from featstore.text import capitalised
from featstore_cli.commands.output import count, say
from featstore_heads.evaluation.classification import ClassificationMetrics
from featstore_heads.evaluation.intervals import Estimate
from featstore_heads.evaluation.regression import RegressionMetrics
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.screen import FALSE_DISCOVERY_RATE, ScreenResult
from featstore_heads.evaluation.survival import SurvivalMetrics
from featstore_heads.report.numbers import number, p_value, quantity
from featstore_heads.tasks import TASKS

_SCREEN_ROWS = 20


def _with_interval(found: Estimate, text: Callable[[float], str] = number) -> str:
    between = " to " if found.low < 0 else "–"
    return f"{text(found.value)} ({text(found.low)}{between}{text(found.high)})"


def _say_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) + 2 for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        say("  " + "".join(map(str.ljust, row, widths)).rstrip())


def _say_table(rows: Mapping[str, Mapping[str, Estimate]], columns: Sequence[str]) -> None:
    _say_rows(
        ["", *columns],
        [
            [name, *(_with_interval(cells[at]) if at in cells else "–" for at in columns)]
            for name, cells in rows.items()
        ],
    )


def say_results(results: Results) -> None:
    metrics, levels = results.metrics, results.levels
    title, of = TASKS[results.task]("").measure.title, ""
    if isinstance(metrics, ClassificationMetrics):
        of = f" for {results.positive}" if results.positive else " of each class against the rest"
    folded = ", mean of folds" if len(results.fold_slides) > 1 else ""
    say(f"{capitalised(title)}{of}{folded}, with 95% intervals:")
    _say_table(results.estimates, levels)
    if isinstance(metrics, ClassificationMetrics):
        _say_classes(metrics, levels)
    elif isinstance(metrics, SurvivalMetrics):
        ratio = _with_interval(metrics.hazard_ratio) if metrics.hazard_ratio else "not finite"
        say(f"Hazard ratio of high to low risk: {ratio}, log-rank p {p_value(metrics.log_rank_p)}")
    elif isinstance(metrics, RegressionMetrics):
        error, share = metrics.mean_absolute_error[levels[-1]], metrics.r_squared[levels[-1]]
        say(f"Mean absolute error {_with_interval(error, quantity)}, R² {_with_interval(share)}")
    if found := results.clinical:
        say(f"With covariates, {title} by {levels[-1]}:")
        rows = [[name, _with_interval(own[levels[-1]]), ""] for name, own in found.models.items()]
        for name, own in found.differences.items():
            rows.append([name, _with_interval(own[levels[-1]].gain), p_value(own[levels[-1]].p)])
        _say_rows(["", title, "p"], rows)
    if results.detection:
        rules = results.detection.by_rule.items()
        ways = (f"{way} {own['slide'].value:.3f}" for way, own in rules)
        say(f"Slide {title} by region: {', '.join(ways)}")
    for caution in results.cautions:
        say(f"Caution: {caution}")


def _say_classes(metrics: ClassificationMetrics, levels: Sequence[str]) -> None:
    if pooled := metrics.pooled_auc.get("ensemble"):
        ways = (f"{_with_interval(pooled[level])} by {level}" for level in levels[1:])
        say(f"Pooled AUC of the ensemble: {', '.join(ways)}")
    if metrics.per_class:
        say("Per class, for the ensemble by slide:")
        rows = {name: dict(own) | {"AUC": own.auc} for name, own in metrics.per_class.items()}
        _say_table(rows, ["AUC", "sensitivity", "specificity"])


def say_screen(result: ScreenResult) -> None:
    found = sum(finding.discovery for finding in result.findings)
    say(
        f"Above chance at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}: {found:,} of "
        f"{count(len(result.findings), 'target')}."
    )
    rows = [
        [f.target, f.positive or "", _with_interval(f.estimate), p_value(f.p), p_value(f.q)]
        for f in result.findings[:_SCREEN_ROWS]
    ]
    _say_rows(["target", "positive", f"{result.measure} by patient", "p", "q"], rows)
    if (more := len(result.findings) - _SCREEN_ROWS) > 0:
        say(f"  and {more:,} more in {result.out / 'screen.csv'}")
    for name in result.refused:
        say(f"Not tested: {name}. {result.skipped[name]}")
    if others := len(result.skipped) - len(result.refused):
        say(f"Not tested: {count(others, 'column')} that a pattern matched. The report says why.")
    for caution in result.cautions:
        say(f"Caution: {caution}")
