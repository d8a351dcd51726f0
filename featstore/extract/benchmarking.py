"""`benchmark`: does this machine compute the right rows, how fast, and what holds it back."""

import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
import torch
from scipy import ndimage

from featstore.encoders.device import Device, pick_device
from featstore.encoders.embedder import Embedder
from featstore.encoders.encoder import MIXED
from featstore.encoders.loading import EncoderChoice
from featstore.encoders.resnet50.weights import DEFAULT_ENCODER
from featstore.encoders.threads import thread_pool, tuned_process
from featstore.errors import FeatstoreError
from featstore.extract.job import extract
from featstore.extract.pipeline import Pipeline, choose_pipeline
from featstore.extract.probe import STAINS
from featstore.pixels.grid import spread_order
from featstore.pixels.inputs import SlidePaths, gather
from featstore.pixels.patches import PatchCutter, joined
from featstore.pixels.settings import SCALES
from featstore.pixels.survey import survey
from featstore.slides.discovery import SlideSource
from featstore.slides.slide import open_slide
from featstore.store import StoredSlide, open_store
from featstore.store.space import EQUAL_COSINE, lowest_cosine
from featstore.units import CELL_UM

_COMPARED_ROWS = 12
_ENCODER_SECONDS = 3


@dataclass(frozen=True)
class BenchmarkResult:
    """Rates are embeddings a second; there are three to a location.

    `lowest_cosine` compares stored rows with float32 rows from the CPU.
    """

    device: str
    arithmetic: dict[str, str]
    synthetic: bool
    embeddings: int
    lowest_cosine: float
    ok: bool
    slides_to_store: float
    encoder_alone: float
    feeding_alone: float
    stages: dict[str, float]
    advice: str | None


def benchmark(
    slides: SlidePaths = (),
    *,
    encoder: EncoderChoice = DEFAULT_ENCODER,
    device: str = "auto",
    mpp: float | None = None,
    log: Callable[[str], None] = lambda message: None,
) -> BenchmarkResult:
    """Extract `slides`, or synthetic ones, on one device into a store that is then thrown away.

    Parameters
    ----------
    slides
        Files, or folders that are searched.
    encoder, device, mpp
        As in `extract`.
    log
        Is called with each message.
    """
    target, pipeline = pick_device(device), choose_pipeline(SCALES, encoder)
    with tempfile.TemporaryDirectory() as work:
        given = slides or _synthetic_slides(Path(work), target.is_gpu)
        log(f"Extracting {'your' if slides else 'synthetic'} slides on {target.torch}.")
        store = Path(work, "store.zarr")
        summary = extract(
            given, store, scales=SCALES, encoder=encoder, device=str(target.torch), mpp=mpp
        )
        if not summary.extracted or summary.errors:
            raise FeatstoreError("\n".join(summary.errors.values()) or "The slides have no tissue.")
        sources = [s for s in gather(given).sources if s.id in summary.extracted]
        log("Timing the encoder and its feeding apart, and comparing with float32 on the CPU.")
        with tuned_process():
            feeding = feeding_rate(sources, pipeline, target, mpp)
            patches, cosine = _compare(sources[0], open_store(store)[sources[0].id], pipeline)
            encoding = _encoder_rate(patches, pipeline, target, summary.arithmetic["10x"])
    return BenchmarkResult(
        device=torch.cuda.get_device_name(target.torch) if target.is_gpu else "cpu",
        arithmetic=summary.arithmetic,
        synthetic=not slides,
        embeddings=summary.embeddings,
        lowest_cosine=cosine,
        ok=cosine >= EQUAL_COSINE,
        slides_to_store=summary.embeddings / summary.seconds,
        encoder_alone=encoding,
        feeding_alone=feeding,
        stages=summary.stages,
        advice=summary.advice,
    )


