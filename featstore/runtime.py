"""What torch can do on this CPU, and the settings of torch that featstore runs under.

The caller may be a notebook with settings of its own. It gets them back when the last job ends.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch

from featstore.resources import allowed_cpus

Value = TypeVar("Value")

_this_thread = threading.local()


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulated, it is slower than float32."""
    return _uses_avx512() and torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    """Whether it has matrix units for bfloat16, beside which any layer in float32 is slow."""
    return has_bfloat16() and torch.cpu._init_amx()


def has_onednn() -> bool:
    """Whether oneDNN's x86 kernels are in use. This follows ATEN_CPU_CAPABILITY."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def _uses_avx512() -> bool:
    """Unlike the CPU's own flags, this follows ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # true from plain AVX-512 on
    )


class Shared(Generic[Value]):
    """A process-wide context for jobs that overlap: the first enters it, and the last leaves it."""

    def __init__(self, context: Callable[[], AbstractContextManager[Value]]) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._users = 0

    def __enter__(self) -> Value:
        with self._lock:
            if not self._users:
                self._value = self._held.enter_context(self._context())
            self._users += 1
            return self._value

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.close()


@contextmanager
def overridden(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@Shared
@contextmanager
def _true_float32() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    levels = backends, cudnn, cudnn.conv, backends.cuda.matmul, onednn.conv, onednn.matmul
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # Parents first. A level that inherits is not written, or it would stop inheriting.
        for level in levels:
            if level.fp32_precision != "ieee":
                undo.enter_context(overridden(level, "fp32_precision", "ieee"))
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Gradients are on, autocast is off, and new tensors are float32 (not TF32) on the CPU."""
    with _true_float32, ExitStack() as modes:
        # Modes belong to a thread. A Dask worker, which has none, leaves from another thread.
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            modes.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        yield


@Shared
@contextmanager
def _callers_threads() -> Iterator[int]:
    """A new thread inherits the count that any thread set last, so only the first job can ask."""
    yield torch.get_num_threads()


def usable_cores() -> int:
    """Physical cores, within `allowed_cpus` and OMP_NUM_THREADS."""
    with _callers_threads as threads:
        return min(threads, allowed_cpus())


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """This thread's torch calls use `count` threads."""
    with _callers_threads as callers:
        nested = vars(_this_thread).setdefault("counts", [])
        nested.append(count)
        set_threads(count)
        try:
            yield
        finally:
            nested.pop()
            set_threads(nested[-1] if nested else callers)


def set_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the inherited one
    torch.set_num_threads(count)
