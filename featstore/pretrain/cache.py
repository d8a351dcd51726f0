"""Patches on disk: decoded and normalised once, and read by any number of runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash

from featstore.encoders.device import Device
from featstore.encoders.threads import one_thread_per_call, thread_pool
from featstore.errors import DamagedStoreError, FeatstoreError
from featstore.pixels.canvas import PIXEL_RULE
from featstore.pixels.patches import PatchCutter, views_at
from featstore.pixels.settings import StainChoice
from featstore.pixels.survey import Survey, survey
from featstore.pixels.tissue import TISSUE_RULE
from featstore.pretrain.augment import CACHED_PX
from featstore.pretrain.sampling import neighbors_of
from featstore.pretrain.sources import Source
from featstore.storage.folder import Folder
from featstore.store import documents
from featstore.units import CELL_UM, PATCH_PX, scale_mpp
from featstore.validated import Frozen

_SHAPE = (3, CACHED_PX, CACHED_PX)
PATCH_BYTES = math.prod(_SHAPE)


class _Index(Frozen):
    """Written after its pixels. Centres are in microns."""

    centers: list[tuple[int, int]]
    checksums: list[int]


@dataclass(frozen=True)
class CacheEntry:
    """One slide's patches at one scale, as raw bytes in `path`."""

    source: Source
    path: Path
    index: _Index


class CachedPatches:
    """The patches of several slides at one scale, numbered through all of them."""

    def __init__(self, entries: Sequence[CacheEntry], scale: str) -> None:
        self.entries = [entry for entry in entries if entry.index.centers]
        sizes = [len(entry.index.centers) for entry in self.entries]
        self.slides = np.repeat(np.arange(len(sizes)), sizes)
        self.centers = np.array([c for e in self.entries for c in e.index.centers]).reshape(-1, 2)
        self._starts = np.cumsum(sizes) - sizes
        self._side_um = PATCH_PX * round(scale_mpp(scale))

    def __len__(self) -> int:
        return len(self.slides)

    def neighbors(self) -> np.ndarray:
        return neighbors_of(self.slides, self.centers, self._side_um)

    def read(self, numbers: np.ndarray, device: Device) -> torch.Tensor:
        """(N, 3, 320, 320) uint8 on the host, ready for a quick copy to `device`."""
        pixels = torch.empty((len(numbers), *_SHAPE), dtype=torch.uint8, pin_memory=device.is_gpu)
        for number, patch in zip(numbers, pixels.numpy(), strict=True):
            entry = self.entries[self.slides[number]]
            place = number - self._starts[self.slides[number]]
            with entry.path.open("rb", buffering=0) as file:
                file.seek(place * PATCH_BYTES)
                file.readinto(patch.data)
            if xxhash.xxh3_64_intdigest(patch.data) != entry.index.checksums[place]:
                raise FeatstoreError(
                    f"The cached patches in {entry.path} are damaged. Delete that file, and run "
                    "the command again."
                )
        return pixels


class PatchCache:
    """Several processes may fill one cache at once."""

    def __init__(
        self, root: Path, stain: StainChoice, device: Device, *, assume_he: bool = True
    ) -> None:
        self._assume_he = assume_he
        self._files = Folder(root)
        self._stain, self._device = stain, device

    def find(self, source: Source, scale: str, rule: object) -> CacheEntry | None:
        """`rule` is a JSON value that stands for the way in which the centres were picked."""
        name = self._name(source, scale, rule)
        with suppress(DamagedStoreError, FileNotFoundError):
            index = documents.decode(self._files.read(f"{name}.json") or b"", _Index, name)
            path = self._files.root / f"{name}.rgb"
            if path.stat().st_size == len(index.centers) * PATCH_BYTES:
                return CacheEntry(source, path, index)
        return None

    def fill(
        self,
        source: Source,
        scales: Sequence[str],
        rule: object,
        pick: Callable[[Survey, str], np.ndarray],
        readers: Executor,
    ) -> dict[str, CacheEntry]:
        """Per scale, the patches around the centres that `pick` gives; cut unless they are here."""
        with self._files.lock(f"{source.fingerprint}.lock", wait=True, until=source.fingerprint):
            if absent := [scale for scale in scales if not self.find(source, scale, rule)]:
                with source.open() as slide:
                    found = survey(slide, CELL_UM, self._stain)
                    if not self._assume_he:
                        found.require_he(self._stain)
                    for scale in absent:
                        name = self._name(source, scale, rule)
                        self._cut(name, found, scale, pick(found, scale), readers)
        return {scale: entry for scale in scales if (entry := self.find(source, scale, rule))}

    def _cut(
        self, name: str, found: Survey, scale: str, centers: np.ndarray, readers: Executor
    ) -> None:
        cutter = PatchCutter(views_at([scale], self._stain, CACHED_PX), self._device, readers)
        kept, patches = [], []
        if len(centers):
            with closing(cutter.cut(found, centers)) as steps:
                for step in steps:
                    kept += centers[step.rows].tolist()
                    patches += list(step.pixels[scale].round().byte().cpu().numpy())
        checksums = [xxhash.xxh3_64_intdigest(patch.data) for patch in patches]
        self._files.write({f"{name}.rgb": b"".join(patch.data for patch in patches)})
        index = _Index(centers=kept, checksums=checksums)
        self._files.replace(f"{name}.json", documents.encode(index))

    def _name(self, source: Source, scale: str, rule: object) -> str:
        pixels = [PIXEL_RULE, TISSUE_RULE, CACHED_PX, stain_numbers(self._stain)]
        return f"{scale}-{documents.digest([source.identity, pixels, rule])}"


def stain_numbers(stain: StainChoice) -> list[object]:
    """A stain as a JSON value, rounded so that two machines' fits of one target agree."""
    return [stain.method, *(round(n, 3) for n in (stain.target.numbers() if stain.target else ()))]


@contextmanager
def reading(device: Device) -> Iterator[Executor]:
    """Threads that decode slides."""
    with one_thread_per_call(), thread_pool(device.readers, "read") as readers:
        yield readers
