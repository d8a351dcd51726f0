"""All that is settled about a slide before a patch is cut: tissue, locations and stain."""

from dataclasses import dataclass, field

import numpy as np

from featstore.errors import SlideError
from featstore.pixels import grid
from featstore.pixels.canvas import Canvas
from featstore.pixels.nesting import parent_of
from featstore.pixels.overview import Overview, overview
from featstore.pixels.sample import tissue_pixels
from featstore.pixels.settings import StainChoice
from featstore.pixels.sharpness import SharpnessMeter
from featstore.pixels.stopwatch import Stopwatch
from featstore.pixels.tissue import MASK_MPP, TISSUE_RULE
from featstore.slides.slide import Slide
from featstore.stain.fit import fit_slide
from featstore.store.records import StainFit
from featstore.units import CELL_UM, Microns

_LEAST_MASK_PIXELS = grid.MIN_TISSUE * (CELL_UM / MASK_MPP) ** 2  # of one location


@dataclass(frozen=True)
class Survey:
    """`centers` is (N, 2) whole microns."""

    canvas: Canvas
    overview: Overview
    centers: np.ndarray
    stride_um: Microns
    stain: StainFit | None
    sharpness: SharpnessMeter = field(default_factory=SharpnessMeter)
    """Fills in while patches are cut."""

    @property
    def level0_centers(self) -> np.ndarray:
        return self.centers / self.canvas.slide.geometry.mpp

    @property
    def tissue_um2(self) -> int:
        """Of the whole slide, whichever locations are kept."""
        return int(np.count_nonzero(self.overview.mask)) * MASK_MPP**2

    def quality(self, centers: np.ndarray) -> np.ndarray:
        """(N, 3) float32: the tissue share, ink share and sharpness around each centre.

        A centre of a finer grid gets those of the 10× location that it belongs to.
        """
        centers = parent_of(centers, self.stride_um)
        shares = (grid.shares(mask, centers) for mask in (self.overview.mask, self.overview.ink))
        return np.column_stack([*shares, self.sharpness.at(centers)]).astype(np.float32)

    def require_he(self, stain: StainChoice) -> None:
        if stain.method != "none" and len(self.centers) and not self.overview.is_he:
            raise SlideError(
                "Its colours are not those of H&E, and stain normalisation would repaint it as "
                "H&E. For another stain, use --stain none. If it is H&E and looks right in "
                "`featstore preview`, give --assume-he."
            )


def survey(
    slide: Slide,
    stride_um: int,
    stain: StainChoice,
    clock: Stopwatch | None = None,
    *,
    centers: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    tissue_rule: int = TISSUE_RULE,
) -> Survey:
    """With `centers`, those are the locations, wherever the mask finds tissue.

    The slide's stored `mask` saves finding it again, but `quality` then knows of no ink.
    """
    clock, canvas = clock or Stopwatch(), Canvas(slide)
    with clock("reading"):
        seen = overview(slide, tissue_rule, mask)
        if centers is None:
            centers = grid.locations(seen.mask, slide.size_um, stride_um, seen.ink)
    if seen.damage and not len(centers):
        raise SlideError("Its image data is corrupt, and the rest shows no tissue. Copy it again.")
    fit = None
    if stain.method == "vahadane" and stain.target and len(centers):
        with clock("reading"):
            # A slide that rule 1 finds empty has no earlier rows that a new sample could move.
            enough = np.count_nonzero(seen.colour_mask) >= _LEAST_MASK_PIXELS
            sample = tissue_pixels(canvas, seen.colour_mask if enough else seen.mask)
        with clock("stain"):
            fit = fit_slide(sample, stain.target)
    return Survey(canvas, seen, centers, Microns(stride_um), fit)


def reason_for(error: Exception) -> str:
    """Why a slide failed, in words that hold no path and no text from the file."""
    if isinstance(error, SlideError):
        return str(error)
    if isinstance(error, MemoryError):
        return "There was not enough memory for it. Free some, or use fewer --workers."
    if isinstance(error, OSError) and error.strerror:
        return f"The file cannot be read: {error.strerror}. Check its path and permissions."
    return (
        f"Reading it stopped with {type(error).__name__}, for an unknown cause. If other viewers "
        "open it, please report this. If they do not, copy it again."
    )
