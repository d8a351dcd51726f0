"""Targets that are named by a pattern, such as `*_mutation`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from featstore.text import normalise
from featstore_heads.labels.source import LabelSource, read_tables


def expand_targets(targets: Sequence[str], source: LabelSource) -> dict[str, bool]:
    """The columns, each with whether it came from a pattern. A heading is never a pattern."""
    if not any(_is_pattern(target) for target in targets):
        return dict.fromkeys(targets, False)
    first, *others = read_tables(source.model_copy(update={"target": None, "others": ()})).labels
    headings = [
        heading
        for heading in first.header
        if heading and heading not in first.columns.values() and all(t.has(heading) for t in others)
    ]
    columns: dict[str, bool] = {}
    for target in targets:
        if first.has(target) or not _is_pattern(target):
            columns[target] = False
            continue
        found = [name for name in headings if fnmatchcase(normalise(name), normalise(target))]
        if not found:
            raise first.no_column([target], "In a pattern, * stands for any text.")
        columns |= {name: True for name in found if name not in columns}
    return columns


def _is_pattern(target: str) -> bool:
    return any(sign in target for sign in "*?[")
