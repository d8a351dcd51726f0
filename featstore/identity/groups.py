"""Connected components of things that share a tag."""

from collections.abc import Hashable, Iterable


def connected(tags: Iterable[Iterable[Hashable]]) -> list[int]:
    """For each item, the first item that it is linked to through a chain of shared tags.

    This is a union-find. SciPy has one, but loading it would add a tenth to a short `train`.
    """
    parents: list[int] = []
    holders: dict[Hashable, int] = {}

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = item = parents[parents[item]]
        return item

    for item, own in enumerate(tags):
        parents.append(item)
        for tag in own:
            low, high = sorted((root(item), root(holders.setdefault(tag, item))))
            parents[high] = low
    return [root(item) for item in range(len(parents))]
