"""External validation: a model's statistics on labelled slides whose patients it never saw."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from featstore.text import some
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.summary import Case
from featstore_heads.labels import Cohort
from featstore_heads.model import Manifest
from featstore_heads.report import validation_report
from featstore_heads.report.cautions import result_cautions
from featstore_heads.scoring import overlap
from featstore_heads.scoring.ensemble import Scored
from featstore_heads.scoring.overlap import Overlap

_REMEDIES = {
    overlap.PACKED: "",
    overlap.TRAINING_UNNAMED: "Name them with --key or --slide-table. ",
    overlap.PSEUDONYM: "Give the key with --key. ",
    overlap.NO_PATIENT: "Give a patient column, or a --slide-table. ",
}


def not_external(overlaps: Mapping[str, Overlap]) -> dict[str, str]:
    """Why each slide that training had, or may have had, is left out of a validation."""
    seen = {name: "seen in training" for name, found in overlaps.items() if found.seen}
    unchecked = (name for name, found in overlaps.items() if found.unchecked)
    return seen | dict.fromkeys(unchecked, "may be of a training patient")


def overlap_cautions(overlaps: Mapping[str, Overlap]) -> list[str]:
    """What could not be checked, and the way out."""
    unchecked = defaultdict(list)
    for name, found in overlaps.items():
        if found.unchecked:
            unchecked[found.unchecked].append(name)
    return [
        f"{len(names):,} slide(s) ({some(names, 3)}) cannot be checked for training patients: "
        f"{reason}. So they count in no external validation. {_REMEDIES[reason]}"
        "If you know that they are other people, give --independent."
        for reason, names in unchecked.items()
    ]


def too_few_strangers(labelled: Sequence[Overlap], needs: str) -> str:
    need = f"It needs {needs} that training never saw."
    if not (seen := sum(bool(found.seen) for found in labelled)):
        return need
    return f"Training had {seen:,} of the {len(labelled):,} slides, or their patients. {need}"


def validate(
    manifest: Manifest,
    rule: str,
    cohort: Cohort,
    subjects: list[Subject],
    scored: Mapping[str, Scored],
    cautions: list[str],
    *,
    independent: bool,
) -> tuple[Results, str]:
    """The results and their report. The subjects must have what the task `needs`."""
    cases = [Case(s, scored[s.id].outcome, scored[s.id].decision) for s in subjects]
    results = manifest.task.evaluate(
        [cases], cohort, rule, cases[0].decision, manifest.settings.seed
    )
    unlike = sum(scored[subject.id].distance > 1 for subject in subjects)
    cautions = cautions + result_cautions(
        manifest.task, results, unlike=unlike, trained_region=manifest.region
    )
    if independent:
        cautions.insert(
            0, "That these patients were not in training is the user's word (--independent)."
        )
    results = results.model_copy(update={"cautions": cautions, "independent": independent})
    return results, validation_report(manifest, results, cases)
