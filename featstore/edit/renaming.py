"""`rename`: another id for a slide, without extracting it again."""

from collections.abc import Iterator

from featstore.edit.packed import relist
from featstore.errors import StoreError, UnknownNameError
from featstore.storage.places import Location
from featstore.store import Store, documents, writing
from featstore.store.creation import writable_store
from featstore.store.layout import RENAMED, renaming_file, slide_key
from featstore.store.records import Renaming


def rename(store: Location, old: str, new: str) -> None:
    """Give a slide another id. `extract` then knows its file under either.

    The slide is there under one of the two at every moment. After a kill, the same call finishes.

    Parameters
    ----------
    store
        A folder or an s3:// URL.
    old
        The slide's id, exactly.
    new
        An id that the store does not have.
    """
    opened, old_key, new_key = writable_store(store), slide_key(old), slide_key(new)
    files = opened.files
    with opened.claim(old), opened.claim(new, wait=False) as free:
        if not free:
            raise StoreError(f"Slide {new} of {opened.name} is in use. Choose another id.")
        record, done = opened.record(old), opened.renaming(old)
        if not (done and done.id == new and (not record or record.fingerprint == done.fingerprint)):
            _copy(opened, old, new)
        renaming = files.read(renaming_file(old)) or b""
        for path, earlier in renamings(opened):
            if earlier.id == old:
                files.replace(path, renaming)
        if opened.header.pack:
            relist(opened, {old: new})
        writing.erase(files, old_key)
        files.delete(f"failures/{new_key}")


def renamings(store: Store) -> Iterator[tuple[str, Renaming]]:
    for name in store.files.children(RENAMED):
        if data := store.files.read(path := f"{RENAMED}/{name}"):
            yield path, documents.decode(data, Renaming, path)


def _copy(store: Store, old: str, new: str) -> None:
    if store.record(old) is None:
        raise UnknownNameError(
            f"{store.name} has no slide {old!r}; see `featstore info --json`. "
            "To correct a patient's id, run `extract` with a --manifest that has the right one."
        )
    if store.record(new) is not None:
        raise StoreError(
            f"{store.name} already has a slide {new}. Remove it, or choose another id."
        )
    slide = store[old]
    record = slide.record.with_only(store.space.sets).model_copy(update={"id": new})
    arrays, outlines = dict(slide.array_files(record.arrays)), slide.outlines
    store.files.delete(renaming_file(new))
    store.files.delete(f"outlines/{slide_key(new)}")
    renaming = Renaming(id=new, fingerprint=record.fingerprint)
    store.files.replace(renaming_file(old), documents.encode(renaming))
    writing.commit(store.files, record, arrays, outlines)
