"""How patient ids are compared, and how an encoder's record names them."""

import hashlib

from featstore.store.names import fold, tcga_barcode


def patient_key(text: str) -> str:
    """The form in which patient ids are compared. A TCGA barcode counts up to the patient."""
    barcode = tcga_barcode(text.strip())
    return fold(barcode.patient if barcode else text)


def patient_digest(text: str) -> str:
    """Recognises a patient's id without spelling it out. Whoever can guess the id can test it."""
    return hashlib.sha256(patient_key(text).encode()).hexdigest()[:32]
