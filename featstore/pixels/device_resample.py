"""`area_average` on a GPU, which leaves the host only the decoding."""

import time
import timeit
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from featstore.encoders.device import Device
from featstore.pixels.canvas import Canvas
from featstore.pixels.resample import Span, area_average, area_weights
from featstore.slides.reader import Box


@cache
def resamples_well(device: Device) -> bool:
    """Whether this is a GPU that gives the host's pixels, and takes less of the host's time."""
    if not device.is_gpu:
        return False
    span = Span(0, 896, 1.99)
    noise = np.random.default_rng(0).integers(256, size=(span.last, span.last, 3), dtype=np.uint8)
    on_host = partial(area_average, noise, span, span)

    def on_device() -> Tensor:
        return _area_average(device.upload(noise), span, span, device)

    try:
        error = np.abs(on_device().permute(1, 2, 0).floor().cpu().numpy() - on_host())
        host, gpu = (
            min(timeit.repeat(way, timer=time.thread_time, repeat=3, number=1))
            for way in (on_host, on_device)
        )
    except RuntimeError:
        return False
    return bool(error.max() <= 1 and error.mean() < 0.01 and gpu <= host)


def read_on_device(canvas: Canvas, box: Box, device: Device) -> tuple[Tensor, list[Box]]:
    """`Canvas.read` as (3, H, W) uint8. A mean that ends in a half may round the other way."""
    image = torch.empty((3, *box.shape), dtype=torch.uint8, device=device.torch)
    damage = []
    for block in canvas.blocks(box):
        source = device.upload(np.require(block.source, requirements=["C", "W"]))
        image[:, *block.box.within(box)] = _area_average(source, block.rows, block.columns, device)
        damage += block.damage
    return image, damage


def _area_average(source: Tensor, rows: Span, columns: Span, device: Device) -> Tensor:
    """(H, W, 3) uint8 to (3, h, w), whose fractions are still to be cut off."""
    if rows.ratio == columns.ratio == 1:
        return source.permute(2, 0, 1)
    reduced = _weighted_sums(source.float(), rows, device).permute(1, 2, 0).contiguous()
    return _weighted_sums(reduced, columns, device).add_(0.5).permute(1, 2, 0)


def _weighted_sums(values: Tensor, span: Span, device: Device) -> Tensor:
    """Resamples the first axis. An embedding bag is a sparse matrix product in one kernel."""
    sources, starts, shares = _weights(span, device)
    sums = embedding_bag(sources, values.flatten(1), starts, mode="sum", per_sample_weights=shares)
    return sums.unflatten(1, values.shape[1:])


@lru_cache(maxsize=1024)
def _weights(span: Span, device: Device) -> list[Tensor]:
    matrix = area_weights(span, 1)
    return [device.upload(part) for part in (matrix.indices, matrix.indptr[:-1], matrix.data)]
