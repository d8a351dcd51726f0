"""Runs each scale's encoder in the fastest arithmetic that real patches have shown to be safe."""

import timeit
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featstore.encoders.device import Device, is_out_of_memory
from featstore.encoders.int8 import Int8Backbone
from featstore.encoders.resnet import Backbone, FusedBackbone
from featstore.encoders.threads import thread_pool
from featstore.encoders.weights import Encoder
from featstore.errors import FeatureSpaceError
from featstore.store.space import lowest_cosine

MIN_COSINE = 0.999
"""What faster arithmetic must keep with float32, on every patch that is checked."""

CHECKED_PATCHES = 8
"""Per scale and job."""

_CLEAR_PASS = 0.9995  # after a narrower one, the next slide is checked too

_INT8_COSINE = 0.95

_Network = Backbone | Int8Backbone

_GPU_BATCH_STEP = 32  # cuDNN plans anew for each batch size, so few sizes are used


class _Arithmetic(NamedTuple):
    dtype: torch.dtype
    fused: bool = False


_FLOAT32, _INT8 = _Arithmetic(torch.float32), _Arithmetic(torch.int8)


class Embedder:
    """Patches are (N, 3, 224, 224) float32 from 0 to 255 on the device; results are on the host."""

    def __init__(
        self,
        encoders: Mapping[str, Encoder],
        device: Device,
        precision: str = "auto",
        timed: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.device = device
        self.batch = device.batch
        self._timed = timed
        self._encoders = encoders
        self._backbones: dict[tuple[str, _Arithmetic], _Network] = {}
        types = () if precision == "float32" else device.fast_types
        fusions = (True, False) if device.is_gpu else (False,)
        fast = [_Arithmetic(dtype, fused) for dtype in types for fused in fusions]
        self._types = {
            scale: [_INT8, _FLOAT32] if encoder.int8_ranges else [*fast, _FLOAT32]
            for scale, encoder in encoders.items()
        }
        self._paces: dict[tuple[str, _Arithmetic], float] = {}
        self._checked = 0
        self._pool = thread_pool(device.streams, "encode")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def shrink(self, too_many: int) -> bool:
        """Halve the batch after the device ran out of memory; false if that cannot be done."""
        self.batch = max(1, min(self.batch, too_many // 2))
        return too_many > 1

    def arithmetic(self, scale: str) -> str:
        return str(self._types[scale][0].dtype).removeprefix("torch.")

    def submit(
        self, scale: str, patches: Tensor, keep: Callable[[np.ndarray], None]
    ) -> Future[None]:
        """Queue one batch. `keep` gets its embeddings, on the thread that computed them."""
        backbone = self._backbone(scale, self._types[scale][0])
        return self._pool.submit(lambda: keep(self._run(backbone, patches)))

    def exactly(self, patches: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Float32 embeddings of a few patches per scale."""
        queued = {scale: self._map(scale, _FLOAT32, part) for scale, part in patches.items()}
        return {scale: np.concatenate(list(batches)) for scale, batches in queued.items()}

    def unchecked(self) -> int:
        """How many more locations `check` wants to see."""
        doubtful = any(len(types) > 1 for types in self._types.values())
        return max(0, CHECKED_PATCHES - self._checked) if doubtful else 0

    def check(self, patches: Mapping[str, Tensor]) -> None:
        """Give up, for each scale, what strays from float32 on these real patches, or is slow."""
        self._checked += min(map(len, patches.values()))
        doubtful = {scale: part for scale, part in patches.items() if len(self._types[scale]) > 1}
        for scale, expected in self.exactly(doubtful).items():
            types = self._types[scale]
            while len(types) > 1:
                cosine = self._cosine(scale, patches[scale], expected)
                if types[0] == _INT8:  # a feature space, which nothing can stand in for
                    _require_int8(cosine, self._encoders[scale])
                    break
                if cosine >= MIN_COSINE and not self._loses(scale, patches[scale]):
                    if cosine < _CLEAR_PASS:
                        self._checked = 0
                    break
                types.pop(0)
        if not self.unchecked():
            used = {self._key(scale, types[0]) for scale, types in self._types.items()}
            self._backbones = {key: b for key, b in self._backbones.items() if key in used}

    def _cosine(self, scale: str, patches: Tensor, expected: np.ndarray) -> float:
        """The lowest that the scale's present arithmetic keeps with `expected`."""
        how = self._types[scale][0]
        try:
            return lowest_cosine(np.concatenate(list(self._map(scale, how, patches))), expected)
        except RuntimeError as error:
            if how.fused and not is_out_of_memory(error):
                return 0  # cuDNN has no such kernel for this GPU
            raise

    def _loses(self, scale: str, patches: Tensor) -> bool:
        """Whether the scale's present arithmetic is fused, and slower than without fusion."""
        how = self._types[scale][0]
        return how.fused and (
            self._pace(scale, how, patches) > self._pace(scale, _Arithmetic(how.dtype), patches)
        )

    def _pace(self, scale: str, how: _Arithmetic, patches: Tensor) -> float:
        """Seconds a patch in a full batch, at best: the first call plans its convolutions."""
        if (key := self._key(scale, how)) not in self._paces:
            batch = patches[:1].expand(self.batch, -1, -1, -1)
            run = partial(self._run, self._backbone(scale, how), batch)
            self._paces[key] = min(self._pool.submit(timeit.repeat, run, number=1).result())
            self._paces[key] /= len(batch)
        return self._paces[key]

    def _key(self, scale: str, how: _Arithmetic) -> tuple[str, _Arithmetic]:
        """Scales with one key share a network."""
        encoder = self._encoders[scale]
        return f"{encoder.digest} {encoder.int8_ranges if how == _INT8 else ''}", how

    def _backbone(self, scale: str, how: _Arithmetic) -> _Network:
        encoder, key = self._encoders[scale], self._key(scale, how)
        if key not in self._backbones and how == _INT8:
            self._backbones[key] = Int8Backbone(encoder.tensors, encoder.int8_ranges or {})
        elif key not in self._backbones:
            kind = FusedBackbone if how.fused else Backbone
            self._backbones[key] = kind(encoder.tensors, self.device.torch, how.dtype)
        return self._backbones[key]

    def _map(self, scale: str, how: _Arithmetic, patches: Tensor) -> Iterator[np.ndarray]:
        run = partial(self._run, self._backbone(scale, how))
        return self._pool.map(run, patches.split(self.batch))

    def _run(self, backbone: _Network, patches: Tensor) -> np.ndarray:
        count = len(patches)
        while count <= self.batch:
            size = (
                min(self.batch, count + -count % _GPU_BATCH_STEP) if self.device.is_gpu else count
            )
            try:
                with self._timed(), self.device.own_stream():
                    padded = pad(patches, (0,) * 7 + (size - count,)) if size > count else patches
                    return backbone(padded)[:count].cpu().numpy()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.shrink(size)):
                    raise
        return np.concatenate([self._run(backbone, part) for part in patches.split(self.batch)])


def _require_int8(cosine: float, encoder: Encoder) -> None:
    if cosine < _INT8_COSINE:
        raise FeatureSpaceError(
            f"In int8, {encoder.name} keeps a cosine of only {cosine:.2f} with float32 on these "
            f"slides, and {_INT8_COSINE} is needed. Leave out --precision int8."
        )
