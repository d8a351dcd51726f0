"""Reading a store, and adding to it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from featstore.errors import StoreError, UnknownNameError
from featstore.storage.files import METADATA
from featstore.storage.places import files_at
from featstore.store import arrays, limits, vectors, views, writing
from featstore.store.catalog import Catalog
from featstore.store.compatibility import choose_scales
from featstore.store.layout import slide_key
from featstore.store.records import Outline, SlideRecord
from featstore.store.slide import StoredSlide, damaged
from featstore.store.space import FeatureSpace, ordered_scales

if TYPE_CHECKING:
    import dask.array
    import pandas

    from featstore.store.dataset import BagDataset

_MANY_ROWS = 2**17


class Store(Catalog):
    """Slides that share one feature space. Every listing is fresh, so a store may grow in use."""

    def __repr__(self) -> str:
        return f"<Store {self.name!r}: {', '.join(self.scales)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._files,)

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
        slide = StoredSlide(self._files, self.space, record, outlined=slide_id in self._outlined)
        if fault := limits.slide_fault(record, self.space):
            raise damaged(self._files, slide_id, fault)
        # Callers make room for `len(slide)` rows before they read them.
        if record.rows > _MANY_ROWS and not slide.has_all_files():
            raise damaged(self._files, slide_id, f"it lacks files of its {record.rows:,} rows")
        return slide

    def slides(self, slide_ids: Iterable[str] | None = None) -> list[StoredSlide]:
        """These slides in this order, or all of `slide_ids`. Those without rows are left out."""
        chosen = [slide_ids] if isinstance(slide_ids, str) else slide_ids
        found = (self[slide] for slide in (self.slide_ids if chosen is None else chosen))
        return [slide for slide in found if len(slide)]

    def to_dask(
        self, scale: str | float, slides: Iterable[str] | None = None, dtype: DTypeLike = np.float32
    ) -> "dask.array.Array":
        """(N, D) lazy embeddings of all rows, a block per slide, in the order of `to_pandas`."""
        (name,) = choose_scales(self, [scale])
        return views.lazy_features(self.slides(slides), name, self.space.scales[name].dim, dtype)

    def to_pandas(self, slides: Iterable[str] | None = None) -> "pandas.DataFrame":
        """A row per location: its slide, its centre, and whether it is in each outlined class."""
        return views.location_table(self.slides(slides))

    def to_torch(
        self,
        scale: str | float,
        labels: Mapping[str, Any] | None = None,
        region: str | None = None,
    ) -> "BagDataset":
        """A Dataset with a bag per slide. With `labels`, it has only the slides that they name."""
        from featstore.store.dataset import BagDataset

        (name,) = choose_scales(self, [scale])
        labels = None if labels is None else dict(labels)
        return BagDataset(self.slides(labels), name, labels, region)

    def require_space(self, space: FeatureSpace, whose: str) -> None:
        """Refuse to take rows of another feature space."""
        advice = "Use the settings that the store was made with, or write to a new store."
        self.space.require_same(space, names=(self.name, whose), advice=advice)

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

    def commit(
        self,
        record: SlideRecord,
        values: Mapping[str, np.ndarray],
        outlines: Sequence[Outline] = (),
    ) -> None:
        """Write a claimed slide's arrays, then its record, which makes the slide exist."""
        described = {name: arrays.describe(array) for name, array in values.items()}
        self.commit_files(
            record.model_copy(update={"arrays": described}), arrays.to_files(values), outlines
        )

    def commit_files(
        self,
        record: SlideRecord,
        files: Mapping[str, bytes | memoryview],
        outlines: Sequence[Outline] = (),
    ) -> None:
        """Like `commit`, for a complete record and its arrays' files."""
        if fault := limits.slide_fault(record, self.space):
            raise StoreError(f"Slide {record.id} does not fit {self.name}: {fault}.")
        writing.commit(self._files, record, files, outlines)

    def discard(self, slide_id: str) -> None:
        """Make a claimed slide absent, so that it can be written again. Its outlines stay."""
        writing.discard(self._files, slide_id)
        self.forget(slide_id)

    def amend(self, slide_id: str, *, stamp: str | None, patient: str | None) -> None:
        """Bring the notes in a claimed slide's record up to date. Its rows stay as they are."""
        notes = {"stamp": stamp, "patient": patient}
        writing.amend(self._files, self[slide_id].record.model_copy(update=notes))
        self.forget(slide_id)

    def note_failure(self, slide_id: str, reason: str) -> None:
        """Keep the reason for `info`. It must hold no path, since stores are shared."""
        writing.note_failure(self._files, slide_id, reason)

    def set_outlines(self, slide_id: str, outlines: Sequence[Outline]) -> None:
        """Replace all outlines of a finished slide."""
        writing.set_outlines(self._files, self[slide_id].record, outlines)


StoreLike = Store | str | os.PathLike[str]


def open_store(location: StoreLike) -> Store:
    """Open the store in a folder, in a zip or at an s3:// URL. An open one is returned as it is."""
    return location if isinstance(location, Store) else Store(files_at(location))