def feeding_rate(
    sources: Sequence[SlideSource], pipeline: Pipeline, device: Device, mpp: float | None = None
) -> float:
    """Patches a second from the files to the device: all that comes before the encoder."""
    started, patches = time.perf_counter(), 0
    with thread_pool(device.readers, "read") as readers:
        cutter = PatchCutter(pipeline.views, device, readers)
        for source in sources:
            with open_slide(source.path, fallback_mpp=mpp) as slide:
                found = survey(slide, CELL_UM, pipeline.stain)
                patches += sum(len(step.rows) for step in cutter.cut(found, found.centers))
    if device.is_gpu:
        torch.cuda.synchronize(device.torch)
    return patches * len(pipeline.scales) / (time.perf_counter() - started)


def _compare(
    source: SlideSource, stored: StoredSlide, pipeline: Pipeline
) -> tuple[torch.Tensor, float]:
    """Some of the slide's 10× patches, and the lowest cosine of their stored rows at any scale."""
    cpu, geometry = pick_device("cpu"), stored.record.level0
    centers = (stored.centers * geometry.mpp).round().astype(np.int64)
    chosen = spread_order(centers)[:_COMPARED_ROWS]
    with (
        open_slide(source.path, fallback_mpp=geometry.mpp[0]) as slide,
        thread_pool(cpu.readers, "read") as readers,
        Embedder(pipeline.encoders, cpu, "float32") as embedder,
    ):
        cutter = PatchCutter(pipeline.views, cpu, readers)
        steps = list(cutter.cut(survey(slide, CELL_UM, pipeline.stain), centers[chosen]))
        rows = chosen[np.concatenate([step.rows for step in steps])]
        pixels = joined(steps)
        exact = embedder.exactly(pixels)
    return pixels["10x"], min(lowest_cosine(stored.features(s)[rows], exact[s]) for s in exact)


def _encoder_rate(patches: torch.Tensor, pipeline: Pipeline, device: Device, used: str) -> float:
    patches = patches.to(device.torch)
    batch = torch.stack(list(itertools.islice(itertools.cycle(patches), device.batch)))

    def run() -> int:
        queued = [embedder.submit("10x", batch, lambda _: None) for _ in range(4 * device.streams)]
        return sum(future.result() or len(batch) for future in queued)

    with Embedder({"10x": pipeline.encoders["10x"]}, device) as usual:
        embedder = usual if MIXED.name in used else usual.for_small_slides
        embedder.check({"10x": patches})
        run()
        started, done = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < _ENCODER_SECONDS:
            done += run()
        return done / spent


def _synthetic_slides(folder: Path, gpu: bool) -> list[Path]:
    """20× JPEG pyramids, enough to keep the device busy for some seconds."""
    count, side = (16, 30_720) if gpu else (1, 9_216)
    paths = [folder / f"synthetic-{number}.svs" for number in range(count)]
    tile = simplejpeg.encode_jpeg(_synthetic_tile(), 80, "RGB", "420")
    with tifffile.TiffWriter(paths[0], bigtiff=True) as file:
        for level in (1, 4, 16):
            file.write(
                itertools.repeat(tile, (-(-side // level // 240)) ** 2),
                shape=(side // level, side // level, 3),
                dtype=np.uint8,
                tile=(240, 240),
                compression="jpeg",
                description="Aperio-style synthetic slide|MPP = 0.5021",
                metadata=None,
            )
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    return paths


def _synthetic_tile() -> np.ndarray:
    """Blots of haematoxylin on eosin. A regular pattern would leave the range of 8 bits."""
    rng = np.random.default_rng(0)

    def clouds(grain: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(rng.standard_normal((240, 240)), grain, mode="wrap")
        return noise / noise.std()

    haematoxylin = (clouds(5) - 1).clip(0, 0.5) * (2 + 0.6 * clouds(1))
    eosin = 0.5 + 0.2 * clouds(8) + 0.12 * clouds(1.5)
    return (255 * np.exp(-np.dstack([haematoxylin, eosin]).clip(0) @ STAINS)).astype(np.uint8)
