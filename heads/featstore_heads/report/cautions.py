"""What a reader should know before trusting a result."""

from collections import Counter
from collections.abc import Iterable

from featstore.store.regions import TISSUE
from featstore.text import some
from featstore_heads.data.study import Study, pretraining_overlap
from featstore_heads.evaluation.measure import Measure
from featstore_heads.evaluation.results import Results
from featstore_heads.evaluation.screen import Finding
from featstore_heads.settings import ENSEMBLE, Settings
from featstore_heads.tasks import Task

_FEW_PER_FOLD = 3


def study_cautions(study: Study, ask: Settings) -> list[str]:
    """Those that hold whatever the target is."""
    found = []
    if seen := pretraining_overlap(study):
        found.append(
            f"The encoder was pretrained on {len(seen):,} of the test slides or on their patients "
            f"({some(seen, 3)}). It saw no labels, but the result may be optimistic."
        )
    copies = Counter(subject.identity.original for subject in study.subjects)
    if twins := [s.id for s in study.subjects if copies[s.identity.original] > 1]:
        found.append(
            f"Some slides are stored under several names ({some(twins, 4)}). The copies were kept "
            "in one fold, and each counts as a slide."
        )
    found += _assumptions(study, ask)
    files = {(subject.cluster, subject.identity.original) for subject in study.subjects}
    if ask.split_by == "slide" and len({person for person, _ in files}) < len(files):
        found.append(
            "Some patients have several slides, and a split by slide can put them on both sides. "
            "The result is likely to be optimistic; use --split-by patient."
        )
    return found


def training_cautions(
    study: Study, task: Task, ask: Settings, results: Results, *, saved: bool
) -> list[str]:
    found = study_cautions(study, ask)
    counted = range(len(task.classes))[-task.outputs :]  # of survival, the events alone
    fewest, label = min((counts[k], k) for counts in results.fold_slides for k in counted)
    if fewest < _FEW_PER_FOLD and ask.repeats == 1:
        found.append(
            f"A test fold has only {fewest} of the {results.classes[label]} slides, so the result "
            "depends much on the split. Average over several with --repeats."
        )
    if study.region != TISSUE and not results.detection:
        found.append(
            "Too few slides have both outlines and the tissue around them to test a region "
            "detector on every fold."
        )
    if not saved:
        found.append("This classifier cannot be saved without a pickle, so the model lacks it.")
    return found + result_cautions(task, results)


def _assumptions(study: Study, ask: Settings) -> list[str]:
    """What was taken to be true of the patients, without proof."""
    found = []
    named = {identity.cluster for identity in study.identities.values() if identity.patient.named}
    if hidden := [s.id for s in study.subjects if s.patient and s.cluster not in named]:
        found.append(
            f"{len(hidden):,} slide(s) ({some(hidden, 3)}) have pseudonyms whose key is not at "
            "hand. This result assumes that none of their patients is also here under another id. "
            "If you have the key, give it with --key."
        )
    people = {(subject.cluster, subject.person) for subject in study.subjects}
    clusters = Counter(cluster for cluster, _ in people)
    if ask.independent:
        found.append("By --independent, one patient id under two origins counts as two people.")
    elif linked := sum(count > 1 for count in clusters.values()):
        found.append(
            f"{linked:,} patient(s) may be here under more than one origin or id. They keep their "
            "own labels, but share a fold and count once in the intervals."
        )
    return found


def _may_explain(measure: Measure, alone: float, within: float | None, found: float) -> bool:
    return alone >= measure.telling and (within or 0) < found


def screen_cautions(measure: Measure, findings: Iterable[Finding]) -> list[str]:
    by_site = [
        f.target
        for f in findings
        if f.discovery and _may_explain(measure, f.site_alone or 0, f.within_site, f.estimate.value)
    ]
    caution = (
        f"The site alone predicts {len(by_site):,} of the discoveries ({some(by_site)}), and p and "
        "q do not allow for that. Judge them by their figures within one site."
    )
    return [caution] if by_site else []


def result_cautions(
    task: Task, results: Results, *, unlike: int = 0, trained_region: str | None = None
) -> list[str]:
    found, measure = [], task.measure
    for name, confounder in results.confounders.items():
        pooled = results.estimates[ENSEMBLE]["slide"].value
        if _may_explain(measure, confounder.alone, confounder.within, pooled):
            within = "unknown" if confounder.within is None else f"{confounder.within:.3f}"
            found.append(
                f"The {name} alone gives a slide {measure.title} of {confounder.alone:.3f}, so the "
                f"pooled {pooled:.3f} may reflect the {name} and not the label. "
                f"Within one {name} the {measure.title} is {within}."
            )
    if unlike:
        found.append(
            f"{unlike:,} of the {results.slides:,} slides are unlike the training slides. The "
            "threshold and the calibration may not carry over to them."
        )
    if trained_region not in (None, results.region):
        found.append(
            f"The model was trained on the region {trained_region!r}, and these slides were "
            f"scored under the rule {results.region!r}."
        )
    return found
