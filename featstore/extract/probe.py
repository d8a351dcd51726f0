"""The probe: fixed, generated slides whose embeddings show that two machines compute alike.

Stores keep these embeddings, so the pictures must never change.
"""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
from torch import Tensor

from featstore.encoders.embedder import Embedder
from featstore.extract.pipeline import Pipeline
from featstore.pixels.patches import cutters_for, joined
from featstore.pixels.survey import survey
from featstore.slides.reader import ArrayReader
from featstore.slides.slide import Slide
from featstore.store import Geometry
from featstore.units import CELL_UM

PROBE_ADVICE = "Use the versions of featstore and torch that made it, or write to a new store."

_SLIDES = ((0.61, 1.0, 1.0), (0.83, 1.7, 0.6), (1.0, 0.6, 1.4))  # µm/px, fineness, darkness
_SIDE_UM = 384
_CENTER = np.array([[192, 192]])
STAINS = np.array([[0.62, 0.73, 0.28], [0.16, 0.93, 0.33]], np.float32)


def compute_probe(
    pipeline: Pipeline, embedder: Embedder, readers: Executor
) -> dict[str, np.ndarray]:
    """Per feature set, (3, D) float32."""
    if pipeline.stain.method == "staintools":  # it never gives the same pixels twice
        pipeline = replace(pipeline, stain=replace(pipeline.stain, method="vahadane"))
    stain = pipeline.stain
    surveys = list(
        readers.map(lambda look: survey(_slide(*look), CELL_UM, stain, tissue_rule=1), _SLIDES)
    )
    patches: dict[str, Tensor] = {}
    for cutter in cutters_for(pipeline.views, embedder.device, readers).values():
        patches |= joined(p for found in surveys for p in cutter.cut(found, _CENTER))
    return embedder.exactly(patches)


def _slide(mpp: float, fineness: float, darkness: float) -> Slide:
    return Slide(ArrayReader(_pattern(mpp, fineness, darkness)), Geometry(mpp=(mpp, mpp)))


def _pattern(mpp: float, fineness: float, darkness: float) -> np.ndarray:
    """(H, W, 3) uint8, 384 µm square: dots of haematoxylin on waves of eosin."""
    x = np.arange(round(_SIDE_UM / mpp), dtype=np.float32) * mpp * fineness
    y = x[:, None]
    dots = np.sin(x / 3.1 + 2 * np.sin(y / 17)) * np.sin(y / 2.7 + 2 * np.sin(x / 23))
    haematoxylin = 3 * np.maximum(dots - 0.45, 0) * (1 + 0.3 * np.sin(x / 41))
    eosin = (0.5 + 0.4 * np.sin(x / 11 + y / 7 + 3 * np.sin(y / 37))) / (1 + 4 * haematoxylin)
    density = haematoxylin[..., None] * STAINS[0] + eosin[..., None] * STAINS[1]
    return (255 * np.exp(-darkness * density)).round().astype(np.uint8)
