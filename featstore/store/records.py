"""What a store says about itself and about each slide."""

from collections.abc import Collection, Iterable
from itertools import count
from typing import Annotated, Any, Literal

import xxhash
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
)

from featstore.errors import StoreError
from featstore.store.set_names import SetName
from featstore.store.sketch import Sketch
from featstore.store.space import FeatureSpace, StainMethod, Stains
from featstore.units import Microns, ScaleName
from featstore.validated import Frozen

FORMAT_VERSION = 2
ENCODER_FORMAT_VERSION = 1
CENTERS = "centers"
"""The array of a slide's first grid."""
QUALITY = "quality"
QUALITY_COLUMNS = ("tissue", "ink", "sharpness")
"""Of the array that has a row for each location of the first grid."""
MAX_ROWS = 2**24

FileName = Annotated[str, Field(pattern=r"^([a-z]+/)?[A-Za-z0-9][A-Za-z0-9._-]*$")]
GridName = Annotated[str, Field(pattern=r"^centers-[0-9]+$")]
_Ring = Annotated[list[tuple[float, float]], Field(min_length=4)]
_Polygon = Annotated[list[_Ring], Field(min_length=1)]
_COORDINATES: dict[str, TypeAdapter] = {
    "Polygon": TypeAdapter(_Polygon, config={"allow_inf_nan": False}),
    "MultiPolygon": TypeAdapter(list[_Polygon], config={"allow_inf_nan": False}),
}


class ArrayRecord(Frozen):
    """An array's shape and type, a checksum of its values, and for features their sketch."""

    shape: tuple[Annotated[int, Field(gt=0, le=MAX_ROWS)], ...] = Field(min_length=2, max_length=3)
    dtype: Literal["float16", "float32", "float64", "uint8"]
    checksum: str
    sketch: Sketch | None = None


class Pretraining(Frozen):
    """What a self-trained encoder says of itself, in its weights file and in its stores."""

    format_version: int = ENCODER_FORMAT_VERSION
    scale: ScaleName
    stain: StainMethod
    stain_target: Stains | None
    settings: dict[str, Any]
    fingerprints: list[str]
    """Of the slides that it was trained on."""
    patients: list[str] = Field(default_factory=list)
    """Digests of those slides' patients, where they were known."""

    def anonymous(self) -> "Pretraining":
        """Without any trace of single slides or patients, to be sent elsewhere."""
        settings = {name: value for name, value in self.settings.items() if name != "slides"}
        return self.model_copy(update={"settings": settings, "fingerprints": [], "patients": []})


class Pack(Frozen):
    """What `pack` put in, so that the loss of a whole folder on the way is noticed."""

    slides: list[str]
    outlined: list[str]
    files: dict[FileName, str] = Field(default_factory=dict)
    """The checksums of the label table and the encoders, where they were added."""
    replaced: dict[FileName, str] = Field(default_factory=dict)
    """While one of `files` is being rewritten, the checksum that it had before."""


class Header(Frozen):
    """The store's own record."""

    format_version: int = FORMAT_VERSION
    space: FeatureSpace
    added: list[SetName] = Field(default_factory=list)
    """The sets that came after the store was made. A run need not have them."""
    removing: list[SetName] = Field(default_factory=list)
    """Sets that have left `space`, but whose arrays some slides may still hold."""
    probe: dict[SetName, ArrayRecord] = Field(default_factory=dict)
    pretraining: dict[SetName, Pretraining] = Field(default_factory=dict)
    pack: Pack | None = None


class Geometry(Frozen):
    """A slide's level 0: enough to place outlines on it without the slide. Pairs are x, y."""

    mpp: tuple[PositiveFloat, PositiveFloat]
    size: tuple[PositiveInt, PositiveInt] | None = None
    mpp_overridden: bool = False
    file_mpp: PositiveFloat | None = None
    """The file's own plausible figure, where it was overridden."""
    bounds_origin: tuple[int, int] = (0, 0)
    """Where the scanned area starts, in pixels. QuPath measures from here."""
    center_offset_nm: tuple[float, float] | None = None
    """The image's centre as seen from the glass slide's centre. NDPA measures from the latter."""
    objective_power: PositiveFloat | None = None
    """The magnification of the lens, as the file gives it. It does not decide the scale."""
    icc_profile: bool = False
    """Whether the file has a colour profile, which is never applied."""
    focal_planes: PositiveInt = 1
    black_fill: bool = False
    """Whether the unscanned area was black, and was read as white."""


class Sampling(Frozen):
    """How the locations were chosen. `regions` is set when only outlined tissue was kept."""

    stride_um: Microns = Field(gt=0)
    tissue_rule: int
    regions: str | None = None
    """The `outlines_digest` of the outlines that limited the extraction."""
    split: Literal[1, 2, 4] = 1
    """Locations along the side of each 10× location: 2 at 20×, and 4 at 40×."""

    def with_split(self, split: int) -> "Sampling":
        """That of another grid of the same nest. With 1, that of the 10× grid."""
        stride = self.stride_um * self.split // split
        return self.model_copy(update={"stride_um": stride, "split": split})


class Grid(Frozen):
    """A further grid of a slide, and the feature sets whose rows lie on it."""

    sampling: Sampling | None
    sets: list[SetName]


class StainFit(Frozen):
    """A slide's own stains, the gain applied to each, and why the usual fit was not used."""

    stains: Stains
    gain: tuple[float, float]
    fallback: str | None = None


