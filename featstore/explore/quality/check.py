"""The flags of a whole store, as `qc` and the viewer give them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from featstore.explore.quality import flags
from featstore.explore.quality.profiles import Profile, profiles
from featstore.store import Store


@dataclass(frozen=True)
class Check:
    """`flags` has every slide, with the reason for each of its flags. `copies` group ids."""

    profiles: list[Profile]
    copies: list[list[str]]
    isolation: dict[str, float]
    flags: dict[str, dict[str, str]]


def check_store(store: Store, name: str, advance: Callable[[], None] = lambda: None) -> Check:
    """Reads the set once. `advance` is called after each slide."""
    damage: dict[str, str] = {}
    measured = []
    for profile in profiles(store, name, damage):
        measured.append(profile)
        advance()
    copies = flags.duplicates(measured, name) if measured else []
    isolation = flags.isolation(measured, copies)
    found: dict[str, dict[str, str]] = defaultdict(dict, {p.slide.id: {} for p in measured})
    for flag in (
        *flags.store_flags(store, name, damage),
        *flags.duplicate_flags(copies),
        *flags.picture_flags(measured),
        *flags.outlier_flags(isolation),
    ):
        found[flag.slide][flag.name] = flag.reason
    return Check(measured, copies, isolation, dict(sorted(found.items())))
