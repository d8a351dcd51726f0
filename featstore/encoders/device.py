"""The device to encode on, and how to keep it busy."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, dtype

from featstore.encoders.threads import allowed_cpus, usable_cores
from featstore.errors import FeatstoreError, SettingsError
from featstore.runtime import has_bfloat16

CPU_BATCH = 4
"""One small batch per core stays in that core's cache, and no core waits for another."""

_MAX_READERS = 16  # more only wait for Python's lock; worker processes are the way on


@dataclass(frozen=True)
class Device:
    """`streams` threads encode a batch each, while `readers` threads decode pixels."""

    torch: torch.device
    streams: int
    readers: int
    batch: int
    fast_types: tuple[dtype, ...]
    """Types quicker than float32 here, in the order in which to try them."""

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"

    def upload(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if not self.is_gpu:
            return tensor.to(self.torch)
        # torch keeps pinned buffers in a pool, and reuses one only after its copy is done.
        with torch.cuda.device(self.torch):  # or pinning would open a context on the first GPU
            return tensor.pin_memory().to(self.torch, non_blocking=True)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Lets this thread's work on a GPU run beside that of others, after what is queued now."""
        if not self.is_gpu:
            yield
            return
        stream = _stream_of(self.torch, threading.current_thread().name)
        stream.wait_stream(torch.cuda.default_stream(self.torch))
        with torch.cuda.stream(stream):
            yield


@cache
def _stream_of(gpu: torch.device, thread: str) -> torch.cuda.Stream:
    """Always the same one, since torch keeps a pool of memory for each."""
    return torch.cuda.Stream(gpu)


def is_out_of_memory(error: RuntimeError) -> bool:
    """cuBLAS, cuDNN and torch's CPU allocator raise a plain `RuntimeError`."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def worker_devices(name: str) -> list[str]:
    """The devices that a machine's workers share out: all its GPUs, unless `name` picks one."""
    gpus = torch.cuda.device_count() if name in ("auto", "cuda") else 0
    return [f"cuda:{index}" for index in range(gpus)] or [name]


def pick_device(name: str = "auto", cores: int | None = None) -> Device:
    """`auto` is the first GPU if there is one, and otherwise the CPU."""
    if name == "auto":
        # This counts GPUs that torch cannot use too, so that nobody gets the CPU by surprise.
        name = "cuda" if torch.cuda.device_count() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise SettingsError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        cores = cores or usable_cores()
        fast = (torch.bfloat16,) if has_bfloat16() else ()
        return Device(
            torch.device("cpu"), cores, min(max(2, cores // 4), _MAX_READERS), CPU_BATCH, fast
        )
    gpu = torch.device("cuda", int(index or 0))
    if gpu.index >= (found := torch.cuda.device_count()):
        raise FeatstoreError(
            f"There is no device {name}: torch sees {found} GPU(s). "
            "Check the driver with nvidia-smi, or use --device cpu."
        )
    _require_working(gpu)
    # float16 is as fast as bfloat16 and eight times as precise, but can overflow.
    both = torch.cuda.get_device_capability(gpu) >= (8, 0)
    fast_types = (torch.float16, torch.bfloat16) if both else (torch.float16,)
    memory = torch.cuda.get_device_properties(gpu).total_memory
    return Device(
        gpu,
        2,
        min(cores or allowed_cpus(), _MAX_READERS),
        256 if memory > 20e9 else 64,
        fast_types,
    )


def _require_working(gpu: torch.device) -> None:
    """Runs one kernel, which shows whether this build of torch suits the GPU and its driver."""
    try:
        torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        way_out = "See what else uses it with nvidia-smi"
        if any(sign in cause for sign in ("driver", "no kernel image")):
            way_out = (
                f"This torch is built for CUDA {torch.version.cuda}. For a driver before 580, or a "
                "V100 or older GPU, install torch's cu126 build from pytorch.org; for a B200 or "
                "RTX 50, its cu130 build"
            )
        raise FeatstoreError(
            f"The GPU {gpu} cannot be used: {cause}. {way_out}. Or use --device cpu."
        ) from error
