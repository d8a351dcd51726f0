"""Lengths and magnifications. Each unit is a type of its own, so mypy refuses to mix them."""

import math
from collections.abc import Iterable
from typing import Annotated, NewType

from pydantic import Field

from featstore.errors import SettingsError

Microns = NewType("Microns", int)
"""A length on the glass. Grids lie on whole microns."""
PatchPixels = NewType("PatchPixels", int)
"""A length in a patch, at the patch's own scale."""
CanvasPixels = NewType("CanvasPixels", int)
"""A length on the canvas that patches are cut from."""
MicronsPerPixel = NewType("MicronsPerPixel", float)

PATCH_PX = PatchPixels(224)
"""The side of a patch, unless its encoder needs another."""
CELL_UM = Microns(224)
"""The side of a location at 10× and coarser, and the stride of their grid without overlap."""

SCALE_PATTERN = r"[0-9]+(?:\.[0-9]+)?x"
ScaleName = Annotated[str, Field(pattern=f"^{SCALE_PATTERN}$")]
ScaleChoice = str | float | Iterable[str | float]


def scale_name(scale: str | float) -> str:
    """The name that stores use: `10`, `"10X"` and `"10×"` all give `"10x"`."""
    try:
        power = float(str(scale).strip().lower().rstrip("x×"))
    except ValueError:
        power = math.nan
    if not 0.01 <= power <= 1000:
        raise SettingsError(f"{scale!r} is not a scale. Give a magnification, such as 10x or 2.5x.")
    return f"{power:g}x"


def scale_mpp(name: str) -> MicronsPerPixel:
    """Microns per pixel at a scale: 10x is 1 µm/px."""
    return MicronsPerPixel(10 / float(name.removesuffix("x")))


def ordered_scales(scales: ScaleChoice) -> list[str]:
    """The scales' names, once each, from the coarsest to the finest. Text may list several."""
    if isinstance(scales, str):
        scales = scales.replace(",", " ").split()
    names = {scale_name(s) for s in (scales if isinstance(scales, Iterable) else [scales])}
    return sorted(names, key=scale_mpp, reverse=True)


def split_at(mpp: MicronsPerPixel) -> int:
    """Canvas pixels per micron, and locations along the side of a 10× location: 2 at 20×."""
    return max(1, round(1 / mpp))
