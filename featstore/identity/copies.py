"""Finds the copies of a slide: by its file or, failing that, by its features."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from featstore.errors import DamagedStoreError
from featstore.identity.groups import connected
from featstore.identity.keys import Keys
from featstore.store import StoredSlide
from featstore.store.sketch import TOKENS, Sketch, tokens
from featstore.store.space import EQUAL_COSINE

_CANDIDATE_TOKENS = 2
_COMMON_TOKEN = 32  # a token that more slides share says nothing, and would take quadratic time
_COMPARED_ROWS = 64
_CLOSE_SHARE, _DISTINCT_SHARE = 0.9, 0.6
_DISTINCT_RATIO = 0.4


def find_copies(slides: Sequence[StoredSlide], sets: Sequence[str], keys: Keys) -> list[int]:
    """For each slide, the place of its first copy, which may be its own.

    The sketches of the last of `sets` propose pairs, and the rows themselves confirm them.
    """
    tags: list[list[Hashable]] = [[*exact_marks(slide, sets, keys)] for slide in slides]
    if not sets:
        return connected(tags)
    name = sets[-1]
    having = [at for at, slide in enumerate(slides) if name in slide.record.arrays]
    for at in having:
        tags[at].append(slides[at].record.arrays[name].checksum)
    distinct = list({slides[at].record.arrays[name].checksum: at for at in having}.values())
    groups, pairs = connected(tags), []
    for i, j in similar_pairs([sketch_of(slides[at], name) for at in distinct], _CANDIDATE_TOKENS):
        a, b = distinct[i], distinct[j]
        with suppress(DamagedStoreError):  # it is reported where the rows are needed
            if groups[a] != groups[b] and same_rows(slides[a].array(name), slides[b].array(name)):
                pairs.append((a, b))
    # Single rows that look alike within one lab are near-blank patches, and no evidence.
    labs = [(slide.store_name, slide.record.origin) for slide in slides]
    blank = {at for a, b in pairs if labs[a] == labs[b] for at in (a, b) if len(slides[at]) == 1}
    for pair in filter(blank.isdisjoint, pairs):
        for at in pair:
            tags[at].append(pair)
    return connected(tags)


def exact_marks(slide: StoredSlide, sets: Sequence[str], keys: Keys) -> list[str]:
    """The fingerprints of the slide's file, and a digest of its features."""
    record = slide.record
    return [
        record.fingerprint,
        *keys.fingerprints(record.id),
        *filter(None, [record.content(sets)]),
    ]


def sketch_of(slide: StoredSlide, name: str) -> Sketch | None:
    """`None` if the slide lacks the set, or if it is damaged."""
    with suppress(DamagedStoreError):
        return slide.sketch(name) if name in slide.record.arrays else None
    return None


def similar_pairs(sketches: Sequence[Sketch | None], least: int) -> list[tuple[int, int]]:
    """The pairs of places, lower one first, whose sketches share at least `least` tokens."""
    count = len(sketches)
    table = np.reshape([tokens(sketch) for sketch in sketches], (count, TOKENS)).astype(np.int64)
    owners, columns = np.nonzero(table)
    values = columns << 32 | table[owners, columns]
    order = np.argsort(values, kind="stable")
    sizes = np.unique_counts(values).counts
    order = order[np.repeat((sizes > 1) & (sizes <= _COMMON_TOKEN), sizes)]
    values, owners, pairs = values[order], owners[order], []
    for gap in range(1, _COMMON_TOKEN):
        equal = values[gap:] == values[:-gap]
        pairs.append(owners[:-gap][equal] * count + owners[gap:][equal])
    found, shared = np.unique_counts(np.concatenate(pairs))
    return [divmod(pair, count) for pair in found[shared >= least].tolist()]


def same_rows(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether the rows of the smaller of two (N, D) arrays are rows of the other, up to rounding.

    They must be close to a row of the other, and much closer to it than to the next (Lowe's
    ratio test). The second rule tells near-blank slides apart, whose rows are all close.
    """
    small, large = sorted((a, b), key=len)
    sample = small[:: -(-len(small) // _COMPARED_ROWS)].astype(np.float32)
    lengths, center = (sample**2).sum(axis=1), sample.mean(axis=0)
    sample -= center  # or float32 would lose the small distances
    blocks = (large[at : at + 1024] - center for at in range(0, len(large), 1024))
    squares = np.hstack([(block**2).sum(axis=1) - 2 * sample @ block.T for block in blocks])
    squares = np.maximum(squares + (sample**2).sum(axis=1, keepdims=True), 0)
    squares = np.pad(squares, ((0, 0), (0, 1)), constant_values=np.inf)
    nearest, second = np.partition(squares, 1, axis=1)[:, :2].T
    close = nearest <= 2 * (1 - EQUAL_COSINE) * lengths
    distinct = nearest <= _DISTINCT_RATIO**2 * second
    enough = len(small) > 1 or len(large) == 1  # one row in common is no copy of a larger slide
    return bool(enough and close.mean() >= _CLOSE_SHARE and distinct.mean() >= _DISTINCT_SHARE)
