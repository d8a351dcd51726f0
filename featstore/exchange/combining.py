"""The feature sets of several stores taken together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featstore.store import FeatureSpace, Store
from featstore.store.compatibility import choose_sets, require_same_features
from featstore.store.records import Pretraining
from featstore.store.set_names import SetChoice
from featstore.units import ScaleChoice


@dataclass(frozen=True)
class Combined:
    """`added` are the sets that the first store was not made with."""

    name: str
    space: FeatureSpace
    probe: dict[str, np.ndarray]
    pretraining: dict[str, Pretraining]
    added: list[str]


def combine(
    stores: Sequence[Store], sets: SetChoice | None, scales: ScaleChoice | None
) -> Combined:
    """All their sets, or the chosen ones. Stores that use one name must mean the same features."""
    holders = {name: store for store in reversed(stores) for name in store.space.sets}
    space = FeatureSpace(sets={name: store.space.sets[name] for name, store in holders.items()})
    whose = " or ".join(store.name for store in stores)
    chosen = choose_sets(Combined(whose, space, {}, {}, []), sets, scales)
    for at, store in enumerate(stores):
        for earlier in stores[:at]:
            shared = [n for n in chosen if holders[n] is earlier and n in store.space.sets]
            if shared:
                require_same_features(earlier, store, shared)
    probes = {store: store.probe for store in stores}
    headers = {name: holders[name].header for name in chosen}
    return Combined(
        whose,
        space.at(chosen),
        {name: probes[holders[name]][name] for name in chosen if name in headers[name].probe},
        {name: own.pretraining[name] for name, own in headers.items() if name in own.pretraining},
        [name for name in chosen if name not in _first_sets(stores[0], chosen)],
    )


def require_same_first_sets(stores: Sequence[Store], chosen: Sequence[str]) -> None:
    """Stores of other slides and other sets would make a store in which no set is complete."""
    first, *others = stores
    for store in others:
        needed = {*_first_sets(first, chosen), *_first_sets(store, chosen)}
        require_same_features(first, store, sorted(needed))


def _first_sets(store: Store, chosen: Sequence[str]) -> list[str]:
    return [name for name in chosen if name in store.space.sets and name not in store.header.added]
