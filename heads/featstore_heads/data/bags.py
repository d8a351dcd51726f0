"""What a head trains on: labelled bags of rows, one bag per slide."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from featstore.store import StoredSlide
from featstore_heads.data.rows import RowReader, widen
from featstore_heads.data.summaries import summarise

_SCATTER_BLOCK = 4096
_HELD_BLOCK = 4096


@dataclass(frozen=True, eq=False)
class Bag:
    """The rows of one slide that carry a label. `rows` are positions in the slide, ascending."""

    slide: StoredSlide
    rows: np.ndarray
    label: int
    patient: str
    value: tuple[float, ...] = ()

    def of(self, values: np.ndarray) -> np.ndarray:
        """The bag's part of an array that has one entry per row of the slide."""
        return values if len(self.rows) == len(values) else values[self.rows]

    def summary(self, reader: RowReader, rows: np.ndarray) -> np.ndarray:
        """Of the bag's own float16 `rows`. The reader keeps it for other folds and targets."""
        if self.key not in reader.summaries:
            reader.summaries[self.key] = summarise(rows)
        return reader.summaries[self.key]

    @cached_property
    def key(self) -> tuple[str, int]:
        return self.slide.id, xxhash.xxh3_64_intdigest(self.rows.tobytes())


def summaries_of(bags: Sequence[Bag], reader: RowReader) -> list[np.ndarray]:
    """Reads only the slides whose summaries the reader lacks."""
    new = [bag for bag in bags if bag.key not in reader.summaries]
    for bag, rows in zip(new, reader.read(bag.slide for bag in new), strict=True):
        bag.summary(reader, bag.of(rows))
    return [reader.summaries[bag.key] for bag in bags]


@dataclass(frozen=True)
class Moments:
    """Each bag's mean (B, D), and the scatter (D, D) of `count` rows about their bag's mean."""

    means: np.ndarray
    scatter: np.ndarray
    count: int


def fair_share(sizes: Sequence[int] | np.ndarray, total: int) -> int:
    """The most rows that each bag may give, so that all together give about `total`."""
    ordered = np.sort(sizes)
    left = total - np.concatenate([[0], np.cumsum(ordered[:-1])])
    shares = left // np.arange(len(ordered), 0, -1)
    short = shares < ordered
    return max(1, int(shares[short.argmax()])) if short.any() else int(ordered[-1])


