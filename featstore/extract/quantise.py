"""`--precision int8`: where each encoder's ranges come from."""

import json
from collections import defaultdict
from collections.abc import Mapping
from importlib.resources import files

import torch

from featstore.encoders.device import pick_device
from featstore.encoders.embedder import Embedder
from featstore.encoders.resnet50.encoder import ResNet50
from featstore.encoders.resnet50.int8 import calibrate
from featstore.encoders.threads import thread_pool
from featstore.errors import FeatstoreError, SettingsError, SlideError
from featstore.extract.pipeline import Pipeline
from featstore.pixels.grid import spread_order
from featstore.pixels.inputs import Inputs
from featstore.pixels.patches import Patches, cutters_for, joined
from featstore.pixels.survey import survey
from featstore.runtime import has_onednn
from featstore.slides.slide import open_slide
from featstore.store import FeatureSpace
from featstore.units import CELL_UM

_LOCATIONS, _PER_SLIDE = 48, 12


def int8_device(device: str) -> str:
    if device not in ("auto", "cpu"):
        raise SettingsError("--precision int8 runs on CPUs. On a GPU the default is faster.")
    return "cpu"


def quantised(pipeline: Pipeline, known: FeatureSpace | None, inputs: Inputs) -> Pipeline:
    """The recipe with ranges: those `known`, or built in, or else measured on the first slides."""
    if others := [e.name for e in pipeline.encoders.values() if not isinstance(e, ResNet50)]:
        raise SettingsError(
            f"--precision int8 is for the standard ResNet-50, not {others[0]}. Leave it out."
        )
    if not has_onednn():
        raise FeatstoreError("--precision int8 needs an x86 CPU with AVX2. Leave it out here.")
    built_in = json.loads(
        files("featstore.encoders.resnet50").joinpath("int8_ranges.json").read_bytes()
    )
    ranges = {name: built_in.get(encoder.digest) for name, encoder in pipeline.encoders.items()}
    for name, stored in known.sets.items() if known else ():
        if name in ranges and stored.int8_ranges:
            ranges[name] = stored.int8_ranges
    if all(ranges.values()):
        return pipeline.with_ranges(ranges)
    patches = _sample(pipeline, inputs)
    for name, encoder in pipeline.encoders.items():
        assert isinstance(encoder, ResNet50)
        ranges[name] = ranges[name] or calibrate(encoder.tensors, patches[name])
    pipeline = pipeline.with_ranges(ranges)
    with Embedder(pipeline.encoders, pick_device("cpu")) as embedder:
        embedder.check(patches)  # before a store is made for an encoder that int8 would ruin
    return pipeline


def _sample(pipeline: Pipeline, inputs: Inputs) -> Mapping[str, torch.Tensor]:
    cut: dict[int, list[Patches]] = defaultdict(list)
    count = 0
    with thread_pool(2, "read") as readers:
        cutters = cutters_for(pipeline.views, pick_device("cpu"), readers)
        for source in sorted(inputs.sources, key=lambda source: source.id):
            try:
                with open_slide(source.path, mpp=source.mpp, fallback_mpp=inputs.mpp) as slide:
                    found = survey(slide, CELL_UM, pipeline.stain)
                    centers = found.centers[spread_order(found.centers)[:_PER_SLIDE]]
                    for split, cutter in cutters.items():
                        cut[split] += cutter.cut(found, centers)
            except (SlideError, OSError):
                continue  # it is reported in its turn
            if (count := count + len(centers)) >= _LOCATIONS:
                break
    if not (cut and all(cut.values())):
        raise FeatstoreError(
            "--precision int8 has to measure this encoder on real tissue, and found none. "
            "Start with some readable slides, or give --like a store that has its ranges."
        )
    return {name: pixels for parts in cut.values() for name, pixels in joined(parts).items()}
