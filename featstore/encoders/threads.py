"""Thread pools, and the settings of the process while they encode."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from featstore.resources import allowed_cpus, keep_freed_memory
from featstore.runtime import Shared, set_threads, torch_defaults, torch_threads, usable_cores

__all__ = ["allowed_cpus", "one_thread_per_call", "thread_pool", "tuned_process", "usable_cores"]


@Shared
@contextmanager
def _one_blas_thread() -> Iterator[None]:
    # threadpoolctl lets only the thread that set OpenBLAS's limit lift it, and the last job to
    # end may be in another thread than the first.
    with ThreadPoolExecutor(1, "blas-limit") as owner:
        limits = owner.submit(threadpool_limits, 1, "blas").result()
        try:
            yield
        finally:
            owner.submit(limits.restore_original_limits).result()


@contextmanager
def tuned_process() -> Iterator[None]:
    """Sets the process up for extraction."""
    keep_freed_memory(128 << 20)
    with one_thread_per_call():
        yield


@contextmanager
def one_thread_per_call() -> Iterator[None]:
    """Our threads fill the cores, so no library may start its own."""
    with torch_defaults(), torch_threads(1), _one_blas_thread:
        yield


def thread_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """Threads whose torch calls each stay on one core."""
    return ThreadPoolExecutor(threads, name, initializer=set_threads, initargs=(1,))
