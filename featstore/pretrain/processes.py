"""The processes that `torchrun` starts. Without it there is one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from featstore.encoders.device import Device, pick_device, worker_devices
from featstore.errors import FeatstoreError, SettingsError
from featstore.store.documents import digest

_PATIENCE = timedelta(hours=6)  # one machine may still be reading slides


@dataclass(frozen=True)
class ProcessGroup:
    device: Device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows, in the order of their ranks."""
        if self.size == 1:
            return rows
        parts = [torch.empty_like(rows) for _ in range(self.size)]
        distributed.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def require_same(self, value: object) -> None:
        """Waits for all processes, and refuses to go on unless they have the same JSON value."""
        found = self.gather(torch.tensor([int(digest(value)[:15], 16)], device=self.device.torch))
        if len(set(found.tolist())) > 1:
            raise FeatstoreError(
                "The processes see different slides, settings or checkpoints. Give each the same "
                "command, with the slides and --out on a disk that all of them share."
            )


@contextmanager
def join_processes(device: str) -> Iterator[ProcessGroup]:
    size = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
    if size == 1:
        yield ProcessGroup(pick_device(device))
        return
    if device.startswith("cuda:"):
        raise SettingsError("Under torchrun each process takes its own GPU. Drop --device.")
    on_gpus = worker_devices(device) != [device]
    chosen = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if on_gpus else device)
    if chosen.is_gpu:
        torch.cuda.set_device(chosen.torch)
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if chosen.is_gpu else "gloo", timeout=_PATIENCE)
    try:
        yield ProcessGroup(chosen, distributed.get_rank(), size)
    finally:
        if ours:
            distributed.destroy_process_group()
