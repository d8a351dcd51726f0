"""Labels, patients and sites for slides, from a lab's tables. docs/tables.md gives the rules."""

from featstore.patient_ids import patient_key
from featstore_heads.labels.cohort import Cohort, LabelledSlide
from featstore_heads.labels.matching import match_labels, match_patients
from featstore_heads.labels.source import LabelSource

__all__ = [
    "Cohort",
    "LabelSource",
    "LabelledSlide",
    "match_labels",
    "match_patients",
    "patient_key",
]
