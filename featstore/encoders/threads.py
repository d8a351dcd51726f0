"""How many threads a job may use, and the settings of the process while it runs."""

import ctypes
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def usable_cores() -> int:
    """Physical cores, within this process's affinity and OMP_NUM_THREADS."""
    return min(torch.get_num_threads(), allowed_cpus())


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
        libc.mallopt(_M_ARENA_MAX, max(1, allowed_cpus() // 4))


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


def thread_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """Threads whose torch calls each stay on one core."""
    return ThreadPoolExecutor(threads, name, initializer=torch.set_num_threads, initargs=(1,))
