"""How patient ids are compared, and how an encoder's record names them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from featstore.store.records import Header, SlideRecord
from featstore.tables.slide_ids import tcga_barcode
from featstore.text import normalise

_PSEUDONYM = re.compile(r"p-[0-9a-f]{12}")


def patient_key(text: str) -> str:
    """The form in which patient ids are compared. A TCGA barcode counts up to the patient."""
    barcode = tcga_barcode(text.strip())
    return normalise(barcode.patient if barcode else text)


def patient_digest(text: str) -> str:
    """Recognises a patient's id without spelling it out. Whoever can guess the id can test it."""
    return hashlib.sha256(patient_key(text).encode()).hexdigest()[:32]


def is_universal(patient: str) -> bool:
    """Whether the id means one person in every lab: a TCGA barcode, or a pseudonym of `pack`."""
    return bool(tcga_barcode(patient.strip()) or _PSEUDONYM.fullmatch(normalise(patient)))


def shared_patients(patients: Mapping[str, str], origins: Mapping[str, str]) -> list[str]:
    """The slides whose patient id is also used under another origin, for another person."""
    labs = defaultdict(set)
    for slide, patient in patients.items() if origins else ():
        if not is_universal(patient):
            labs[patient_key(patient)].add(normalise(origins.get(slide, "")))
    return [slide for slide, patient in patients.items() if len(labs[patient_key(patient)]) > 1]


def told_apart(patients: Mapping[str, str], origins: Mapping[str, str]) -> dict[str, str]:
    """Each slide's patient, as `origin/id` where the id alone would stand for several people."""
    shared = (slide for slide in shared_patients(patients, origins) if slide in origins)
    return {**patients, **{slide: f"{origins[slide]}/{patients[slide]}" for slide in shared}}


def own_id(patient: str, origin: str | None) -> str:
    """The patient's id in their own lab: without the origin that `told_apart` may have added."""
    prefix = f"{origin}/"
    added = origin and normalise(patient[: len(prefix)]) == normalise(prefix)
    return patient[len(prefix) :] if added else patient


def seen_in_pretraining(header: Header) -> Callable[[SlideRecord, str | None], bool]:
    """Tells whether the store's self-trained encoders saw a slide, or the patient given with it."""
    slides = {seen for record in header.pretraining.values() for seen in record.fingerprints}
    people = {seen for record in header.pretraining.values() for seen in record.patients}

    def was_seen(record: SlideRecord, patient: str | None) -> bool:
        known = bool(people and patient and patient_digest(patient) in people)
        return record.pretrained or record.fingerprint in slides or known

    return was_seen
