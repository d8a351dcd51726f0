"""What one pass over a store measures of each slide."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from featstore.errors import DamagedStoreError
from featstore.explore.codes import unit
from featstore.prefetch import read_ahead
from featstore.store import Store, StoredSlide

INKED_LOCATION = 0.02
"""A location counts as inked from this share of its patch."""

_MEAN_ROWS, _SAMPLE_ROWS, _SAMPLE_ROWS_EACH = 1024, 12_000, 256
_PERCENTILES = np.arange(0.5, 100)


@dataclass(frozen=True)
class Profile:
    """`mean` and the total `variance` are of as many of the slide's unit rows as were `averaged`.

    `sample` are (N, D) float16 features of the random `rows`. `sharpness` has 100 percentiles over
    the locations, `ink` is the share of inked ones, and `stain` the tissue's optical density. These
    three are `None` where the store does not have what they need.
    """

    slide: StoredSlide
    mean: np.ndarray
    variance: float
    averaged: int
    rows: np.ndarray
    sample: np.ndarray
    sharpness: np.ndarray | None
    ink: float | None
    stain: float | None


def profiles(store: Store, name: str, damage: dict[str, str]) -> Iterator[Profile]:
    """Of each slide that has the set. `damage` collects why any cannot be read."""
    ids = [record.id for record in store.records(damage) if record.rows and name in record.arrays]
    each = int(np.clip(_SAMPLE_ROWS // max(1, len(ids)), 1, _SAMPLE_ROWS_EACH))

    def read(slide_id: str) -> Profile | None:
        try:
            return _profile(store[slide_id], name, each)
        except DamagedStoreError as error:
            damage[slide_id] = str(error)
            return None

    return filter(None, read_ahead(read, ids, 2))


def _profile(slide: StoredSlide, name: str, sample_rows: int) -> Profile:
    stored = slide.array(name)
    order = np.random.default_rng(0).permutation(len(stored))
    values = unit(stored[order[:_MEAN_ROWS]])
    mean = values.mean(axis=0)
    variance = float(np.square(values - mean).sum()) / max(1, len(values) - 1)
    sharpness, ink = None, None
    if quality := slide.quality:
        ink = float(np.mean(quality["ink"] >= INKED_LOCATION))
        if np.isfinite(quality["sharpness"]).any():
            sharpness = np.nanpercentile(quality["sharpness"], _PERCENTILES)
    rows = order[:sample_rows].copy()
    return Profile(
        slide, mean, variance, len(values), rows, stored[rows], sharpness, ink, _stain(slide)
    )


def _stain(slide: StoredSlide) -> float | None:
    """The upper quartile of the tissue's optical density, which fat and lumens hardly move."""
    thumbnail, mask, record = slide.thumbnail, slide.mask, slide.record
    if thumbnail is None or mask is None or not (record.mask_mpp and record.thumbnail_mpp):
        return None
    size, ratio = thumbnail.shape[1::-1], record.thumbnail_mpp / record.mask_mpp
    extent = (0, 0, size[0] * ratio, size[1] * ratio)
    tissue = np.asarray(Image.fromarray(mask).transform(size, Image.Transform.EXTENT, extent))
    if not tissue.any():
        return None
    pixels = thumbnail[tissue]
    density = -np.log10(pixels[:: -(-len(pixels) // 50_000)].clip(1) / 255).mean(axis=1)
    return float(np.percentile(density, 75))