def scatter_share(sizes: Sequence[int]) -> int:
    """How many rows each bag gives to the estimate of how rows vary within a slide.

    More than a sixteenth of a large cohort's rows would cost more than reading them all.
    """
    return fair_share(sizes, int(np.clip(sum(sizes) // 16, 24_576, 65_536)))


def spread_out(size: int, most: int) -> np.ndarray:
    """At most `most` positions below `size`, evenly spaced."""
    count = min(size, most)
    return (2 * np.arange(count) + 1) * size // (2 * count)


class Part:
    """Bags that train, validate or test together in every fold, so that folds share their sums."""

    def __init__(self, bags: Sequence[Bag], reader: RowReader, share: int) -> None:
        self.bags = bags
        self.reader = reader
        self.dim = bags[0].slide.space.sets[reader.set_name].dim
        self._share = share

    @cached_property
    def moments(self) -> Moments:
        return self._moments(lambda _, rows: mean_row(rows))

    @cached_property
    def summaries(self) -> list[np.ndarray]:
        """Each bag's. The same pass over the rows gives the `moments`."""
        found = []

        def mean(bag: Bag, rows: np.ndarray) -> np.ndarray:
            found.append(bag.summary(self.reader, rows))
            return found[-1][: self.dim]

        self.moments = self._moments(mean)
        return found

    def _moments(self, mean_of: Callable[[Bag, np.ndarray], np.ndarray]) -> Moments:
        means = np.empty((len(self.bags), self.dim), np.float32)
        scatter = np.zeros((self.dim, self.dim), np.float32)
        count = sum(min(len(bag.rows), self._share) for bag in self.bags)
        block = np.empty((min(count, _SCATTER_BLOCK + self._share), self.dim), np.float32)
        filled = 0
        slides = self.reader.read(bag.slide for bag in self.bags)
        for bag, mean, stored in zip(self.bags, means, slides, strict=True):
            rows = bag.of(stored)
            mean[:] = mean_of(bag, rows)
            picked = rows[spread_out(len(rows), self._share)]
            if filled + len(picked) > len(block):
                scatter += block[:filled].T @ block[:filled]
                filled = 0
            centred = widen(picked, block[filled : filled + len(picked)])
            centred -= mean
            filled += len(picked)
        scatter += block[:filled].T @ block[:filled]
        return Moments(means, scatter, count)


def mean_row(rows: np.ndarray) -> np.ndarray:
    """The (D,) float32 mean of (N, D) float16 rows."""
    pieces = (widen(rows[start : start + 64]) for start in range(0, len(rows), 64))
    return np.sum([piece.sum(axis=0) for piece in pieces], axis=0) / np.float32(len(rows))


class Bags:
    """The training or validation slides of one fold in one feature set. Rows are read on demand.

    `labels`, `sizes` and `weights` have one entry per bag. Rows are numbered through all bags.
    """

    def __init__(self, parts: Sequence[Part], classes: int) -> None:
        self.parts = parts
        self.classes = classes
        self.dim = parts[0].dim
        self._reader = parts[0].reader
        self._bags = [bag for part in parts for bag in part.bags]
        self.labels = np.array([bag.label for bag in self._bags])
        self.sizes = np.array([len(bag.rows) for bag in self._bags])
        self._starts = np.cumsum(self.sizes) - self.sizes

    def __len__(self) -> int:
        return len(self._bags)

    @property
    def values(self) -> np.ndarray:
        """(B, 1) measurements, or (B, 2) times and events."""
        return np.array([bag.value for bag in self._bags])

    @property
    def slide_ids(self) -> list[str]:
        return [bag.slide.id for bag in self._bags]

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each bag's (N, D) float32 rows."""
        slides = self._reader.read(bag.slide for bag in self._bags)
        return (widen(bag.of(rows)) for bag, rows in zip(self._bags, slides, strict=True))

    @cached_property
    def weights(self) -> np.ndarray:
        """Sums to 1: equal for classes, for a class's patients, and for a patient's slides."""
        slides = Counter((bag.label, bag.patient) for bag in self._bags)
        patients = Counter(label for label, _ in slides)
        shares = [1 / (patients[b.label] * slides[b.label, b.patient]) for b in self._bags]
        return np.array(shares) / len(patients)

    def owners(self, numbers: np.ndarray) -> np.ndarray:
        """The bag that each numbered row is in."""
        return np.searchsorted(self._starts, numbers, side="right") - 1

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The numbers of random rows, with bags chosen by their weights."""
        chosen = rng.choice(len(self), count, p=self.weights)
        return self._starts[chosen] + rng.integers(self.sizes[chosen])

    def draw_from(self, bag: int, most: int, rng: np.random.Generator) -> np.ndarray:
        """The numbers of at most `most` different rows of one bag."""
        size = self.sizes[bag]
        return self._starts[bag] + rng.choice(size, min(size, most), replace=False)

    def spread(self, total: int) -> np.ndarray:
        """The numbers of about `total` rows, shared fairly among the bags, in the bags' order."""
        share = fair_share(self.sizes, total)
        bags = zip(self._starts, self.sizes, strict=True)
        return np.concatenate([start + spread_out(size, share) for start, size in bags])

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """The numbered rows, as (N, D) float16. Each slide is read once."""
        taken = np.empty((len(numbers), self.dim), np.float16)
        owners = self.owners(numbers)
        order = np.argsort(owners, kind="stable")
        touched, firsts = np.unique(owners[order], return_index=True)
        slides = self._reader.read(self._bags[index].slide for index in touched)
        for index, places, rows in zip(touched, np.split(order, firsts[1:]), slides, strict=True):
            taken[places] = rows[self._bags[index].rows[numbers[places] - self._starts[index]]]
        return taken

    def batches(self, numbers: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbered rows in order, as float16 (size, D) with their labels.

        Slides that do not fit in memory are read once per block. The batches stay the same.
        """
        start = 0
        while start < len(numbers):
            held = all(self._reader.holds(bag.slide) for bag in self._bags)
            first_or_held = held or not start  # the first block may bring every slide in
            most = _HELD_BLOCK if first_or_held else self._reader.block_bytes // (2 * self.dim)
            block = numbers[start : start + max(1, most // size) * size]
            rows, labels = self.take(block), self.labels[self.owners(block)]
            for at in range(0, len(block), size):
                yield rows[at : at + size].copy(), labels[at : at + size]
            del rows  # before the next block is allocated
            start += len(block)
