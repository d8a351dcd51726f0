"""Independent computations of what featstore should give."""

from functools import cache

import numpy as np
import openslide
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


@cache
def hub_tensors(name="timm/resnet50.tv_in1k"):
    return load_file(hf_hub_download(name, "model.safetensors"))


def torchvision_embeddings(patches, tensors=None):
    """Of (N, 224, 224, 3) pixels from 0 to 255, in float32."""
    model = torchvision.models.resnet50()
    model.load_state_dict(tensors or hub_tensors())
    model.fc = torch.nn.Identity()
    batch = torch.tensor(np.asarray(patches), dtype=torch.float32).permute(0, 3, 1, 2) / 255
    scale = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        return model.eval()(scale(batch)).numpy()


def area_means(image, left, top, ratio, side):
    """`side` × `side` means of squares `ratio` px wide, from a corner that may be fractional."""
    values = image.astype(np.float64)
    for start in (top, left):
        running = np.concatenate([np.zeros_like(values[:1]), values.cumsum(axis=0)])
        edges = start + ratio * np.arange(side + 1)
        whole = np.minimum(edges.astype(int), len(values) - 1)
        integral = running[whole] + values[whole] * (edges - whole)[:, None, None]
        values = (np.diff(integral, axis=0) / ratio).swapaxes(0, 1)
    return values


def level0_patch(path, center, patch_mpp, slide_mpp):
    """A 224 px patch around a centre in level-0 pixels, by OpenSlide, white beyond the edge."""
    ratio = patch_mpp / slide_mpp
    corner = np.asarray(center) - 112 * ratio
    origin = np.floor(corner).astype(int)
    with openslide.OpenSlide(path) as slide:
        rgba = np.asarray(slide.read_region(origin.tolist(), 0, (int(224 * ratio) + 3,) * 2))
    rgb = np.where(rgba[..., 3:] == 0, 255, rgba[..., :3])
    return area_means(rgb, *(corner - origin), ratio, 224)


def cosines(a, b):
    return torch.cosine_similarity(torch.tensor(a).double(), torch.tensor(b).double()).numpy()
