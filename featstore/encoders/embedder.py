"""Runs each set's encoder in the fastest arithmetic that real patches have shown to be safe."""

import copy
import timeit
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from featstore.encoders.device import Device, is_out_of_memory
from featstore.encoders.encoder import FLOAT32, INT8, MIXED, Arithmetic, Encoder, Network, Stage
from featstore.encoders.threads import thread_pool
from featstore.errors import FeatureSpaceError
from featstore.runtime import has_amx
from featstore.store.set_names import scale_of
from featstore.store.space import lowest_cosine
from featstore.units import scale_mpp, split_at

MIN_COSINE = 0.999
"""What faster arithmetic must keep with float32, on every patch that is checked."""

CHECKED_PATCHES = 8
"""Per feature set and job."""

MIXED_AREA_UM2 = 5e6
"""The least tissue for which `auto` takes 8 bits: 100 locations.

Their rounding errors average out over a slide. In a smaller one they can move its probability.
"""

Result = TypeVar("Result")

_CLEAR_PASS = 0.9995  # after a narrower one, the next slide is checked too

_INT8_COSINE = 0.95

_GPU_BATCH_STEP = 32  # cuDNN plans anew for each batch size, so few sizes are used


class Embedder:
    """Patches are (N, 3, H, W) float32 from 0 to 255 on the device; results are on the host."""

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
        self._precision = precision
        self._encoders = encoders
        kinds = [encoder.network_key() for encoder in encoders.values()]
        self._kinds = dict(zip(encoders, map(kinds.index, kinds), strict=True))
        self._networks: dict[tuple[int, Arithmetic], Network] = {}
        self._stages: dict[tuple[int, Arithmetic], list[Stage]] = {}
        self._types = {
            name: _candidates(name, encoder, device, precision)
            for name, encoder in encoders.items()
        }
        self._paces: dict[tuple[int, Arithmetic], float] = {}
        self._checked = 0
        self._sound_in_8_bits: set[int] = set()
        self._pool = thread_pool(device.streams, "encode")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    @cached_property
    def for_small_slides(self) -> Self:
        """For less tissue than `MIXED_AREA_UM2`. It shares this one's threads."""
        if self._precision != "auto" or not any(MIXED in t for t in self._types.values()):
            return self
        other = copy.copy(self)
        other._types = {name: [how for how in t if how != MIXED] for name, t in self._types.items()}
        other._networks, other._checked = dict(self._networks), 0
        return other

    def shrink(self, too_many: int) -> bool:
        """Halve the batch after the device ran out of memory; false if that cannot be done."""
        self.batch = max(1, min(self.batch, too_many // 2))
        return too_many > 1

    def arithmetic(self, name: str) -> str:
        return self._present(name).name

    def submit(
        self, name: str, patches: Tensor, keep: Callable[[np.ndarray], None]
    ) -> Future[None]:
        """Queue one batch. `keep` gets its embeddings, on the thread that computed them."""
        network = self._network(name, self._present(name))
        return self._pool.submit(lambda: keep(self._run(network, patches)))

    def stages(self, name: str, *, exact: bool = False) -> list[Stage]:
        """A dense set's network, in its present arithmetic or in float32."""
        if (key := self._key(name, FLOAT32 if exact else self._present(name))) not in self._stages:
            self._stages[key] = self._encoders[name].stages(self.device.torch, key[1])
        return self._stages[key]

    def submit_tile(
        self, run: Callable[[], Result], keep: Callable[[Result], None]
    ) -> Future[None]:
        """Like `submit`. Tiles start in turn, and on a GPU share the default stream."""

        def timed() -> None:
            with self._timed():
                values = run()
            keep(values)

        return self._pool.submit(timed)

    def exactly(self, patches: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Float32 embeddings of a few patches per set."""
        queued = {name: self._map(name, FLOAT32, part) for name, part in patches.items()}
        return {name: np.concatenate(list(batches)) for name, batches in queued.items()}

    def unchecked(self) -> int:
        """How many more locations `check` wants to see."""
        doubtful = any(map(self._is_doubtful, self._types))
        return max(0, CHECKED_PATCHES - self._checked) if doubtful else 0

    def check(self, patches: Mapping[str, Tensor]) -> None:
        """Give up, for each set, what strays from float32 on these real patches, or is slow."""
        self._checked += min(map(len, patches.values()))
        doubtful = {name: part for name, part in patches.items() if self._is_doubtful(name)}
        for name, expected in self.exactly(doubtful).items():
            types = self._types[name]
            while self._is_doubtful(name):
                cosine = self._cosine(name, patches[name], expected)
                if types[0] == INT8:  # a feature space, which nothing can stand in for
                    _require_int8(cosine, self._encoders[name])
                    break
                if cosine >= MIN_COSINE and not self._loses(name, patches[name]):
                    if cosine < _CLEAR_PASS:
                        self._checked = 0
                    break
                types.pop(0)
        if not self.unchecked():
            self._drop_unused()

    def _drop_unused(self) -> None:
        patchwise = (name for name, encoder in self._encoders.items() if not encoder.dense)
        used = {self._key(name, self._types[name][0]) for name in patchwise}
        self._networks = {key: b for key, b in self._networks.items() if key in used}

    def _present(self, name: str) -> Arithmetic:
        """The best that has not been given up."""
        types = self._types[name]
        if types[0] == MIXED and self._kinds[name] not in self._sound_in_8_bits:
            try:
                self._network(name, MIXED)
                self._sound_in_8_bits.add(self._kinds[name])
                self._drop_unused()
            except RuntimeError:
                types.pop(0)
        return types[0]

    def _is_doubtful(self, name: str) -> bool:
        """`MIXED` is not: it checks the machine when it is built, and then every patch."""
        return self._present(name) not in (MIXED, FLOAT32)

    def _cosine(self, name: str, patches: Tensor, expected: np.ndarray) -> float:
        """The lowest that the set's present arithmetic keeps with `expected`."""
        how = self._types[name][0]
        try:
            return lowest_cosine(np.concatenate(list(self._map(name, how, patches))), expected)
        except RuntimeError as error:
            if how != INT8 and not is_out_of_memory(error):
                return 0  # the device has no such kernel
            raise

    def _loses(self, name: str, patches: Tensor) -> bool:
        """Whether the set's present arithmetic is fused, and slower than without fusion."""
        how = self._types[name][0]
        return how.fused and (
            self._pace(name, how, patches) > self._pace(name, Arithmetic(how.dtype), patches)
        )

    def _pace(self, name: str, how: Arithmetic, patches: Tensor) -> float:
        """Seconds a patch in a full batch, at best: the first call plans its convolutions."""
        if (key := self._key(name, how)) not in self._paces:
            batch = patches[:1].expand(self.batch, -1, -1, -1)
            run = partial(self._run, self._network(name, how), batch)
            self._paces[key] = min(self._pool.submit(timeit.repeat, run, number=1).result())
            self._paces[key] /= len(batch)
        return self._paces[key]

    def _key(self, name: str, how: Arithmetic) -> tuple[int, Arithmetic]:
        """Sets with one key share a network."""
        return self._kinds[name], how

    def _network(self, name: str, how: Arithmetic) -> Network:
        if (key := self._key(name, how)) not in self._networks:
            self._networks[key] = self._encoders[name].network(self.device.torch, how)
        return self._networks[key]

    def _map(self, name: str, how: Arithmetic, patches: Tensor) -> Iterator[np.ndarray]:
        run = partial(self._run, self._network(name, how))
        return self._pool.map(run, patches.split(self.batch))

    def _run(self, network: Network, patches: Tensor) -> np.ndarray:
        count = len(patches)
        while count <= self.batch:
            size = (
                min(self.batch, count + -count % _GPU_BATCH_STEP) if self.device.is_gpu else count
            )
            try:
                with self._timed(), self.device.own_stream():
                    padded = pad(patches, (0,) * 7 + (size - count,)) if size > count else patches
                    return network(padded)[:count].cpu().numpy()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.shrink(size)):
                    raise
        return np.concatenate([self._run(network, part) for part in patches.split(self.batch)])


def _candidates(name: str, encoder: Encoder, device: Device, precision: str) -> list[Arithmetic]:
    """In the order in which to try them. The last is the reference."""
    if encoder.int8_ranges:
        return [INT8, FLOAT32]
    faster = [] if precision == "float32" else encoder.faster(device)
    # Finer grids hold flat rows of bare glass, which only the patchwise network finds and redoes.
    if encoder.dense and split_at(scale_mpp(scale_of(name))) > 1:
        faster = [how for how in faster if how != MIXED]
    if precision == "auto" and has_amx():
        faster.sort(key=lambda how: how == MIXED)
    return [*faster, FLOAT32]


def _require_int8(cosine: float, encoder: Encoder) -> None:
    if cosine < _INT8_COSINE:
        raise FeatureSpaceError(
            f"In int8, {encoder.name} keeps a cosine of only {cosine:.2f} with float32 on these "
            f"slides, and {_INT8_COSINE} is needed. Leave out --precision int8."
        )
