"""What a store holds, and whether it is whole."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from featstore.errors import DamagedStoreError, ModelError
from featstore.store.models import ModelFiles, open_store_or_model
from featstore.store.records import SlideRecord
from featstore.store.space import FeatureSpace
from featstore.store.store import Store, StoreLike, open_store
from featstore.text import some
from featstore.validated import Frozen


class StoreInfo(Frozen):
    """`rows` maps each finished slide to its locations; `failed` and `damaged` map to reasons."""

    format_version: int
    space: FeatureSpace
    scales: list[str]
    feature_sets: list[str]
    missing: dict[str, list[str]]
    """For each feature set that only some slides have, those that lack it."""
    slides: int
    locations: int
    rows: dict[str, int]
    empty: list[str]
    failed: dict[str, str]
    damaged: dict[str, str]
    origins: dict[str, int]
    """How many slides came from each origin, where one is recorded."""
    tissue_rules: dict[str, int]
    """The rule that chose each slide's locations. Vectors made elsewhere have none."""


class Verification(Frozen):
    """`damaged` maps slide ids to reasons. `problems` concern the store as a whole."""

    ok: bool
    checked: int
    damaged: dict[str, str]
    problems: list[str]


def info(store: StoreLike) -> StoreInfo:
    """Summarise a store from its records, without reading any array.

    Parameters
    ----------
    store
        A folder, a zip, an s3:// URL or an open store.
    """
    store = open_store(store)
    damaged: dict[str, str] = {}
    records = store.records(damaged)
    rows = {record.id: record.rows for record in records if record.rows}
    return StoreInfo(
        format_version=store.header.format_version,
        space=store.space,
        scales=store.scales,
        feature_sets=store.feature_sets,
        missing=missing_sets(records, store.feature_sets),
        slides=len(rows),
        locations=sum(rows.values()),
        rows=rows,
        empty=[record.id for record in records if not record.rows],
        failed=store.failures(),
        damaged=damaged,
        origins=Counter(record.origin for record in records if record.origin and record.rows),
        tissue_rules={r.id: r.sampling.tissue_rule for r in records if r.sampling},
    )


def missing_sets(records: Sequence[SlideRecord], sets: Iterable[str]) -> dict[str, list[str]]:
    """For each of the sets that some slides with tissue lack, their ids."""
    lacking = {name: [r.id for r in records if r.rows and name not in r.arrays] for name in sets}
    return {name: slides for name, slides in lacking.items() if slides}


def describe_missing(missing: Mapping[str, Sequence[str]]) -> list[str]:
    """A sentence for each group of sets that the same slides lack."""
    groups = defaultdict(list)
    for name, slides in missing.items():
        groups[tuple(slides)].append(name)
    return [
        f"{len(slides):,} slide(s) ({some(slides, 3)}) lack {', '.join(names)}."
        for slides, names in groups.items()
    ]


def verify(store: StoreLike) -> Verification:
    """Read all of a store or model against its checksums, and name each damaged slide.

    Parameters
    ----------
    store
        A store or a model: a folder, a zip, an s3:// URL or an open store.
    """
    opened = open_store_or_model(store.reopened() if isinstance(store, Store) else store)
    problems = _damaged_attachments(opened)
    if isinstance(opened, ModelFiles):
        return Verification(ok=not problems, checked=0, damaged={}, problems=problems)
    damaged: dict[str, str] = {}
    records = opened.records(damaged)
    checked = len(records) + len(damaged)
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        reasons = pool.map(lambda record: _damage(opened, record), records)
        damaged |= {r.id: reason for r, reason in zip(records, reasons, strict=True) if reason}
    try:
        _ = opened.probe
    except DamagedStoreError as error:
        problems.append(f"The probe is damaged: {error}. Copy the store again from its source.")
    return Verification(
        ok=not (damaged or problems), checked=checked, damaged=damaged, problems=problems
    )


def _damaged_attachments(owner: Store | ModelFiles) -> list[str]:
    problems = []
    for name in owner.attachments:
        try:
            owner.read(name)
        except (DamagedStoreError, ModelError) as error:
            problems.append(str(error))
    return problems


def _damage(store: Store, record: SlideRecord) -> str | None:
    try:
        slide = store[record.id]
        slide.check_arrays()
        _ = slide.outlines
    except DamagedStoreError as error:
        return str(error)
    return None
