"""`rename`: another id for a slide, without extracting it again."""

from collections.abc import Iterator

from featstore.edit.packed import relist
from featstore.errors import SettingsError, StoreError, UnknownNameError
from featstore.store import Store, StoreLike, documents, writing
from featstore.store.creation import editing_header, writable_store
from featstore.store.layout import RENAMED, renaming_file, slide_key
from featstore.store.records import Renaming


def rename(store: StoreLike, old: str, new: str) -> None:
    """Give a slide another id. `extract` then knows its file under either.

    The slide is there under one of the two at every moment. After a kill, the same call finishes.

    Parameters
    ----------
    store
        A folder, an s3:// URL or an open store.
    old
        The slide's id, exactly.
    new
        An id that the store does not have.
    """
    opened, old_key, new_key = writable_store(store), slide_key(old), slide_key(new)
    files = opened.files
    if old == new:
        raise SettingsError(f"The old and the new id are both {old}. Give another new one.")
    with opened.claim(old), opened.claim(new, wait=False) as free:
        if not free:
            raise StoreError(f"Slide {new} of {opened.name} is in use. Choose another id.")
        record, done = opened.record(old), opened.renaming(old)
        if not (done and done.id == new and (not record or record.fingerprint == done.fingerprint)):
            _copy(opened, old, new)
        renaming = files.read(renaming_file(old)) or b""
        with editing_header(opened):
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
    # After two ids are swapped, each one's note still leads the other slide's file to its id.
    earlier = store.renaming(new)
    if earlier is None or earlier.fingerprint == record.fingerprint:
        store.files.delete(renaming_file(new))
    store.files.delete(f"outlines/{slide_key(new)}")
    renaming = Renaming(id=new, fingerprint=record.fingerprint)
    with editing_header(store):
        store.files.replace(renaming_file(old), documents.encode(renaming))
    writing.commit(store.files, record, arrays, outlines)
