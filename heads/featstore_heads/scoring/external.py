"""External validation: a model's statistics on labelled slides whose patients it never saw."""

from collections.abc import Mapping
from pathlib import Path

from featstore_heads import tables
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.results import Results, evaluate
from featstore_heads.evaluation.summary import Case
from featstore_heads.labels import Cohort
from featstore_heads.model import Manifest
from featstore_heads.report import validation_report
from featstore_heads.report.cautions import result_cautions
from featstore_heads.scoring.ensemble import Scored
from featstore_heads.settings import Log


def validate(
    manifest: Manifest,
    rule: str,
    cohort: Cohort,
    subjects: list[Subject],
    scored: Mapping[str, Scored],
    report: Path,
    doubts: list[str],
    log: Log,
) -> Results | None:
    """Writes the `report`, unless the subjects are all of one class."""
    if len({subject.label for subject in subjects}) < 2:
        log("No external validation: it needs slides of two classes that training never saw.")
        return None
    cases = [Case(s, scored[s.id].outcome, scored[s.id].decision) for s in subjects]
    results = evaluate([cases], cohort, rule, cases[0].decision, manifest.settings.seed)
    unlike = sum(scored[subject.id].distance > 1 for subject in subjects)
    cautions = result_cautions(results, unlike=unlike, trained_region=manifest.region)
    results = results.model_copy(update={"cautions": doubts + cautions})
    with tables.whole_file(report) as file:
        file.write(validation_report(manifest, results, cases))
    return results
