"""Several stores as one set of slides."""

from collections.abc import Iterable, Sequence

from featstore.errors import DamagedStoreError, SettingsError, StoreError
from featstore.identity.copies import find_copies
from featstore.identity.keys import Keys
from featstore.store import Store, StoredSlide, StoreLike, open_store
from featstore_heads.settings import as_list

Stores = StoreLike | Iterable[StoreLike]


def open_stores(stores: Stores) -> list[Store]:
    opened = [stores] if isinstance(stores, Store) else [open_store(s) for s in as_list(stores)]
    if not opened:
        raise SettingsError("Give at least one store.")
    return opened


def gather_slides(
    stores: Sequence[Store], damage: dict[str, str] | None = None
) -> tuple[dict[str, StoredSlide], dict[str, str]]:
    """The slides with rows by id, sorted, and why each of the others has none.

    A damaged record raises, unless `damage` is given to collect the reasons.
    """
    slides: dict[str, StoredSlide] = {}
    homes: dict[str, str] = {}
    rowless: dict[str, str] = {}
    for store in stores:
        rowless |= dict.fromkeys(store.failures(), "extraction failed")
        for record in store.records(damage):
            if not record.rows:
                rowless[record.id] = "no tissue"
            elif record.id not in slides:
                slides[record.id], homes[record.id] = store[record.id], store.name
            elif not _same_slide(slides[record.id], store[record.id]):
                raise StoreError(
                    f"{homes[record.id]} and {store.name} each have a different slide named "
                    f"{record.id}. Extract one of them under another id."
                )
    if damage and not slides:
        raise DamagedStoreError("\n".join(damage.values()))
    if not slides:
        names = " or ".join(store.name for store in stores)
        raise StoreError(f"There is no slide with tissue in {names}. Run `featstore extract`.")
    return dict(sorted(slides.items())), {s: why for s, why in rowless.items() if s not in slides}


def _same_slide(a: StoredSlide, b: StoredSlide) -> bool:
    if a.record.fingerprint == b.record.fingerprint:
        return True
    shared = [name for name in a.feature_sets if name in b.feature_sets]
    return find_copies([a, b], shared, Keys()) == [0, 0]


def recorded_patients(slides: Iterable[StoredSlide]) -> dict[str, str]:
    """The patients that the stores name, each by its id within its origin."""
    return {slide.id: slide.record.patient for slide in slides if slide.record.patient}
