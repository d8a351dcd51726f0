"""Whether a self-trained encoder saw a slide or its patient."""

from collections.abc import Callable

from featstore.patient_ids import patient_digest
from featstore.store.records import Header, SlideRecord


def seen_in_pretraining(header: Header) -> Callable[[SlideRecord, str | None], bool]:
    """Tells whether the store's self-trained encoders saw a slide, or the patient given with it."""
    slides = {seen for record in header.pretraining.values() for seen in record.fingerprints}
    people = {seen for record in header.pretraining.values() for seen in record.patients}

    def was_seen(record: SlideRecord, patient: str | None) -> bool:
        known = bool(people and patient and patient_digest(patient) in people)
        return record.pretrained or record.fingerprint in slides or known

    return was_seen
