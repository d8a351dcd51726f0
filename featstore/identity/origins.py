"""Which lab each slide came from. An origin counts as a site, and patient ids count within it."""

import re
from collections.abc import Container, Iterable
from itertools import count

from featstore.store.records import SlideRecord
from featstore.store.store import Store
from featstore.text import normalise


def origin_name(store: Store, taken: Container[str] = ()) -> str:
    """The store's name without folders or extension, numbered if its normalised form is taken."""
    name = re.split(r"[/\\]", store.location.rstrip("/\\"))[-1]
    name = re.sub(r"(?<=.)(\.zarr)?(\.zip)?$", "", name, count=1, flags=re.IGNORECASE)
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(name for name in names if normalise(name) not in taken)


def with_origins(
    store: Store, records: Iterable[SlideRecord], *, always: bool = False
) -> list[SlideRecord]:
    """An unzipped pack that has gained slides holds two labs', so give the first lab's a name.

    With `always`, the name does not depend on whether it has gained any.
    """
    packed = set(store.header.pack.slides if store.header.pack else ())
    if not packed:
        return list(records)
    present = {record.id for record in store.records(damage={})}
    # A `rename` changes the pack's list last.
    packed |= {renaming.id for old in packed - present if (renaming := store.renaming(old))}
    if present <= packed and not always:
        return list(records)
    origin = {"origin": f"{origin_name(store)}-received"}
    return [r.model_copy(update=origin) if r.id in packed and not r.origin else r for r in records]


def slide_origins(stores: Iterable[Store]) -> tuple[dict[str, str], dict[str, str]]:
    """The origin of each slide that has one, and the site that origins and stores give each slide.

    A slide that came in a pack has an origin even if none is recorded: the pack's name. The other
    slides are one's own. Their site is their store's name, unless there is nothing else.
    """
    listed = [(store, with_origins(store, store.records(damage={}))) for store in stores]
    taken = {
        normalise(record.origin) for _, records in listed for record in records if record.origin
    }
    origins: dict[str, str] = {}
    sites: dict[str, str] = {}
    for store, records in listed:
        packed = set(store.header.pack.slides if store.header.pack else ())
        name = origin_name(store, taken)
        taken.add(normalise(name))
        for record in (record for record in records if record.rows and record.id not in sites):
            sites[record.id] = record.origin or name
            if record.origin or record.id in packed:
                origins[record.id] = sites[record.id]
    return origins, sites if len(set(sites.values())) > 1 else {}
