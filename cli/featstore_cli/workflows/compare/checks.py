"""What is checked before an experiment starts, so that it does not fail or leak hours later."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from featstore.errors import FeatstoreError, SettingsError
from featstore.patient_ids import patient_digest
from featstore.pixels.inputs import gather
from featstore.pixels.settings import check_overlap
from featstore.pretrain.sources import Source, excluded_by, open_sources
from featstore.store.records import Pretraining
from featstore.text import some
from featstore_cli.workflows.compare.plan import CohortPlan, Plan
from featstore_heads.labels.rows import label_rows


@dataclass(frozen=True)
class CohortSlides:
    """A cohort's slides that open, the ids of those with a label, and all known patients."""

    sources: dict[str, Source]
    labelled: list[str]
    patients: dict[str, str]


def check_cohort(name: str, cohort: CohortPlan, log: Callable[[str], None]) -> CohortSlides:
    check_overlap(cohort.overlap)
    if cohort.annotations and cohort.region is None:
        raise SettingsError(f"The cohort {name} has annotations. Give it a region to train on.")
    found, errors = open_sources(gather(**cohort.where(), annotations=cohort.annotations))
    if not found:
        raise FeatstoreError(f"No slide of the cohort {name} opens. {some(errors.values(), 1)}")
    sources = {source.id: source for source in found}
    recorded = {source.id: source.patient for source in found if source.patient}
    rows = label_rows(sources, cohort.label_source, recorded)
    matched = cohort.kind.read(rows)
    log(f"{name}: {matched.summary()}")
    unknown = [slide for slide, own in matched.slides.items() if not own.patient]
    if unknown and cohort.split_by == "patient":
        raise FeatstoreError(
            f"In the cohort {name}, no patient is known for {some(unknown)}. Give it a "
            'patient_column or a slide_table, or split_by = "slide" if no two share a patient.'
        )
    return CohortSlides(sources, list(matched.slides), rows.patients)


def require_unseen(
    plan: Plan, checked: Mapping[str, CohortSlides], earlier: list[Pretraining]
) -> None:
    """Refuse to pretrain on a test slide or its patient. `earlier` describes starting weights."""
    files = {fingerprint for record in earlier for fingerprint in record.fingerprints}
    people = {patient for record in earlier for patient in record.patients}
    if plan.pretrain and plan.pretrained:
        sources, _ = open_sources(gather(**plan.pretrain.where()))
        excluded = excluded_by(plan.pretrain.exclude, sources)
        used = [source for source in sources if source.id not in excluded]
        files |= {source.fingerprint for source in used}
        people |= {patient_digest(source.patient) for source in used if source.patient}
    for cohort in checked.values():
        known = cohort.patients.items()
        people |= {patient_digest(p) for s, p in known if cohort.sources[s].fingerprint in files}
    for name, cohort in checked.items():
        seen = [
            slide
            for slide in cohort.labelled
            if cohort.sources[slide].fingerprint in files
            or (slide in cohort.patients and patient_digest(cohort.patients[slide]) in people)
        ]
        if seen:
            raise FeatstoreError(
                f"Pretraining sees {len(seen):,} test slide(s) of the cohort {name}, or their "
                f"patients ({some(sorted(seen), 3)}). Name them in a table under exclude in "
                "[pretrain], or set allow_overlap = true to go on with a caution. Nothing was done."
            )
