"""Making a store, also when several jobs do so at once."""

from collections.abc import Mapping

import numpy as np
from pydantic import ValidationError

from featstore.errors import SettingsError, StoreError
from featstore.storage.archive import Archive
from featstore.storage.files import METADATA, Files
from featstore.storage.places import Location, files_at
from featstore.store import arrays, documents
from featstore.store.layout import GROUPS
from featstore.store.records import Header, Pretraining
from featstore.store.space import MAX_DIM, FeatureSpace, ScaleSpace, scale_mpp, scale_name
from featstore.store.store import Store


def find_store(location: Location) -> Store | None:
    """The store to write to, or `None` where none has been made yet."""
    files = _writable(location)
    return Store(files) if files.exists(METADATA) else None


def create_store(
    location: Location, *, encoder: str, dims: Mapping[str, int], patch_px: int = 224
) -> Store:
    """Make a store for vectors made elsewhere, or open it if it exists with these settings.

    `encoder` names the model, and stands for it when feature spaces are compared. `dims` gives the
    width of the vectors at each scale, such as `{"10x": 2048}`.
    """
    return ensure_store(location, foreign_space(encoder, dims, patch_px), probe={}, pretraining={})


def foreign_space(encoder: str, dims: Mapping[str, int], patch_px: int) -> FeatureSpace:
    try:
        scales = {
            name: ScaleSpace(mpp=scale_mpp(name), patch_px=patch_px, dim=dim, encoder=encoder)
            for name, dim in ((scale_name(scale), dim) for scale, dim in dims.items())
        }
        return FeatureSpace(scales=scales)
    except ValidationError as error:
        raise SettingsError(
            f"A store needs an encoder's name, a patch size and a width from 1 to {MAX_DIM:,} for "
            f'one or more scales, as in dims={{"10x": 2048}}; got {encoder!r}, {patch_px!r} and '
            f"{dims!r}."
        ) from error


def ensure_store(
    location: Location,
    space: FeatureSpace,
    probe: Mapping[str, np.ndarray],
    pretraining: Mapping[str, Pretraining],
) -> Store:
    """The store at `location`, made if it is not there, and refused if its space is another."""
    files = _writable(location)
    if not files.exists(METADATA):
        described = {scale: arrays.describe(values) for scale, values in probe.items()}
        _initialise(files, Header(space=space, probe=described, pretraining={**pretraining}), probe)
    store = Store(files)
    store.require_space(space, "this run")
    return store


def skeleton(probe: Mapping[str, np.ndarray]) -> dict[str, bytes | memoryview]:
    """The files of a store without slides, all but its header."""
    groups = {f"{group}/{METADATA}": documents.encode() for group in GROUPS}
    return {**groups, **arrays.to_files({f"probe/{scale}": rows for scale, rows in probe.items()})}


def _writable(location: Location) -> Files:
    files = files_at(location)
    if isinstance(files, Archive):
        files.refuse_change()
    return files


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
        files.write(skeleton(probe))
        files.create(METADATA, documents.encode(header))
