"""`import --format vectors`: a folder with one bag of vectors per slide into a store."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featstore.errors import FeatstoreError, SettingsError
from featstore.exchange.feature_files import FeatureFileError, Statement, level0_geometry
from featstore.exchange.selection import PathLike
from featstore.exchange.slide_adding import Imported, add_slide
from featstore.exchange.vector_files import COORDINATE_KEYS, READERS, read_bag
from featstore.store import FeatureSpace, Store, vectors
from featstore.store.creation import ensure_store, find_store, foreign_space
from featstore.tables.slide_ids import slide_id
from featstore.text import some
from featstore.validated import checked

_NOMINAL_SCALE, _NOMINAL_PATCH_PX = 10.0, 224  # a feature set needs a name, and that a scale


@dataclass(frozen=True)
class VectorOptions:
    """What the user says of the files, which say nothing themselves."""

    encoder: str
    patch_size: int | None
    scale: float | None
    coords: str | None

    def space(self, dim: int) -> FeatureSpace:
        patch_px = _NOMINAL_PATCH_PX if self.patch_size is None else self.patch_size
        space = foreign_space(self.encoder, {f"{self.scale or _NOMINAL_SCALE}x": dim}, patch_px)
        given = {"mpp": self.scale, "patch_px": self.patch_size}
        nominal = {"nominal": tuple(name for name, value in given.items() if value is None)}
        return FeatureSpace(sets={n: r.model_copy(update=nominal) for n, r in space.sets.items()})

    def centers(self, corners: np.ndarray, mpp: float | None) -> np.ndarray:
        """(N, 2) centres in level-0 pixels of the patches with these top left corners."""
        if self.patch_size and self.scale and mpp:
            given = {"patch_size": self.patch_size, "scale": self.scale, "mpp": mpp}
            said = checked(Statement, dim=1, coords=self.coords or "level0", **given)
            _, unit, side = level0_geometry(said)
            return corners * unit + side / 2
        if self.coords not in (None, "level0"):
            raise SettingsError(f"--coords {self.coords} needs --patch-size, --scale and --mpp.")
        return corners + vectors.grid_step(corners) / 2


def find_bags(root: Path) -> dict[str, Path]:
    """By slide id. Of CLAM's two files for a slide, the HDF5 one has the coordinates."""
    found = defaultdict(list)
    for path in [root] if root.is_file() else sorted(root.rglob("[!.]*")):
        if path.suffix.lower() in READERS and not path.is_dir():
            found[slide_id(path.stem)].append(path)
    if not found:
        raise FeatstoreError(
            f"There are no .pt, .npy, .npz or .h5 files in {root} or below it. Check the path."
        )
    for slide, own in found.items():
        if re.split(r"[_.-]", slide.lower())[-1] in COORDINATE_KEYS:
            raise FeatstoreError(
                f"{own[0]} seems to hold coordinates, and would be taken for a slide. Save each "
                "slide's `features` and `coords` in one .npz file, or move such files away."
            )
        if len(own) > 1 and [path.parent.name for path in own] != ["h5_files", "pt_files"]:
            raise FeatstoreError(
                f"Slide {slide} has several files: {some(own)}. "
                "Give the folder of one encoder and one patch size."
            )
    return {slide: own[0] for slide, own in found.items()}


def import_bags(
    files: Mapping[str, Path],
    store: PathLike,
    options: VectorOptions,
    mpps: Mapping[str, float | None],
    patients: Mapping[str, str],
    restore: bool,
) -> Imported:
    """Each file is read once. The first that can be used gives a new store its width."""
    result = Imported()
    target: Store | None = None
    for slide, path in files.items():
        try:
            features, corners = read_bag(path)
        except FeatureFileError as error:
            result.note(slide, error)
            continue
        space, mpp = options.space(features.shape[1]), mpps[slide]
        centers = None if corners is None else options.centers(corners, mpp)
        rows = {space.names[0]: features}
        try:
            record, values = vectors.checked_slide(
                slide, space, centers, mpp, rows, patients.get(slide), None, None
            )
        except SettingsError as error:
            result.note(slide, error)
            continue
        known = target or find_store(store)
        recipe = known.space.sets.get(space.names[0]) if known else None
        if recipe and recipe.encoder == options.encoder and recipe.dim != features.shape[1]:
            widths = f"{features.shape[1]:,} dimensions, and the store has {recipe.dim:,}"
            advice = "Import each encoder's files into a store of their own."
            result.note(slide, FeatureFileError(f"{path} has rows of {widths}. {advice}"))
            continue
        target = target or ensure_store(store, space, probe={}, pretraining={})
        result.note(slide, add_slide(target, record, values, path, restore))
    return result
