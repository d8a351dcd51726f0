"""How many worker processes a machine's GPUs get."""

import subprocess
from collections.abc import Sequence

from featstore.encoders.device import worker_devices
from featstore.errors import SettingsError
from featstore.resources import allowed_cpus, allowed_memory

_MAX_PER_GPU = 4

# What one of several processes on a GPU needs.
_CPUS = 4
_HOST_BYTES = 6 * 10**9
_GPU_MIB = 16_000  # far more than it takes, since one process can feed a small GPU
_SLIDES, _SLIDE_BYTES = 2, 10**9  # or it would not make up for its start


def local_workers(
    workers: int | str | None, scheduler: object, device: str, sizes: Sequence[int]
) -> int | None:
    """The processes to start for slides of these `sizes` in bytes, or `None` to work in this one.

    Only `auto` puts several on a GPU, because a script that starts workers needs a main guard.
    """
    if workers is not None and workers != "auto":
        if isinstance(workers, str) or workers < 1 or scheduler is not None:
            raise SettingsError("Give --workers a number from 1, or give --scheduler; not both.")
        return workers
    gpus = [name for name in worker_devices(device) if name.startswith("cuda:")]
    if scheduler is not None or not gpus:
        return None
    room = min(
        allowed_cpus() // _CPUS,
        allowed_memory() // _HOST_BYTES,
        len(sizes) // _SLIDES,
        sum(sizes) // _SLIDE_BYTES,
    )
    each = min(room // len(gpus), _MAX_PER_GPU) if workers == "auto" else 1
    count = len(gpus) * (min(each, _processes_that_fit()) if each > 1 else 1)
    return count if count > 1 else None


def _processes_that_fit() -> int:
    """On each of the machine's GPUs. torch cannot tell whether one admits a second process."""
    query = "--query-gpu=compute_mode,mig.mode.current,memory.free"
    try:
        table = subprocess.check_output(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True, timeout=10
        )
        return min(
            max(1, int(free) // _GPU_MIB) if mode == "Default" and mig != "Enabled" else 1
            for mode, mig, free in (line.split(", ") for line in table.splitlines())
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return 1
