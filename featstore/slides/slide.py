"""An open slide with a scale that can be trusted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from featstore.errors import SlideError
from featstore.slides.black_fill import WhitenedReader, has_black_fill
from featstore.slides.formats import open_file
from featstore.slides.reader import Reader
from featstore.store.records import Geometry

SLACK = 1.05
"""Pixels this much coarser than wanted still count as fine enough."""

PLAUSIBLE_MPP = (0.05, 10.0)
"""Outside this range a value is a writer's default, such as 72 or 96 dpi, and not a measurement."""

MAX_SIDE_MM = 200
MAX_SIDE_PX = 1_000_000


@dataclass(frozen=True)
class Slide:
    reader: Reader
    geometry: Geometry

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reader.close()

    @property
    def size_um(self) -> tuple[float, float]:
        (width, height), (x, y) = self.reader.sizes[0], self.geometry.mpp
        return width * x, height * y

    def level_mpp(self, level: int) -> tuple[float, float]:
        """A level's µm/px, as x, y."""
        base, size = self.reader.sizes[0], self.reader.sizes[level]
        x, y = base[0] / size[0], base[1] / size[1]
        # Writers reduce by a whole number and round the size, so 4.0003 stands for 4.
        whole = round(x)
        if all(abs(full / whole - part) < 1 for full, part in zip(base, size, strict=True)):
            x = y = whole
        return x * self.geometry.mpp[0], y * self.geometry.mpp[1]

    def level_for(self, mpp: float) -> int:
        """The coarsest level that is fine enough for `mpp`."""
        levels = range(len(self.reader.sizes))
        return max((n for n in levels if max(self.level_mpp(n)) <= mpp * SLACK), default=0)


def open_slide(path: Path, *, mpp: float | None = None, fallback_mpp: float | None = None) -> Slide:
    """`mpp` replaces the file's µm/px; `fallback_mpp` stands in for a missing or absurd one."""
    opened = open_file(path)
    try:
        claimed = opened.mpp
        believed = claimed if claimed and all(map(is_plausible, claimed)) else None
        given = mpp or (None if believed else fallback_mpp)
        scale = (given, given) if given else believed
        if scale is None:
            said = f"claims an implausible {claimed[0]:.4g} µm/px" if claimed else "has no µm/px"
            raise SlideError(
                f"The file {said}. Give the scan's true resolution with --mpp "
                "(about 0.5 for a 20× scan and 0.25 for 40×), or per slide with --manifest."
            )
        geometry = Geometry(
            mpp=scale,
            size=opened.reader.sizes[0],
            mpp_overridden=given is not None,
            file_mpp=believed[0] if given and believed else None,
            bounds_origin=opened.bounds_origin,
            center_offset_nm=opened.center_offset_nm,
            objective_power=opened.objective_power,
            icc_profile=opened.icc_profile,
            focal_planes=opened.focal_planes,
        )
        slide = Slide(opened.reader, geometry)
        _check_limits(slide)
        if has_black_fill(slide.reader):
            filled = geometry.model_copy(update={"black_fill": True})
            slide = Slide(WhitenedReader(slide.reader), filled)
    except BaseException:
        opened.reader.close()
        raise
    return slide


def is_plausible(mpp: float) -> bool:
    return PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]


def _check_limits(slide: Slide) -> None:
    if (mpp := max(slide.geometry.mpp)) > SLACK:
        raise SlideError(
            f"At {mpp:.3g} µm/px it is coarser than the 1 µm/px that 10× needs, and is not "
            "upsampled. Use a finer scan or, if that figure is wrong, correct it in the mpp "
            "column of a --manifest."
        )
    if not is_plausible(min(slide.geometry.mpp)):
        raise SlideError(
            f"{mpp:g} µm/px is finer than any scanner. Give microns per pixel, such as 0.25."
        )
    width, height = slide.reader.sizes[0]
    if max(width, height) > MAX_SIDE_PX or max(slide.size_um) > MAX_SIDE_MM * 1000:
        raise SlideError(
            f"At {width:,} × {height:,} px and {mpp:.3g} µm/px it is past the limit of "
            f"{MAX_SIDE_PX:,} px and {MAX_SIDE_MM} mm a side. Check its µm/px, or split it."
        )
