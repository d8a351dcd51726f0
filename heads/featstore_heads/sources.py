"""Several stores as one set of slides."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from featstore.errors import FeatureSpaceError, SettingsError, StoreError
from featstore.store import FeatureSpace, Store, StoredSlide, StoreLike, open_store
from featstore.store.patients import is_universal
from featstore.store.space import PROBE_COSINE, lowest_cosine, ordered_scales
from featstore_heads.settings import as_list

Stores = StoreLike | Iterable[StoreLike]


def open_stores(stores: Stores) -> list[Store]:
    opened = [stores] if isinstance(stores, Store) else [open_store(s) for s in as_list(stores)]
    if not opened:
        raise SettingsError("Give at least one store.")
    return opened


def choose_scales(store: Store, scales: str | float | Iterable[str | float] | None) -> list[str]:
    """The store's scales, or those of them given as a list or as text such as `"5,10"`."""
    if scales is None:
        return store.scales
    chosen = ordered_scales(scales.split(",") if isinstance(scales, str) else as_list(scales))
    if not chosen or set(chosen) - set(store.scales):
        raise SettingsError(
            f"{store.name} has the scales {', '.join(store.scales)}. Give --scales some of them, "
            f"not {', '.join(chosen) or 'none'}."
        )
    return chosen


def require_same_features(
    owner: str,
    space: FeatureSpace,
    probe: Mapping[str, np.ndarray],
    store: Store,
    scales: Sequence[str],
) -> None:
    """Refuse a store whose recipe or probe is not that of `owner`, a model or another store."""
    space.require_same(
        store.space,
        names=(owner, store.name),
        advice="Extract the slides again with the same settings, or choose shared --scales.",
        scales=scales,
    )
    theirs = store.probe
    for scale in scales:
        if scale not in probe and scale not in theirs:
            continue
        comparable = (
            scale in probe and scale in theirs and probe[scale].shape == theirs[scale].shape
        )
        cosine = lowest_cosine(probe[scale], theirs[scale]) if comparable else -1.0
        if cosine < PROBE_COSINE:
            detail = f"cosine {cosine:.4f}, below {PROBE_COSINE}" if comparable else "other images"
            raise FeatureSpaceError(
                f"{owner} and {store.name} state the same recipe, but their probes disagree at "
                f"{scale} ({detail}), so the features were not computed alike. Extract the slides "
                "again with the same release of featstore and the same weights."
            )


def gather_slides(stores: Sequence[Store]) -> tuple[dict[str, StoredSlide], dict[str, str]]:
    """The slides with rows by id, sorted, and why each of the others has none."""
    slides: dict[str, StoredSlide] = {}
    homes: dict[str, str] = {}
    rowless: dict[str, str] = {}
    for store in stores:
        rowless |= dict.fromkeys(store.failures(), "extraction failed")
        for record in store.records():
            if not record.rows:
                rowless[record.id] = "no tissue"
            elif record.id not in slides:
                slides[record.id], homes[record.id] = store[record.id], store.name
            elif slides[record.id].record.fingerprint != record.fingerprint:
                raise StoreError(
                    f"{homes[record.id]} and {store.name} each have a different slide named "
                    f"{record.id}. Extract one of them under another id."
                )
    if not slides:
        names = " or ".join(store.name for store in stores)
        raise StoreError(f"There is no slide with tissue in {names}. Run `featstore extract`.")
    return dict(sorted(slides.items())), {s: why for s, why in rowless.items() if s not in slides}


def recorded_patients(slides: Iterable[StoredSlide]) -> dict[str, str]:
    """The patients that the stores name. Two origins may use one id for different people."""
    records = (slide.record for slide in slides)
    return {
        record.id: f"{record.origin}/{record.patient}"
        if record.origin and not is_universal(record.patient)
        else record.patient
        for record in records
        if record.patient
    }
