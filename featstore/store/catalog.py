"""A store's documents: its header, and which slides it has."""

from contextlib import suppress

from featstore.errors import DamagedStoreError, StoreError
from featstore.storage.files import MANIFEST, METADATA, Files
from featstore.store import documents, limits
from featstore.store.layout import PENDING, RENAMED, key_label, renaming_file, slide_key
from featstore.store.records import Failure, Header, Pack, Renaming, SlideRecord
from featstore.store.slide import damaged


class Catalog:
    """The records of a store. No array is read here."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._records: dict[str, SlideRecord] = {}
        self._header_data: bytes | None = b""
        self.refresh()

    def refresh(self) -> None:
        """Read the header again, which `extract --add`, `remove` and `rename` may have changed."""
        files = self._files
        if (data := files.read(METADATA)) == self._header_data and data:
            return
        if data is None and files.exists(MANIFEST):
            raise StoreError(f"{files.name} is a model, and a store is needed here.")
        if data is None:
            raise StoreError(
                f"There is no store at {files.name}: "
                f"{'it has no ' + METADATA if files.children() else 'it is empty or missing'}. "
                "Give the folder that `featstore extract --store` wrote."
            )
        try:
            self.header = documents.decode(data, Header, f"{files.name}/{METADATA}")
            if fault := limits.header_fault(self.header):
                raise DamagedStoreError(f"{files.name}/{METADATA} {fault}")
        except DamagedStoreError as error:
            raise DamagedStoreError(
                f"{error}. The store is damaged, or featstore did not write it. "
                "Check the path, or copy the store again from its source."
            ) from error
        self._header_data, self._records = data, {}
        self._pack = pack = self.header.pack or Pack(slides=[], outlined=[])
        self._packed = {slide_key(slide) for slide in pack.slides if slide.strip()}
        self._outlined = set(pack.outlined)

    def record(self, slide_id: str) -> SlideRecord | None:
        """A slide's record, or `None` if the slide is not finished."""
        return self._record(slide_key(slide_id))

    def record_at(self, key: str) -> SlideRecord | None:
        """The record in a slide's folder, read afresh."""
        self._records.pop(key, None)
        return self._record(key)

    def records(self, damage: dict[str, str] | None = None) -> list[SlideRecord]:
        """All finished slides, empty ones too, sorted by id.

        A damaged record raises, unless `damage` is given to collect the reasons by slide.
        """
        self.refresh()
        found = []
        keys = sorted({*self._files.children("slides"), *self._packed} - {METADATA})
        # A slide may have been removed since it was read, or have gained the sets that it lacked.
        sets, listed = self.header.space.sets.keys(), set(keys)
        self._records = {
            key: record
            for key, record in [*self._records.items()]
            if key in listed and (sets <= record.arrays.keys() or record.status == "empty")
        }
        unread = [key for key in keys if key not in self._records]
        fetched: dict[str, bytes | None] = {}
        with suppress(DamagedStoreError):  # the slide at fault is named below
            data = self._files.read_many([f"slides/{key}/{METADATA}" for key in unread])
            fetched.update(zip(unread, data, strict=True))
        for key in keys:
            try:
                if record := self._record(key, fetched.get(key)):
                    found.append(record)
            except DamagedStoreError as error:
                if damage is None:
                    raise
                damage[key_label(key)] = str(error)
        # A `rename` commits the new id before it deletes the old one.
        if renamed := {f"{RENAMED}/{name}" for name in self._files.children(RENAMED)}:
            old = {r.id for r in found if renaming_file(r.id) in renamed and self._moved(r)}
            found = [record for record in found if record.id not in old]
        return sorted(found, key=lambda record: record.id)

    def renaming(self, old_id: str) -> Renaming | None:
        """What `rename` made of the slide that had this id, if that slide is still there."""
        path = renaming_file(old_id)
        if (data := self._files.read(path)) is None:
            return None
        renaming = documents.decode(data, Renaming, path)
        self.forget(renaming.id)
        record = self.record(renaming.id)
        return renaming if record and record.fingerprint == renaming.fingerprint else None

    def _moved(self, record: SlideRecord) -> bool:
        renaming = self.renaming(record.id)
        return renaming is not None and renaming.fingerprint == record.fingerprint

    def failures(self) -> dict[str, str]:
        """The slides whose last extraction failed, with the reasons."""
        reasons = {}
        for key in self._files.children("failures"):
            data = self._files.read(f"failures/{key}/{METADATA}")
            if data is None or self._files.exists(f"slides/{key}/{METADATA}"):
                continue
            try:
                failure = documents.decode(data, Failure, key)
            except DamagedStoreError:
                failure = Failure(id=key_label(key), reason="The reason can no longer be read.")
            reasons[failure.id] = failure.reason
        return reasons

    @property
    def attachments(self) -> list[str]:
        """The files that `pack` added: a label table, and encoders."""
        return list(self._pack.files)

    def read(self, name: str) -> bytes:
        """One of `attachments`."""
        data = self._files.read(name) if name in self._pack.files else None
        known = self._pack.files.get(name), self._pack.replaced.get(name)
        if data is None or documents.checksum(data) not in known:
            raise DamagedStoreError(
                f"{name} in {self._files.name} is missing or altered. Copy it again from its "
                "source, and make any changes of your own in a copy of that file."
            )
        return data

    def forget(self, slide_id: str) -> None:
        """Read this slide's record again when it is next asked for."""
        self._records.pop(slide_key(slide_id), None)

    def _record(self, key: str, data: bytes | None = None) -> SlideRecord | None:
        if known := self._records.get(key):
            return known
        try:
            record = self._read_record(key, data)
        except DamagedStoreError as error:
            raise damaged(self._files, key_label(key), error) from error
        if record is not None:
            self._records[key] = record
        return record

    def _read_record(self, key: str, data: bytes | None) -> SlideRecord | None:
        folder = f"slides/{key}"
        path = f"{folder}/{METADATA}"
        data = data or self._files.read(path)
        if data is None:
            # A writer makes the marker first and removes it last, so look in that order.
            begun = self._files.children(folder) or key in self._packed
            if not begun or self._files.exists(f"{folder}/{PENDING}"):
                return None
            if (data := self._files.read(path)) is None:
                raise DamagedStoreError(f"{path} is missing")
        record = documents.decode(data, SlideRecord, path)
        if not record.id.strip() or slide_key(record.id) != key:
            raise DamagedStoreError(f"{path} belongs to slide {record.id!r}")
        return record
