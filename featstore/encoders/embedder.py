"""Runs each scale's encoder in the fastest arithmetic that real patches have shown to be safe."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from featstore.encoders.device import Device
from featstore.encoders.resnet import Backbone
from featstore.encoders.weights import Encoder
from featstore.store.space import lowest_cosine

MIN_COSINE = 0.999
"""What faster arithmetic must keep with float32, on every patch that is checked."""

CHECKED_PATCHES = 8
"""Per scale and job."""

_GPU_BATCH_STEP = 32  # cuDNN plans anew for each batch size, so few sizes are used


def thread_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """Threads whose torch calls each stay on one core."""
    return ThreadPoolExecutor(threads, name, initializer=torch.set_num_threads, initargs=(1,))


class Embedder:
    """Patches are (N, 3, 224, 224) float32 from 0 to 255 on the device; results are on the host."""

    def __init__(self, encoders: Mapping[str, Encoder], device: Device, *, exact: bool) -> None:
        self.device = device
        self._encoders = encoders
        self._backbones: dict[tuple[str, torch.dtype], Backbone] = {}
        fast = () if exact else device.fast_types
        self._types = {scale: [*fast, torch.float32] for scale in encoders}
        self._checked = 0
        self._pool = thread_pool(device.streams, "encode")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def arithmetic(self, scale: str) -> str:
        return str(self._types[scale][0]).removeprefix("torch.")

    def submit(
        self, scale: str, patches: Tensor, keep: Callable[[np.ndarray], None]
    ) -> Future[None]:
        """Queue one batch. `keep` gets its embeddings, on the thread that computed them."""
        backbone = self._backbone(scale, self._types[scale][0])
        return self._pool.submit(lambda: keep(self._run(backbone, patches)))

    def exactly(self, patches: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Float32 embeddings of a few patches per scale."""
        queued = {scale: self._map(scale, torch.float32, part) for scale, part in patches.items()}
        return {scale: np.concatenate(list(batches)) for scale, batches in queued.items()}

    def unchecked(self) -> int:
        """How many more locations `check` wants to see."""
        doubtful = any(len(types) > 1 for types in self._types.values())
        return max(0, CHECKED_PATCHES - self._checked) if doubtful else 0

    def check(self, patches: Mapping[str, Tensor]) -> None:
        """Give up, for each scale, the types that stray from float32 on these real patches."""
        for scale, expected in self.exactly(patches).items():
            types = self._types[scale]
            while len(types) > 1:
                got = np.concatenate(list(self._map(scale, types[0], patches[scale])))
                if lowest_cosine(got, expected) >= MIN_COSINE:
                    break
                types.pop(0)
        self._checked += min(map(len, patches.values()))

    def _backbone(self, scale: str, dtype: torch.dtype) -> Backbone:
        encoder = self._encoders[scale]
        key = encoder.digest, dtype
        if key not in self._backbones:
            self._backbones[key] = Backbone(encoder.tensors, self.device.torch, dtype)
        return self._backbones[key]

    def _map(self, scale: str, dtype: torch.dtype, patches: Tensor) -> Iterator[np.ndarray]:
        run = partial(self._run, self._backbone(scale, dtype))
        return self._pool.map(run, patches.split(self.device.batch))

    def _run(self, backbone: Backbone, patches: Tensor) -> np.ndarray:
        count = len(patches)
        if self.device.is_gpu and (spare := -count % _GPU_BATCH_STEP):
            patches = torch.cat([patches, patches.new_zeros(spare, *patches.shape[1:])])
        return backbone(patches)[:count].cpu().numpy()
