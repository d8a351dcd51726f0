"""The device to encode on, and how to keep it busy."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, dtype

from featstore.encoders.resnet import CPU_BATCH, has_onednn
from featstore.errors import FeatstoreError, SettingsError

_MAX_READERS = 16  # more only wait for Python's lock; worker processes are the way on

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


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


def is_out_of_memory(error: RuntimeError) -> bool:
    """cuBLAS, cuDNN and torch's CPU allocator raise a plain `RuntimeError`."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and OMP_NUM_THREADS."""
    return min(torch.get_num_threads(), _allowed_cpus())


def _allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_devices(name: str) -> list[str]:
    """The devices that a machine's workers share out: all its GPUs, unless `name` picks one."""
    gpus = torch.cuda.device_count() if name in ("auto", "cuda") else 0
    return [f"cuda:{index}" for index in range(gpus)] or [name]


def pick_device(name: str = "auto", cores: int | None = None) -> Device:
    """`auto` is the first GPU if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise SettingsError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        cores = cores or usable_cores()
        # Without these instructions bfloat16 is emulated, and slower than float32.
        native = has_onednn() and torch.cpu._is_avx512_bf16_supported()
        fast = (torch.bfloat16,) if native else ()
        return Device(
            torch.device("cpu"), cores, min(max(2, cores // 4), _MAX_READERS), CPU_BATCH, fast
        )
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
    return Device(
        gpu,
        2,
        min(cores or _allowed_cpus(), _MAX_READERS),
        256 if memory > 20e9 else 64,
        fast_types,
    )


def keep_freed_memory(most: int) -> None:
    """From now on the process holds on to as many freed bytes."""
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers for the next batch. Given back to the system, as Dask asks of its
        # workers, each is faulted in again page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, most)
        libc.mallopt(_M_TOP_PAD, most // 16)
        # Threads that share a pool reuse each other's buffers, rather than each keep its own.
        libc.mallopt(_M_ARENA_MAX, max(1, _allowed_cpus() // 4))


@contextmanager
def tuned_process() -> Iterator[None]:
    """Sets the process up for extraction."""
    keep_freed_memory(128 << 20)
    with one_thread_per_call():
        yield


@contextmanager
def one_thread_per_call() -> Iterator[None]:
    """Our threads fill the cores, so no library may start its own. And float32 is not TF32."""
    threads, tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    products = torch.backends.cuda.matmul.allow_tf32
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = tf32, products
