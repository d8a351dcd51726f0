"""The baseline that other tools run: OpenSlide and float32 torchvision, in batches of 8.

python -m benchmarks.plain_loop SLIDE SECONDS prints the steady rate in patches a second.
"""

import itertools
import sys
import time

import openslide
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms import v2


def steady_rate(path: str, seconds: float) -> float:
    model = torchvision.models.resnet50()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors")))
    model.fc = torch.nn.Identity()
    model.eval()
    scale = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    to_tensor = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), scale])
    slide = openslide.OpenSlide(path)
    downsample = 1 / float(slide.properties["openslide.mpp-x"])
    level = slide.get_best_level_for_downsample(downsample * 1.05)
    step, side = round(224 * downsample), round(224 * downsample / slide.level_downsamples[level])
    xs, ys = (range(size // 4, size * 3 // 4, step) for size in slide.dimensions)
    corners = itertools.cycle((x, y) for y in ys for x in xs)

    def batch() -> None:
        regions = [slide.read_region(next(corners), level, (side, side)) for _ in range(8)]
        images = [r.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for r in regions]
        with torch.inference_mode():
            model(torch.stack([to_tensor(image) for image in images]))

    for _ in range(4):
        batch()
    started, patches = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < seconds:
        batch()
        patches += 8
    return patches / spent


if __name__ == "__main__":
    print(steady_rate(sys.argv[1], float(sys.argv[2])))
