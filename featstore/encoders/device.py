"""The device to encode on, and how to keep it busy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from featstore.encoders.resnet import has_onednn
from featstore.errors import FeatstoreError, SettingsError


@dataclass(frozen=True)
class Device:
    """`streams` threads encode a batch each, while `readers` threads decode pixels."""

    torch: torch.device
    streams: int
    readers: int
    batch: int
    fast_types: tuple[torch.dtype, ...]
    """Types quicker than float32 here, in the order in which to try them."""

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"

    def upload(self, values: np.ndarray) -> "torch.Tensor":
        tensor = torch.from_numpy(values)
        # torch keeps pinned buffers in a pool, and reuses one only after its copy is done.
        return (tensor.pin_memory() if self.is_gpu else tensor).to(self.torch, non_blocking=True)


def pick_device(name: str = "auto") -> Device:
    """`auto` is the first GPU if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise SettingsError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(torch.get_num_threads(), allowed or 1)
    if kind == "cpu":
        # Without these instructions bfloat16 is emulated, and slower than float32.
        native = has_onednn() and torch.cpu._is_avx512_bf16_supported()
        # One small batch per core stays in that core's cache, and no core waits for another.
        fast = (torch.bfloat16,) if native else ()
        return Device(torch.device("cpu"), cores, max(2, cores // 4), 4, fast)
    gpu = torch.device("cuda", int(index or 0))
    if gpu.index >= (found := torch.cuda.device_count()):
        raise FeatstoreError(
            f"There is no device {name}: torch sees {found} GPU(s). "
            "Check the driver with nvidia-smi, or use --device cpu."
        )
    # float16 is as fast as bfloat16 and eight times as precise, but can overflow.
    both = torch.cuda.get_device_capability(gpu) >= (8, 0)
    fast_types = (torch.float16, torch.bfloat16) if both else (torch.float16,)
    memory = torch.cuda.get_device_properties(gpu).total_memory
    return Device(gpu, 2, allowed or 2, 256 if memory > 20e9 else 64, fast_types)


@contextmanager
def one_thread_per_call() -> Iterator[None]:
    """Our threads fill the cores, so torch must not start its own. And float32 must be float32."""
    threads, tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = tf32
