"""One slide of a store."""

from collections.abc import Iterable, Iterator
from copy import copy

import numpy as np
from numpy.typing import DTypeLike

from featstore.errors import DamagedStoreError, StoreError, UnknownNameError
from featstore.storage.files import METADATA, Files
from featstore.store import arrays, documents
from featstore.store.compatibility import one_set
from featstore.store.layout import OUTLINES, slide_key
from featstore.store.records import (
    CENTERS,
    QUALITY,
    QUALITY_COLUMNS,
    Outline,
    Outlines,
    Sampling,
    SlideRecord,
)
from featstore.store.sketch import Sketch, sketch
from featstore.store.space import FeatureSpace


def damaged(files: Files, slide_id: str, cause: object) -> DamagedStoreError:
    return DamagedStoreError(
        f"Slide {slide_id} in {files.name} is damaged: {cause}. Copy the store again from its "
        "source, or run `featstore extract --repair` on the slide."
    )


class StoredSlide:
    """Reads a slide's arrays on demand, and refuses any that fail their checksum."""

    def __init__(
        self, files: Files, space: FeatureSpace, record: SlideRecord, *, outlined: bool = False
    ) -> None:
        """`outlined` says that the slide is known to have had outlines."""
        self._files = files
        self._outlined = outlined
        self._key = slide_key(record.id)
        self._grid = CENTERS
        self._sketches: dict[str, Sketch] = {}
        self.space = space
        self.record = record

    def __repr__(self) -> str:
        return f"<StoredSlide {self.id!r}: {len(self)} rows>"

    def __len__(self) -> int:
        return self.record.arrays[self._grid].shape[0] if self.has_positions else self.record.rows

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def store_name(self) -> str:
        return self._files.name

    @property
    def feature_sets(self) -> list[str]:
        """The names of the store's feature sets that this slide has."""
        return [name for name in self.space.names if name in self.record.arrays]

    @property
    def has_positions(self) -> bool:
        """False for vectors that were imported without coordinates, and for an empty slide."""
        return CENTERS in self.record.arrays

    @property
    def centers(self) -> np.ndarray:
        """(N, 2) float64: x, y of its first grid's locations in level-0 pixels; NaN if unknown."""
        return self.array(self._grid) if self.has_positions else np.full((len(self), 2), np.nan)

    @property
    def mpp(self) -> np.ndarray:
        """(2,) µm/px of level 0 along x and y; NaN if unknown."""
        return np.array(self.record.geometry.mpp if self.record.geometry else (np.nan, np.nan))

    @property
    def sampling(self) -> Sampling | None:
        """How `centers` were chosen. `None` for vectors made elsewhere."""
        grid = self.record.grids.get(self._grid)
        return grid.sampling if grid else self.record.sampling

    @property
    def finest_side_um(self) -> float:
        """The side of the smallest patch that lies on `centers`; NaN if unknown."""
        own = [name for name in self.feature_sets if self.record.grid_of(name) == self._grid]
        recipes = [self.space.sets[name] for name in own or self.space.sets]
        return float(np.min([np.nan if recipe.nominal else recipe.side_um for recipe in recipes]))

    def require_positions(self, purpose: str, *, patch_size: bool = False) -> None:
        """Refuse a `purpose` that needs the rows' positions, and perhaps the patches' size."""
        if len(self) and not self.has_positions:
            lacking, way = "coordinates", "files that have `coords`"
        elif patch_size and np.isnan(self.finest_side_um / self.mpp).any():
            lacking, way = "the size of its patches", "it with --patch-size, --scale and --mpp"
        else:
            return
        raise StoreError(
            f"Slide {self.id} in {self._files.name} was imported without {lacking}, which "
            f"{purpose} needs. Import {way} into a new store."
        )

    def centers_of(self, name: str | float) -> np.ndarray:
        """(N, 2) float64 centres of a feature set. Row i of its features has centre i."""
        return self.on_grid_of(name).centers

    def on_grid_of(self, name: str | float) -> "StoredSlide":
        """The same slide, with the `centers`, `sampling` and length of a feature set's grid."""
        grid = self.record.grid_of(self._own_set(name))
        if grid == self._grid:
            return self
        view = copy(self)
        view._grid = grid
        return view

    def features(self, scale: str | float, dtype: DTypeLike = np.float32) -> np.ndarray:
        """(N, D) embeddings of one feature set.

        Parameters
        ----------
        scale
            The set's name, such as `"10x"` or `"dino-10x"`, or a magnification that one set has.
        dtype
            They are stored as float16, so that type is the fastest to read.
        """
        name = self._own_set(scale)
        if not len(self):
            return np.empty((0, self.space.sets[name].dim), dtype)
        return self.array(name).astype(dtype, copy=False)

    def _own_set(self, typed: str | float) -> str:
        name = typed if typed in self.space.sets else one_set(self.space, typed, self._files.name)
        if self.record.rows and name not in self.record.arrays:
            raise UnknownNameError(
                f"Slide {self.id} in {self._files.name} has no {name} features yet. "
                "Give it them with `featstore extract --add`."
            )
        return str(name)

    def sketch(self, name: str) -> Sketch:
        """The one-way sketch of a set's rows: from the record, or else from the rows."""
        if name not in self._sketches:
            self._sketches[name] = self.record.arrays[name].sketch or sketch(self.array(name))
        return self._sketches[name]

    @property
    def quality(self) -> dict[str, np.ndarray] | None:
        """`tissue`, `ink` and `sharpness`: (N,) float32 each, for `centers`.

        `None` for a slide of tissue rule 1, one without rows, vectors made elsewhere, and a grid
        with another overlap or other outlines than the first.
        """
        first, own = self.record.sampling, self.sampling
        if QUALITY not in self.record.arrays or not (first and own):
            return None
        if own.with_split(1) != first.with_split(1):
            return None
        values = self.array(QUALITY)
        if self._grid != CENTERS:  # the nearest centre belongs to the same 10× location
            from scipy.spatial import KDTree

            values = values[KDTree(self.array(CENTERS)).query(self.centers)[1]]
        return dict(zip(QUALITY_COLUMNS, values.T, strict=True))

    @property
    def mask(self) -> np.ndarray | None:
        """(H, W) bool tissue mask at `record.mask_mpp`, from the slide's top left corner."""
        return self.array("mask").astype(bool) if "mask" in self.record.arrays else None

    @property
    def thumbnail(self) -> np.ndarray | None:
        """(H, W, 3) uint8 picture at `record.thumbnail_mpp`, from the slide's top left corner."""
        return self.array("thumbnail") if "thumbnail" in self.record.arrays else None

    @property
    def outlines(self) -> list[Outline]:
        """The slide's outlined regions; none if it was not annotated."""
        folder = f"outlines/{self._key}"
        marked = self._outlined or self._files.exists(f"{folder}/{METADATA}")
        try:
            data = self._files.read(f"{folder}/{OUTLINES}")
            if data is None and not marked:
                return []
            found = documents.decode(data or b"", Outlines, f"{folder}/{OUTLINES}")
        except DamagedStoreError as error:
            raise DamagedStoreError(
                f"The outlines of slide {self.id} in {self._files.name} are damaged: {error}. "
                "Run `featstore annotate` again."
            ) from error
        # They outlive a repair of their slide, but say nothing of another slide under its id.
        return found.outlines if found.fingerprint == self.record.fingerprint else []

    def looks_untouched(self) -> bool:
        """Whether all its files are there and older than its record. No array is read."""
        committed, *written = self._times()
        return committed is not None and all(t is not None and t <= committed for t in written)

    def has_all_files(self) -> bool:
        return None not in self._times()

    def check_arrays(self) -> None:
        """Read every array against its checksum."""
        for _ in self.array_files(self.record.with_only(self.space.sets).arrays):
            pass

    def array_files(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """The files of these arrays as they are stored. Use them only once the last has come."""
        try:
            for name in names:
                path, record = f"slides/{self._key}/{name}", self.record.arrays[name]
                for file, data in arrays.checked_files(self._files, path, record):
                    yield f"{name}/{file}", data
        except DamagedStoreError as error:
            raise damaged(self._files, self.id, error) from error

    def array(self, name: str) -> np.ndarray:
        """One of `record.arrays`, as it is stored."""
        try:
            record = self.record.arrays[name]
        except KeyError:
            raise damaged(self._files, self.id, f"its record lists no {name} array") from None
        try:
            return arrays.read(self._files, f"slides/{self._key}/{name}", record)
        except DamagedStoreError as error:
            raise damaged(self._files, self.id, error) from error

    def _times(self) -> list[float | None]:
        names = [f"{n}/{f}" for n, a in self.record.arrays.items() for f in arrays.file_names(a)]
        return self._files.modified(f"slides/{self._key}", [METADATA, *names])
