"""One peer's extraction, run by that peer's own Python. It prints a JSON object last.

peer_job.py PEER WEIGHTS OUT BATCH SLIDE...   10×, then 5× and 2.5×, each on a grid of its own
peer_job.py PEER WEIGHTS OUT best SLIDE       finds the fastest batch size
peer_job.py vit NAME OUT BATCH SLIDE         LazySlide with a timm ViT at 20×
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet(weights: str) -> torch.nn.Module:
    model = torchvision.models.resnet50()
    model.load_state_dict(load_file(weights))
    model.fc = torch.nn.Identity()
    return model.eval()


def lazyslide_job(model: torch.nn.Module, slide: str, mpp: float, batch: int, out: Path) -> int:
    import lazyslide
    from torchvision.transforms import v2
    from wsidata import open_wsi

    steps = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)
    wsi = open_wsi(slide, store=str(out.with_suffix(".zarr")))
    lazyslide.pp.find_tissues(wsi)
    lazyslide.pp.tile_tissues(wsi, 224, mpp=mpp)
    features = lazyslide.tl.feature_extraction(
        wsi,
        model,
        model_name="encoder",
        transform=v2.Compose(steps),
        batch_size=batch,
        device="cpu",
        return_features=True,
    )
    wsi.write()
    return len(features)


def tiatoolbox_job(model: torch.nn.Module, slide: str, mpp: float, batch: int, out: Path) -> int:
    import zarr
    from tiatoolbox.models.architecture.vanilla import CNNBackbone
    from tiatoolbox.models.engine.deep_feature_extractor import DeepFeatureExtractor

    backbone = CNNBackbone("resnet50")
    backbone.feat_extract = torch.nn.Sequential(*list(model.children())[:-2])
    backbone.preproc_func = lambda rgb: (np.float32(rgb) / 255 - MEAN) / STD
    written = DeepFeatureExtractor(backbone, batch_size=batch, verbose=False).run(
        [Path(slide)],
        patch_mode=False,
        input_resolutions=[{"units": "mpp", "resolution": mpp}],
        patch_input_shape=(224, 224),
        stride_shape=(224, 224),
        save_dir=out,
        output_type="zarr",
    )
    return zarr.open(str(next(iter(written.values()))), mode="r")["features"].shape[0]


def vit_job(name: str, out: str, batch: str, slide: str) -> dict:
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True, img_size=224).eval()
    return {"embeddings": lazyslide_job(model, slide, 0.5, int(batch), Path(out, "slide"))}


def main(peer: str, weights: str, out: str, batch: str, *slides: str) -> dict:
    if peer == "vit":
        return vit_job(weights, out, batch, *slides)
    job, model = {"lazyslide": lazyslide_job, "tiatoolbox": tiatoolbox_job}[peer], resnet(weights)
    if batch == "best":
        seconds = {}
        for run, size in enumerate((8, 2, 4, 8, 16, 32)):  # the first only warms up
            started = time.perf_counter()
            job(model, slides[0], 1, size, Path(out, str(run)))
            seconds[size] = time.perf_counter() - started
        return {"batch": min(seconds, key=seconds.get)}
    stages = []
    for mpp in (1, 2, 4):
        places = [Path(out, f"{mpp}-{number}") for number in range(len(slides))]
        count = sum(job(model, s, mpp, int(batch), p) for s, p in zip(slides, places, strict=True))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        cpu = sum(os.times()[:4])
        stages.append({"embeddings": count, "ended": time.time(), "peak_gb": peak, "cpu": cpu})
    return {"stages": stages}


if __name__ == "__main__":
    print("\n" + json.dumps(main(*sys.argv[1:])))
