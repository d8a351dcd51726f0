"""What a store says about itself and about each slide."""

from collections.abc import Iterable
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

from featstore.store.sketch import Sketch
from featstore.store.space import FeatureSpace, ScaleName, StainMethod, Stains
from featstore.validated import Frozen

FORMAT_VERSION = 1
MAX_ROWS = 2**24

FileName = Annotated[str, Field(pattern=r"^([a-z]+/)?[A-Za-z0-9][A-Za-z0-9._-]*$")]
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

    format_version: int = FORMAT_VERSION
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


class Header(Frozen):
    """The store's own record."""

    format_version: int = FORMAT_VERSION
    space: FeatureSpace
    probe: dict[ScaleName, ArrayRecord] = Field(default_factory=dict)
    pretraining: dict[ScaleName, Pretraining] = Field(default_factory=dict)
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


class Sampling(Frozen):
    """How the locations were chosen. `regions` is set when only outlined tissue was kept."""

    stride_um: PositiveInt
    tissue_rule: int
    regions: str | None = None
    """The `outlines_digest` of the outlines that limited the extraction."""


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
    geometry: Geometry
    sampling: Sampling | None = None
    stain: StainFit | None = None
    arithmetic: dict[ScaleName, str] = Field(default_factory=dict)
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
        return self.arrays["centers"].shape[0] if "centers" in self.arrays else 0

    def content(self, scales: Iterable[str]) -> str | None:
        """A digest of the slide's features at these scales. `None` without rows."""
        checksums = sorted(self.arrays[scale].checksum for scale in scales if scale in self.arrays)
        return xxhash.xxh3_128_hexdigest("".join(checksums).encode()) if checksums else None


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


class Outlines(Frozen):
    """All outlines of the slide with this fingerprint."""

    fingerprint: str
    outlines: list[Outline]
