"""Opening, creating and adding to a store."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from featstore.errors import DamagedStoreError, SettingsError, StoreError, UnknownNameError
from featstore.store import arrays, documents, vectors
from featstore.store.files import Files
from featstore.store.folder import Folder
from featstore.store.layout import GROUPS, METADATA, OUTLINES, PENDING, key_label, slide_key
from featstore.store.records import Failure, Header, Outline, Outlines, Pretraining, SlideRecord
from featstore.store.slide import StoredSlide, damaged
from featstore.store.space import FeatureSpace, ScaleSpace, ordered_scales, scale_mpp, scale_name


class Store:
    """Slides that share one feature space. Every listing is fresh, so a store may grow in use."""

    def __init__(self, files: Files) -> None:
        data = files.read(METADATA)
        if data is None:
            raise StoreError(
                f"There is no store at {files.name}: "
                f"{'it has no ' + METADATA if files.children() else 'it is empty or missing'}. "
                "Give the folder that `featstore extract --store` wrote."
            )
        try:
            self.header = documents.decode(data, Header, f"{files.name}/{METADATA}")
        except DamagedStoreError as error:
            raise DamagedStoreError(
                f"{error}. The store is damaged, or featstore did not write it. "
                "Check the path, or copy the store again from its source."
            ) from error
        self._files = files
        self._records: dict[str, SlideRecord] = {}  # only a repair changes a record

    def __repr__(self) -> str:
        return f"<Store {self.name!r}: {', '.join(self.scales)}>"

    def reopened(self) -> "Store":
        """The same store, with nothing remembered from earlier reads."""
        return Store(self._files)

    @property
    def name(self) -> str:
        """The store's location, as it was given."""
        return self._files.name

    @property
    def location(self) -> str:
        """The store's absolute path or URL."""
        return self._files.location

    @property
    def space(self) -> FeatureSpace:
        return self.header.space

    @property
    def scales(self) -> list[str]:
        """From the coarsest to the finest."""
        return ordered_scales(self.space.scales)

    @property
    def probe(self) -> dict[str, np.ndarray]:
        """Per scale, float32 embeddings of the probe images. Empty for vectors made elsewhere."""
        return {
            scale: arrays.read(self._files, f"probe/{scale}", record)
            for scale, record in self.header.probe.items()
        }

    @property
    def slide_ids(self) -> list[str]:
        """The finished slides that have rows, sorted."""
        return [record.id for record in self.records() if record.rows]

    def __len__(self) -> int:
        return len(self.slide_ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self.slide_ids)

    def __contains__(self, slide_id: str) -> bool:
        return (record := self.record(slide_id)) is not None and record.rows > 0

    def __getitem__(self, slide_id: str) -> StoredSlide:
        record = self.record(slide_id)
        if record is None:
            raise UnknownNameError(f"{self.name} has no slide {slide_id!r}; see its `slide_ids`.")
        return StoredSlide(self._files, self.space, record)

    def require_space(self, space: FeatureSpace, whose: str) -> None:
        """Refuse to take rows of another feature space."""
        advice = "Use the settings that the store was made with, or write to a new store."
        self.space.require_same(space, names=(self.name, whose), advice=advice)

    def record(self, slide_id: str) -> SlideRecord | None:
        """A slide's record, or `None` if the slide is not finished."""
        return self._record(slide_key(slide_id))

    def records(self, damage: dict[str, str] | None = None) -> list[SlideRecord]:
        """All finished slides, empty ones too, sorted by id.

        A damaged record raises, unless `damage` is given to collect the reasons by slide.
        """
        found = []
        keys = [key for key in self._files.children("slides") if key != METADATA]
        unread = [key for key in keys if key not in self._records]
        data = self._files.read_many([f"slides/{key}/{METADATA}" for key in unread])
        fetched = dict(zip(unread, data, strict=True))
        for key in keys:
            try:
                if record := self._record(key, fetched.get(key)):
                    found.append(record)
            except DamagedStoreError as error:
                if damage is None:
                    raise
                damage[key_label(key)] = str(error)
        return sorted(found, key=lambda record: record.id)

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

    def add_slide(
        self,
        slide_id: str,
        *,
        centers: ArrayLike,
        mpp: float,
        features: Mapping[str, ArrayLike],
        patient: str | None = None,
        origin: str | None = None,
        fingerprint: str | None = None,
    ) -> StoredSlide:
        """Add vectors made elsewhere: (N, 2) centres in level-0 pixels, and (N, D) per scale.

        `mpp` is level 0's µm/px. The fingerprint defaults to a checksum of the vectors.
        """
        if self.space.pixel_rule is not None:
            raise StoreError(
                f"{self.name} holds features that `featstore extract` computed, and other vectors "
                "cannot be mixed in. Make a store for them with `create_store`."
            )
        record, values = vectors.checked_slide(
            slide_id, self.space, centers, mpp, features, patient, origin, fingerprint
        )
        with self.claim(slide_id):
            self.commit(record, values)
        return self[slide_id]

    def claim(self, slide_id: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        """The sole right to write a slide. Without `wait`, yields false if a live job has it."""
        key = slide_key(slide_id)
        return self._files.lock(f"claims/{key}.lock", wait=wait, until=f"slides/{key}/{METADATA}")

    def commit(self, record: SlideRecord, values: Mapping[str, np.ndarray]) -> None:
        """Write a claimed slide's arrays, then its record, which makes the slide exist."""
        key = slide_key(record.id)
        folder = f"slides/{key}"
        if self._files.exists(f"{folder}/{METADATA}"):
            raise StoreError(f"{self.name} already has slide {record.id}. Use another id or store.")
        described = {name: arrays.describe(array) for name, array in values.items()}
        self._files.replace(f"{folder}/{PENDING}", b"")
        for name in set(self._files.children(folder)) - {PENDING}:
            self._files.delete(f"{folder}/{name}")  # what a killed job left
        _write_arrays(self._files, folder, values)
        complete = record.model_copy(update={"arrays": described})
        self._files.create(f"{folder}/{METADATA}", documents.encode(complete))
        self._files.delete(f"{folder}/{PENDING}")
        self._files.delete(f"failures/{key}")

    def discard(self, slide_id: str) -> None:
        """Make a claimed slide absent, so that it can be written again. Its outlines stay."""
        key = slide_key(slide_id)
        self._files.replace(f"slides/{key}/{PENDING}", b"")
        self._files.delete(f"slides/{key}/{METADATA}")
        self.forget(slide_id)

    def note_failure(self, slide_id: str, reason: str) -> None:
        """Keep the reason for `info`. It must hold no path, since stores are shared."""
        key = slide_key(slide_id)
        if not self._files.exists(f"slides/{key}/{METADATA}"):
            failure = documents.encode(Failure(id=slide_id, reason=reason))
            self._files.replace(f"failures/{key}/{METADATA}", failure)

    def set_outlines(self, slide_id: str, outlines: Sequence[Outline]) -> None:
        """Replace all outlines of a finished slide."""
        record = self[slide_id].record
        sampling = record.sampling
        if sampling and sampling.regions not in (None, documents.outlines_digest(outlines)):
            raise StoreError(
                f"Slide {slide_id} in {self.name} was extracted with --regions-only, so it has no "
                "rows for other outlines. Extract it into a new store with the new outlines."
            )
        folder = f"outlines/{slide_key(slide_id)}"
        document = documents.encode(Outlines(fingerprint=record.fingerprint, outlines=[*outlines]))
        self._files.replace(f"{folder}/{OUTLINES}", document)
        # A second file, so that the loss of the first cannot pass for "never annotated".
        self._files.replace(f"{folder}/{METADATA}", documents.encode())

    def forget(self, slide_id: str) -> None:
        """Read this slide's record again when it is next asked for."""
        self._records.pop(slide_key(slide_id), None)

    def _record(self, key: str, data: bytes | None = None) -> SlideRecord | None:
        if key in self._records:
            return self._records[key]
        folder = f"slides/{key}"
        path = f"{folder}/{METADATA}"
        data = data or self._files.read(path)
        if data is None:
            # A writer makes the marker first and removes it last, so look in that order.
            if not self._files.children(folder) or self._files.exists(f"{folder}/{PENDING}"):
                return None
            if (data := self._files.read(path)) is None:
                raise damaged(self._files, key_label(key), f"{path} is missing")
        try:
            record = documents.decode(data, SlideRecord, path)
        except DamagedStoreError as error:
            raise damaged(self._files, key_label(key), error) from error
        if slide_key(record.id) != key:
            raise damaged(self._files, key_label(key), f"{path} belongs to slide {record.id}")
        self._records[key] = record
        return record


StoreLike = Store | str | os.PathLike[str]


def open_store(location: StoreLike) -> Store:
    """Open the store in a folder or at an s3:// URL. An open store is returned as it is."""
    return location if isinstance(location, Store) else Store(_files_at(location))


def find_store(location: str | os.PathLike[str]) -> Store | None:
    """Like `open_store`, but `None` where no store has been made yet."""
    files = _files_at(location)
    return Store(files) if files.exists(METADATA) else None


def create_store(
    location: str | os.PathLike[str], *, encoder: str, dims: Mapping[str, int], patch_px: int = 224
) -> Store:
    """Make a store for vectors made elsewhere, or open it if it exists with these settings.

    `encoder` names the model, and stands for it when feature spaces are compared. `dims` gives the
    width of the vectors at each scale, such as `{"10x": 2048}`.
    """
    try:
        scales = {
            name: ScaleSpace(mpp=scale_mpp(name), patch_px=patch_px, dim=dim, encoder=encoder)
            for name, dim in ((scale_name(scale), dim) for scale, dim in dims.items())
        }
        space = FeatureSpace(scales=scales)
    except ValidationError as error:
        raise SettingsError(
            "A store needs an encoder's name, a patch size and a positive width for one or more "
            f'scales, as in dims={{"10x": 2048}}; got {encoder!r}, {patch_px!r} and {dims!r}.'
        ) from error
    return ensure_store(location, space, probe={}, pretraining={})


def ensure_store(
    location: str | os.PathLike[str],
    space: FeatureSpace,
    probe: Mapping[str, np.ndarray],
    pretraining: Mapping[str, Pretraining],
) -> Store:
    """The store at `location`, made if it is not there, and refused if its space is another."""
    files = _files_at(location)
    if not files.exists(METADATA):
        described = {scale: arrays.describe(values) for scale, values in probe.items()}
        _initialise(files, Header(space=space, probe=described, pretraining={**pretraining}), probe)
    store = Store(files)
    store.require_space(space, "this run")
    return store


def _initialise(files: Files, header: Header, probe: Mapping[str, np.ndarray]) -> None:
    top = files.children()
    foreign = [name for name in top if name not in GROUPS]
    # A job that is making the store has made `claims` first, and has no slides yet.
    foreign += [name for name in files.children("slides") if name != METADATA]
    foreign += [] if "claims" in top else top
    if foreign and not files.exists(METADATA):  # unless another job has just made the store
        raise StoreError(
            f"{files.name} holds other files ({min(foreign)}) and is not a store, or has lost its "
            f"{METADATA}. Give a new or empty folder."
        )
    with files.lock("claims/.store.lock", wait=True, until=METADATA):
        if files.exists(METADATA):
            return
        files.delete("probe")  # what a killed job left
        files.write({f"{group}/{METADATA}": documents.encode() for group in GROUPS})
        _write_arrays(files, "probe", probe)
        files.create(METADATA, documents.encode(header))


def _write_arrays(files: Files, folder: str, values: Mapping[str, np.ndarray]) -> None:
    parts = ((name, arrays.to_files(array)) for name, array in values.items())
    files.write(
        {f"{folder}/{name}/{p}": data for name, array in parts for p, data in array.items()}
    )


def _files_at(location: str | os.PathLike[str]) -> Files:
    if str(location).startswith("s3://"):
        from featstore.store.bucket import Bucket

        return Bucket(str(location))
    path = Path(location).expanduser()
    # pathlib turns s3://bucket into s3:/bucket, which must not become a local folder.
    if re.match(r"\w\w+:/", str(location)) or path.is_file():
        raise StoreError(f"{location} is neither a folder nor an s3:// URL. Give one of those.")
    return Folder(path)
