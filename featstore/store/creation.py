"""Making a store and changing its header, also when several jobs do so at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from pydantic import ValidationError

from featstore.errors import SettingsError, StoreError
from featstore.storage.archive import Archive
from featstore.storage.files import METADATA, Files
from featstore.storage.folder import Folder
from featstore.storage.outputs import check_parent
from featstore.storage.places import Location, files_at
from featstore.store import arrays, documents
from featstore.store.layout import GROUPS, RENAMED
from featstore.store.records import FORMAT_VERSION, Header, Pretraining
from featstore.store.set_names import parse_set_name, scale_of
from featstore.store.space import MAX_DIM, FeatureSpace
from featstore.store.store import Store, StoreLike
from featstore.units import scale_mpp

_STORE_CLAIM = "claims/.store.lock"


def find_store(location: Location) -> Store | None:
    """The store to write to, or `None` where none has been made yet."""
    files = _writable(location)
    return Store(files) if files.exists(METADATA) else None


def writable_store(store: StoreLike) -> Store:
    return Store(_writable(store.location if isinstance(store, Store) else store))


def create_store(
    location: Location, *, encoder: str, dims: Mapping[str, int], patch_px: int = 224
) -> Store:
    """Make a store for vectors made elsewhere, or open it if it exists with these settings.

    Parameters
    ----------
    location
        A folder or an s3:// URL.
    encoder
        The model's name, which identifies it when feature spaces are compared.
    dims
        The width of the vectors of each feature set, such as `{"10x": 2048}`.
    patch_px
        The side of a patch at its own scale.
    """
    return ensure_store(location, foreign_space(encoder, dims, patch_px), probe={}, pretraining={})


def foreign_space(encoder: str, dims: Mapping[str, int], patch_px: int) -> FeatureSpace:
    shared = {"patch_px": patch_px, "encoder": encoder}
    named = {parse_set_name(name): dim for name, dim in dims.items()}
    sets = {
        name: shared | {"mpp": scale_mpp(scale_of(name)), "dim": d} for name, d in named.items()
    }
    try:
        return FeatureSpace.model_validate({"sets": sets})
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
    *,
    add: bool = False,
    added: Sequence[str] = (),
) -> Store:
    """The store at `location`, made if it is not there, and refused if its space is another.

    With `add` it gains the sets that it lacks. A new store marks the sets in `added` as such.
    """
    files = _writable(location)
    if not files.exists(METADATA):
        described = {name: arrays.describe(values) for name, values in probe.items()}
        header = Header(space=space, probe=described, pretraining={**pretraining}, added=[*added])
        _initialise(files, header, probe)
    store = Store(files)
    store.require_space(space, "this run", add=add)
    if space.sets.keys() - store.space.sets.keys():
        _add_sets(store, space, probe, pretraining)
    return store


@contextmanager
def editing_header(store: Store) -> Iterator[Callable[..., None]]:
    """Gives a function that changes fields of the header, which is current while the block lasts.

    Each change is one atomic write. It brings a version 1 store to this format, whose records it
    already fits. The block also has the sole right to write the notes of renamed slides.
    """

    def change(**fields: object) -> None:
        header = store.header.model_copy(update=fields | {"format_version": FORMAT_VERSION})
        store.files.replace(METADATA, documents.encode(header))
        store.refresh()

    with store.files.lock(_STORE_CLAIM, wait=True, until=METADATA):
        if isinstance(store.files, Folder):  # a killed edit's files may name slides
            store.files.delete_staged(["", RENAMED])
        store.refresh()
        yield change


def _add_sets(
    store: Store,
    space: FeatureSpace,
    probe: Mapping[str, np.ndarray],
    pretraining: Mapping[str, Pretraining],
) -> None:
    with editing_header(store) as change:
        store.require_space(space, "this run", add=True)  # another job may have taken a name
        header = store.header
        new = [name for name in space.names if name not in header.space.sets]
        if unfinished := set(new) & set(header.removing):
            raise StoreError(
                f"The set {min(unfinished)} is still being removed from {store.name}. "
                "Let `featstore remove` finish, or run it again."
            )
        probes = {name: probe[name] for name in new if name in probe}
        for name in probes:
            store.files.delete(f"probe/{name}")  # what a killed job left
        store.files.write(_probe_files(probes))
        change(
            space=FeatureSpace(sets=space.sets | header.space.sets),
            added=[*header.added, *new],
            probe=header.probe | {name: arrays.describe(rows) for name, rows in probes.items()},
            pretraining=header.pretraining | {n: pretraining[n] for n in new if n in pretraining},
        )


def skeleton(probe: Mapping[str, np.ndarray]) -> dict[str, bytes | memoryview]:
    """The files of a store without slides, all but its header."""
    groups = {f"{group}/{METADATA}": documents.encode() for group in GROUPS}
    return {**groups, **_probe_files(probe)}


def _probe_files(probe: Mapping[str, np.ndarray]) -> dict[str, memoryview]:
    return arrays.to_files({f"probe/{name}": rows for name, rows in probe.items()})


def _writable(location: Location) -> Files:
    files = files_at(location)
    if isinstance(files, Archive):
        files.refuse_change()
    return files


def _initialise(files: Files, header: Header, probe: Mapping[str, np.ndarray]) -> None:
    if isinstance(files, Folder):
        check_parent(files.root, "folder")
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
    with files.lock(_STORE_CLAIM, wait=True, until=METADATA):
        if files.exists(METADATA):
            return
        files.delete("probe")  # what a killed job left
        files.write(skeleton(probe))
        files.create(METADATA, documents.encode(header))
