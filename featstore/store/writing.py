"""The order of writes that keeps a slide whole or absent, wherever a job dies."""

from collections.abc import Mapping, Sequence

from featstore.errors import StoreError
from featstore.storage.files import METADATA, Files
from featstore.store import documents
from featstore.store.layout import OUTLINES, PENDING, slide_key
from featstore.store.records import Failure, Outline, Outlines, SlideRecord

ERASING = b"erasing"


def commit(
    files: Files,
    record: SlideRecord,
    array_files: Mapping[str, bytes | memoryview],
    outlines: Sequence[Outline],
) -> None:
    key = slide_key(record.id)
    folder = f"slides/{key}"
    if files.exists(f"{folder}/{METADATA}"):
        raise StoreError(f"{files.name} already has slide {record.id}. Use another id or store.")
    files.replace(f"{folder}/{PENDING}", b"")
    erase_arrays(files, key)  # what a killed job left
    files.write({f"{folder}/{name}": data for name, data in array_files.items()})
    if outlines:
        set_outlines(files, record, outlines)
    files.create(f"{folder}/{METADATA}", documents.encode(record))
    files.delete(f"{folder}/{PENDING}")
    files.delete(f"failures/{key}")


def discard(files: Files, slide_id: str) -> None:
    key = slide_key(slide_id)
    files.replace(f"slides/{key}/{PENDING}", b"")
    files.delete(f"slides/{key}/{METADATA}")


def extend(
    files: Files, record: SlideRecord, array_files: Mapping[str, bytes | memoryview]
) -> None:
    """The new arrays count from the moment when the record is replaced."""
    folder = f"slides/{slide_key(record.id)}"
    for name in {path.partition("/")[0] for path in array_files}:
        files.delete(f"{folder}/{name}")  # damaged, or left by a killed job
    files.write({f"{folder}/{name}": data for name, data in array_files.items()})
    files.replace(f"{folder}/{METADATA}", documents.encode(record))


def erase(files: Files, key: str, *, keep_marker: bool = False) -> None:
    """Delete all of a claimed slide. Its marker goes last, and tells `is_half_erased` of a kill.

    A slide that a pack lists keeps its marker, without which it would count as lost.
    """
    folder = f"slides/{key}"
    files.replace(f"{folder}/{PENDING}", ERASING)
    for path in (f"{folder}/{METADATA}", f"outlines/{key}", f"failures/{key}"):
        files.delete(path)
    erase_arrays(files, key)
    if not keep_marker:
        files.delete(folder)


def erase_arrays(files: Files, key: str) -> None:
    """Of a claimed slide that has a marker and no record."""
    for name in set(files.children(f"slides/{key}")) - {PENDING}:
        files.delete(f"slides/{key}/{name}")


def is_half_erased(files: Files, key: str) -> bool:
    folder = f"slides/{key}"
    return files.read(f"{folder}/{PENDING}") == ERASING or not files.children(folder)


def note_failure(files: Files, slide_id: str, reason: str) -> None:
    key = slide_key(slide_id)
    if not files.exists(f"slides/{key}/{METADATA}"):
        failure = documents.encode(Failure(id=slide_id, reason=reason))
        files.replace(f"failures/{key}/{METADATA}", failure)


def set_outlines(files: Files, record: SlideRecord, outlines: Sequence[Outline]) -> None:
    sampling = record.sampling
    if sampling and sampling.regions not in (None, documents.outlines_digest(outlines)):
        raise StoreError(
            f"Slide {record.id} in {files.name} was extracted with --regions-only, so it has no "
            "rows for other outlines. Extract it into a new store with the new outlines."
        )
    for path, data in outline_files(record, outlines).items():
        files.replace(path, data)


def outline_files(record: SlideRecord, outlines: Sequence[Outline]) -> dict[str, bytes]:
    """Two files, so that the loss of the first cannot pass for "never annotated"."""
    folder = f"outlines/{slide_key(record.id)}"
    document = documents.encode(Outlines(fingerprint=record.fingerprint, outlines=[*outlines]))
    return {f"{folder}/{OUTLINES}": document, f"{folder}/{METADATA}": documents.encode()}
