"""The CPUs and memory that this process may use.

Dask and loky read one fixed cgroup, so they miss the limit of a SLURM job or a systemd slice,
which is set on an ancestor of the process's own cgroup.
"""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8

_may_tune_malloc = False


def allowed_cpus() -> int:
    """Logical CPUs, within the affinity mask and any cgroup's quota, which is rounded up."""
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match [number for name in files for number in _numbers(group / name)]:
                case [quota, period]:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def allowed_memory() -> int:
    """Bytes: the least of the machine's memory, any cgroup's limit, and what `ulimit` leaves."""
    if os.name != "posix":
        return 8 * 10**9
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page]
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    # These two count address space, of which libraries and thread stacks already hold much.
    pages = _numbers(_PROC / "statm") or [0] * 7
    for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(max(0, limit - used * page))
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in cgroup v1 and v2.

    A container may see only the top one, which then holds its limits.
    """
    with suppress(OSError):
        for line in os.fsdecode((_PROC / "cgroup").read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = _CGROUPS / controller if controllers else _CGROUPS
                own = PurePosixPath(name.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit. A missing file has none."""
    try:
        return [int(word) for word in file.read_text().split() if word.isdecimal()]
    except OSError:
        return []


def allow_malloc_tuning() -> None:
    """For processes that exist only to run featstore, since the tuning cannot be undone."""
    global _may_tune_malloc
    _may_tune_malloc = True


def keep_freed_memory(most: int) -> None:
    """After `allow_malloc_tuning`, makes the process hold on to as many freed bytes."""
    if _may_tune_malloc and platform.libc_ver()[0] == "glibc":
        # Keep freed buffers for the next batch. Given back to the system, as Dask asks of its
        # workers, each is faulted in again page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, most)
        libc.mallopt(_M_TOP_PAD, most // 16)
        # Threads that share a pool reuse each other's buffers, rather than each keep its own.
        libc.mallopt(_M_ARENA_MAX, max(1, allowed_cpus() // 4))


def release_freed_memory() -> None:
    """Gives back the gaps that buffers of many different sizes leave in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
