"""How patient ids are compared, within one origin and between several."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from featstore.text import normalise

_PSEUDONYM = re.compile(r"(p-[0-9a-f]{12})(-[0-9]+)?")


_TCGA = re.compile(r"TCGA-(?P<site>[A-Z0-9]{2})-[A-Z0-9]{4}(?![A-Z0-9])", re.IGNORECASE)


class Barcode(NamedTuple):
    """What a TCGA barcode tells: the patient, and the hospital (tissue source site)."""

    patient: str
    site: str


def tcga_barcode(text: str) -> Barcode | None:
    """The barcode that `text` starts with, if any."""
    found = _TCGA.match(text)
    return Barcode(found[0].upper(), found["site"].upper()) if found else None


def patient_key(text: str) -> str:
    """The form in which patient ids are compared. A TCGA barcode counts up to the patient."""
    barcode = tcga_barcode(text.strip())
    return normalise(barcode.patient if barcode else text)


def patient_digest(text: str) -> str:
    """Recognises a patient's id without spelling it out. Whoever can guess the id can test it."""
    return hashlib.sha256(patient_key(text).encode()).hexdigest()[:32]


def pseudonym_stem(patient: str) -> str | None:
    """Of a pseudonym of `pack`, the part that it shares with the same id under other origins."""
    found = _PSEUDONYM.fullmatch(normalise(patient))
    return found[1] if found else None


def is_universal(patient: str) -> bool:
    """Whether the id means one person in every lab: a TCGA barcode, or a pseudonym of `pack`."""
    return bool(tcga_barcode(patient.strip()) or pseudonym_stem(patient))


def shared_patients(patients: Mapping[str, str], origins: Mapping[str, str]) -> list[str]:
    """The slides whose patient id is also used under another origin."""
    labs = defaultdict(set)
    for slide, patient in patients.items() if origins else ():
        if not is_universal(patient):
            labs[patient_key(patient)].add(normalise(origins.get(slide, "")))
    return [slide for slide, patient in patients.items() if len(labs[patient_key(patient)]) > 1]


def told_apart(patients: Mapping[str, str], origins: Mapping[str, str]) -> dict[str, str]:
    """Each slide's patient, as `origin/id` where the id alone may mean several people."""
    shared = (slide for slide in shared_patients(patients, origins) if slide in origins)
    return {**patients, **{slide: f"{origins[slide]}/{patients[slide]}" for slide in shared}}


def own_id(patient: str, origin: str | None) -> str:
    """The patient's id in their own lab: without the origin that `told_apart` may have added."""
    prefix = f"{origin}/"
    added = origin and normalise(patient[: len(prefix)]) == normalise(prefix)
    return patient[len(prefix) :] if added else patient
