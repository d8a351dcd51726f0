"""The digests that stay of removed slides and patients, so that no job brings them back."""

import hashlib
from collections.abc import Iterable

from featstore.errors import WithdrawnError
from featstore.patient_ids import is_universal, patient_key, tcga_barcode
from featstore.storage.files import Files
from featstore.store.layout import REMOVED, slide_key
from featstore.store.records import CENTERS, SlideRecord
from featstore.text import normalise


def of_file(fingerprint: str) -> str:
    return _path("file", fingerprint)


def of_patient(patient: str, origin: str | None) -> str:
    lab = "" if is_universal(patient) else normalise(origin or "")
    return _path("patient", lab, patient_key(patient))


def of_typed_patient(name: str) -> str:
    """Lets `remove` run again. A plain id also bars slides that state no origin."""
    return of_patient(name, "as typed")


def of_id(slide_id: str) -> str:
    """Bars nothing, since the id may be given to another slide. It lets `remove` run again."""
    return _path("id", slide_key(slide_id))


def of_unread(slide_id: str) -> str:
    """For a slide that failed or is damaged, whose file is not known."""
    return _path("unread", slide_key(slide_id))


def of_slide(record: SlideRecord) -> list[str]:
    """Its file, and each set's features, which a pseudonymized copy has too."""
    features = (_path("rows", record.arrays[name].checksum) for name in record.sets)
    return [of_file(record.fingerprint), *features]


def of_locations(record: SlideRecord) -> list[str]:
    """Its id and centres, by which `merge` knows another encoder's vectors of the slide."""
    centers = record.arrays.get(CENTERS)
    return [_path("locations", slide_key(record.id), centers.checksum)] if centers else []


def keep(files: Files, paths: Iterable[str]) -> None:
    for path in paths:
        files.replace(path, b"")


def barring(slide_id: str, fingerprint: str, patient: str | None, origin: str | None) -> list[str]:
    """The withdrawals that would keep a slide out, as far as is known before it is encoded."""
    barcode = tcga_barcode(slide_id)
    patients = filter(None, [patient, barcode and barcode.patient])
    own = [of_file(fingerprint), of_unread(slide_id), *(of_patient(p, origin) for p in patients)]
    return [*own, of_typed_patient(patient)] if patient and not origin else own


def admit(files: Files, slide_id: str, withdrawals: Iterable[str], *, restore: bool) -> None:
    """Refuse a slide if the store has one of these withdrawals, or with `restore` lift them."""
    for path in filter(files.exists, withdrawals):
        if not restore:
            raise WithdrawnError(
                f"Slide {slide_id} or its patient was removed from {files.name}, so it is left "
                "out. Give --restore to bring it back."
            )
        files.delete(path)


def _path(*parts: str) -> str:
    text = "\0".join(parts).encode(errors="backslashreplace")
    return f"{REMOVED}/{hashlib.sha256(text).hexdigest()[:32]}"
