"""Reading a store, and adding to it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from featstore.errors import StoreError, UnknownNameError
from featstore.storage.files import METADATA, Files
from featstore.storage.places import files_at
from featstore.store import arrays, limits, vectors, views, withdrawals, writing
from featstore.store.catalog import Catalog
from featstore.store.compatibility import choose_sets, one_set
from featstore.store.layout import slide_key
from featstore.store.records import Outline, SlideRecord
from featstore.store.set_names import scale_of
from featstore.store.slide import StoredSlide, damaged
from featstore.store.space import FeatureSpace
from featstore.units import ordered_scales

if TYPE_CHECKING:
    import dask.array
    import pandas

    from featstore.store.dataset import BagDataset

_MANY_ROWS = 2**17


class Store(Catalog):
    """Slides and their feature sets. Every listing is fresh, so a store may grow in use."""

    def __repr__(self) -> str:
        return f"<Store {self.name!r}: {', '.join(self.feature_sets)}>"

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
    def feature_sets(self) -> list[str]:
        """The names of its feature sets, such as `10x` or `dino-10x`."""
        self.refresh()
        return self.space.names

    @property
    def scales(self) -> list[str]:
        """The magnifications of its feature sets, from the coarsest to the finest."""
        return ordered_scales(map(scale_of, self.space.sets))

    @property
    def probe(self) -> dict[str, np.ndarray]:
        """Per set, float32 embeddings of the probe images. Empty for vectors made elsewhere."""
        return {
            name: arrays.read(self._files, f"probe/{name}", record)
            for name, record in self.header.probe.items()
        }

    @property
    def files(self) -> Files:
        return self._files

    @property
    def slide_ids(self) -> list[str]:
        """The finished slides that have rows, sorted."""
        return [record.id for record in self.records() if record.rows]

    def __len__(self) -> int:
        return len(self.slide_ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self.slide_ids)

    def __contains__(self, slide_id: str) -> bool:
        return (record := self.record_at(slide_key(slide_id))) is not None and record.rows > 0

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
        """(N, D) lazy embeddings of all rows, a block per slide, in the order of `to_pandas`.

        Parameters
        ----------
        scale
            A feature set's name, or a magnification that one set has.
        slides
            Ids, in the order wanted. By default all; each must have the set.
        dtype
            Of the array.
        """
        name, chosen = self._on_grid_of(scale, slides)
        return views.lazy_features(chosen, name, self.space.sets[name].dim, dtype)

    def to_pandas(
        self, slides: Iterable[str] | None = None, *, feature_set: str | float | None = None
    ) -> "pandas.DataFrame":
        """A row per location: its slide, centre and quality, and the outlined classes it is in.

        Parameters
        ----------
        slides
            Ids, in the order wanted. By default all.
        feature_set
            The set whose locations are wanted. By default those of the first grid.
        """
        if feature_set is None:
            return views.location_table(self.slides(slides))
        return views.location_table(self._on_grid_of(feature_set, slides)[1])

    def to_torch(
        self,
        scale: str | float,
        labels: Mapping[str, Any] | None = None,
        region: str | None = None,
    ) -> "BagDataset":
        """A Dataset with a bag of rows per slide.

        Parameters
        ----------
        scale
            A feature set's name, or a magnification that one set has.
        labels
            By slide id. With them, the Dataset has only the slides that they name.
        region
            An outlined class, `"any"` or `"tissue"`. Needed when the slides have outlines.
        """
        from featstore.store.dataset import BagDataset

        labels = None if labels is None else dict(labels)
        name, chosen = self._on_grid_of(scale, labels)
        return BagDataset(chosen, name, labels, region)

    def _on_grid_of(
        self, typed: str | float, slide_ids: Iterable[str] | None
    ) -> tuple[str, list[StoredSlide]]:
        choose_sets(self, [typed])  # a name that fits no set is a wrong argument
        name = one_set(self.space, typed, self.name)
        return name, [slide.on_grid_of(name) for slide in self.slides(slide_ids)]

    def require_space(self, space: FeatureSpace, whose: str, *, add: bool = False) -> None:
        """Refuse rows of sets that the store makes otherwise.

        Without `add`, also refuse sets that it lacks, and only part of its first sets. Sets that
        were added later may be left out, so that an earlier command still runs.
        """
        first = self.space.sets.keys() - self.header.added
        needed = {*space.sets, *([] if first.isdisjoint(space.sets) else first)}
        advice = (
            "Use the settings that the store was made with, give --add to add these features to "
            "it, or write to a new store."
        )
        if add:
            needed = space.sets.keys() & self.space.sets.keys()
            advice = "Those names are taken. Give the new features another --name."
        self.space.require_same(space, names=(self.name, whose), advice=advice, sets=needed)

    def add_slide(
        self,
        slide_id: str,
        *,
        centers: ArrayLike | None,
        mpp: float | None,
        features: Mapping[str, ArrayLike],
        patient: str | None = None,
        origin: str | None = None,
        fingerprint: str | None = None,
        restore: bool = False,
    ) -> StoredSlide:
        """Add a slide's vectors that were made elsewhere.

        Parameters
        ----------
        slide_id
            An id that the store does not have yet.
        centers
            (N, 2) x, y of the locations, in level-0 pixels. `None` if they are unknown.
        mpp
            Microns per pixel of level 0, or `None`.
        features
            (N, D) for each feature set of the store, by name.
        patient, origin
            The patient's id, and the lab in which that id holds.
        fingerprint
            Text that identifies the slide's file. By default a checksum of the vectors.
        restore
            Add it although `remove` has withdrawn it or its patient.
        """
        if any(recipe.pixel_rule is not None for recipe in self.space.sets.values()):
            raise StoreError(
                f"{self.name} holds features that `featstore extract` computed, and other vectors "
                "cannot be mixed in. Make a store for them with `create_store`."
            )
        record, values = vectors.checked_slide(
            slide_id, self.space, centers, mpp, features, patient, origin, fingerprint
        )
        with self.claim(slide_id):
            self.commit(record, values, restore=restore)
        return self[slide_id]

    def claim(self, slide_id: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        """The sole right to write a slide. Without `wait`, yields false if a live job has it."""
        return self.claim_key(slide_key(slide_id), wait=wait)

    def claim_key(self, key: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        return self._files.lock(f"claims/{key}.lock", wait=wait, until=f"slides/{key}/{METADATA}")

    def commit(
        self,
        record: SlideRecord,
        values: Mapping[str, np.ndarray],
        outlines: Sequence[Outline] = (),
        *,
        restore: bool = False,
    ) -> None:
        """Write a claimed slide's arrays, then its record, which makes the slide exist."""
        self.commit_files(
            arrays.listed(record, values), arrays.to_files(values), outlines, restore=restore
        )

    def commit_files(
        self,
        record: SlideRecord,
        files: Mapping[str, bytes | memoryview],
        outlines: Sequence[Outline] = (),
        *,
        restore: bool = False,
    ) -> None:
        """Like `commit`, for a complete record and its arrays' files."""
        self._require_fit(record, record.sets)
        own = withdrawals.barring(record.id, record.fingerprint, record.patient, record.origin)
        withdrawals.admit(
            self._files, record.id, {*own, *withdrawals.of_slide(record)}, restore=restore
        )
        writing.commit(self._files, record, files, outlines)

    def extend(self, record: SlideRecord, files: Mapping[str, bytes | memoryview]) -> None:
        """Give a claimed, finished slide more arrays. `record` is its new one; see its `joined`."""
        self._require_fit(record, {path.partition("/")[0] for path in files} & {*record.sets})
        writing.extend(self._files, record, files)
        self.forget(record.id)

    def _require_fit(self, record: SlideRecord, written: Iterable[str]) -> None:
        before = self.space.sets
        self.refresh()
        if gone := [n for n in written if n not in before or self.space.sets.get(n) != before[n]]:
            raise StoreError(
                f"{self.name} no longer has the feature set {gone[0]}, which was removed while "
                "this job ran. Finished slides are safe: run the command again."
            )
        if fault := limits.slide_fault(record, self.space):
            raise StoreError(f"Slide {record.id} does not fit {self.name}: {fault}.")

    def discard(self, slide_id: str) -> None:
        """Make a claimed slide absent, so that it can be written again. Its outlines stay."""
        writing.discard(self._files, slide_id)
        self.forget(slide_id)

    def amend(self, slide_id: str, *, stamp: str | None, patient: str | None) -> None:
        """Bring the notes in a claimed slide's record up to date. Its rows stay as they are."""
        notes = {"stamp": stamp, "patient": patient}
        self.forget(slide_id)  # another job may have added a set since it was read
        self.extend(self[slide_id].record.model_copy(update=notes), {})

    def note_failure(self, slide_id: str, reason: str) -> None:
        """Keep the reason for `info`. It must hold no path, since stores are shared."""
        if not self._files.exists(withdrawals.of_id(slide_id)):
            writing.note_failure(self._files, slide_id, reason)

    def set_outlines(self, slide_id: str, outlines: Sequence[Outline]) -> None:
        """Replace all outlines of a finished slide."""
        if outlines:
            self[slide_id].require_positions("an outline")
        writing.set_outlines(self._files, self[slide_id].record, outlines)
        if not self._files.exists(f"slides/{slide_key(slide_id)}/{METADATA}"):  # just removed
            self._files.delete(f"outlines/{slide_key(slide_id)}")


StoreLike = Store | str | os.PathLike[str]


def open_store(location: StoreLike) -> Store:
    """Open the store in a folder, in a zip or at an s3:// URL.

    Parameters
    ----------
    location
        A path or a URL. A store that is already open is returned as it is.
    """
    return location if isinstance(location, Store) else Store(files_at(location))
