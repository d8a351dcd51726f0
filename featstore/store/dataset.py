"""A store as a torch Dataset. This is the one module of the store that loads torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from featstore.store.regions import resolve_region, rows_in_region
from featstore.store.slide import StoredSlide


class BagDataset(torch.utils.data.Dataset):
    """One item per slide: `slide`, (N, D) float32 `features`, (N, 2) `centers`, and any `label`.

    Slides without a row in the region are left out. `slide_ids` names the others, in order.
    """

    def __init__(
        self,
        slides: Sequence[StoredSlide],
        feature_set: str,
        labels: Mapping[str, Any] | None,
        region: str | None,
    ) -> None:
        region = resolve_region(slides, region)
        found = ((slide, rows_in_region(slide, region)) for slide in slides)
        self._bags = [(slide, rows) for slide, rows in found if rows is not None and rows.any()]
        self._set, self._labels = feature_set, labels
        self.slide_ids = [slide.id for slide, _ in self._bags]

    def __len__(self) -> int:
        return len(self._bags)

    def __getitem__(self, index: int) -> dict[str, Any]:
        slide, rows = self._bags[index]
        features = slide.features(self._set, np.float16)
        bag = {
            "slide": slide.id,
            "features": torch.from_numpy(features if rows.all() else features[rows]).float(),
            "centers": torch.from_numpy(slide.centers[rows]),
        }
        return bag if self._labels is None else bag | {"label": self._labels[slide.id]}