class SlideRecord(Frozen):
    """One finished slide. A slide without tissue is `empty`, and has no rows."""

    id: str
    status: Literal["done", "empty"]
    fingerprint: str
    stamp: str | None = None
    """A digest of the files' sizes and times. While it holds, a rerun need not read them."""
    geometry: Geometry | None
    """`None` for vectors that were imported without µm/px."""
    positions: bool = True
    """False for vectors that were imported without coordinates, which have no centres."""
    sampling: Sampling | None = None
    """Of the first grid, which has every set that `grids` does not list."""
    grids: dict[GridName, Grid] = Field(default_factory=dict)
    """By the name of the array of its centres."""
    stain: StainFit | None = None
    arithmetic: dict[SetName, str] = Field(default_factory=dict)
    dropped: NonNegativeInt = 0
    """Locations left out because they touch a damaged part of the slide."""
    mask_mpp: PositiveFloat | None = None
    thumbnail_mpp: PositiveFloat | None = None
    origin: str | None = None
    """The lab that the slide came from. Patient ids count within an origin."""
    patient: str | None = None
    pretrained: bool = False
    """A self-trained encoder saw the slide or its patient, though the header may not list it."""
    arrays: dict[str, ArrayRecord] = Field(default_factory=dict)

    @property
    def rows(self) -> int:
        """Of the first grid. Vectors without positions have no centres, and only that grid."""
        first = CENTERS if CENTERS in self.arrays else next(iter(self.sets), None)
        return self.arrays[first].shape[0] if first else 0

    @property
    def level0(self) -> Geometry:
        """The geometry of a slide that `extract` made, which always has one."""
        if self.geometry is None:
            raise StoreError(f"Slide {self.id} was imported, so its µm/px is unknown.")
        return self.geometry

    @property
    def sets(self) -> list[str]:
        return [name for name, array in self.arrays.items() if array.dtype == "float16"]

    def grid_of(self, name: str) -> str:
        """The name of the array that has a set's centres."""
        return next((grid for grid, own in self.grids.items() if name in own.sets), CENTERS)

    def sampling_of(self, name: str) -> Sampling | None:
        grid = self.grids.get(self.grid_of(name))
        return grid.sampling if grid else self.sampling

    def content(self, sets: Iterable[str]) -> str | None:
        """A digest of the slide's features in these sets. `None` if it has none of them."""
        checksums = sorted(self.arrays[name].checksum for name in sets if name in self.arrays)
        return xxhash.xxh3_128_hexdigest("".join(checksums).encode()) if checksums else None

    def with_only(self, sets: Collection[str]) -> "SlideRecord":
        """Without its other sets, or any further grid that only they lie on."""
        grids = {
            name: Grid(sampling=grid.sampling, sets=kept)
            for name, grid in self.grids.items()
            if (kept := [own for own in grid.sets if own in sets])
        }
        dropped = {*self.sets, *self.grids} - {*sets, *grids}
        arrays = {name: array for name, array in self.arrays.items() if name not in dropped}
        arithmetic = {name: how for name, how in self.arithmetic.items() if name in sets}
        return self.model_copy(update={"grids": grids, "arrays": arrays, "arithmetic": arithmetic})

    def joined(self, other: "SlideRecord") -> tuple["SlideRecord", dict[str, str]]:
        """With the sets of another record of the slide, which replace any of the same name.

        Also gives, for each array that has to be written, its name in `other`. Sets with the
        same centres share a grid.
        """
        base = self.with_only(set(self.sets) - set(other.sets))
        arrays, grids, taken = dict(base.arrays), dict(base.grids), {}
        for name in other.sets:
            centers = other.arrays[other.grid_of(name)]
            grid = next((g for g in (CENTERS, *grids) if arrays.get(g) == centers), None)
            if grid is None:
                unused = (f"{CENTERS}-{n}" for n in count(2))
                grid = next(g for g in unused if g not in arrays and g not in self.arrays)
                arrays[grid], taken[grid] = centers, other.grid_of(name)
                grids[grid] = Grid(sampling=other.sampling_of(name), sets=[])
            if grid != CENTERS:
                grids[grid] = Grid(sampling=grids[grid].sampling, sets=[*grids[grid].sets, name])
            arrays[name], taken[name] = other.arrays[name], name
        changes: dict[str, object] = {
            "arrays": arrays,
            "grids": grids,
            "stain": self.stain or other.stain,
        }
        changes["arithmetic"] = base.arithmetic | other.arithmetic
        changes["pretrained"] = self.pretrained or other.pretrained
        return self.model_copy(update=changes), taken


class Renaming(Frozen):
    """The id that the slide with this fingerprint has now."""

    id: str
    fingerprint: str


class Failure(Frozen):
    """Why a slide's last extraction failed."""

    id: str
    reason: str


def _area(geometry: dict[str, Any]) -> dict[str, Any]:
    coordinates = _COORDINATES.get(str(geometry.get("type")))
    if coordinates is None or geometry.keys() != {"type", "coordinates"}:
        raise ValueError("must be a GeoJSON Polygon or MultiPolygon, and nothing else")
    coordinates.validate_python(geometry["coordinates"])
    return geometry


class Outline(Frozen):
    """The area of one class: a GeoJSON Polygon or MultiPolygon in level-0 pixels."""

    name: str
    geometry: Annotated[dict[str, Any], AfterValidator(_area)]
    repaired: int = Field(default=0, ge=0)
    """How many of the shapes that it was made from crossed themselves."""


class Outlines(Frozen):
    """All outlines of the slide with this fingerprint."""

    fingerprint: str
    outlines: list[Outline]
