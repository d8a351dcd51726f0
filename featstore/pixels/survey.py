"""All that is settled about a slide before a patch is cut: tissue, locations and stain."""

from dataclasses import dataclass

import numpy as np

from featstore.errors import SlideError
from featstore.pixels import grid
from featstore.pixels.canvas import Canvas
from featstore.pixels.overview import Overview, overview
from featstore.pixels.sample import tissue_pixels
from featstore.pixels.settings import StainChoice
from featstore.pixels.stopwatch import Stopwatch
from featstore.slides.slide import Slide
from featstore.stain.fit import fit_slide
from featstore.store.records import StainFit
from featstore.units import Microns


@dataclass(frozen=True)
class Survey:
    """`centers` is (N, 2) whole microns."""

    canvas: Canvas
    overview: Overview
    centers: np.ndarray
    stride_um: Microns
    stain: StainFit | None

    @property
    def level0_centers(self) -> np.ndarray:
        return self.centers / self.canvas.slide.geometry.mpp


def survey(
    slide: Slide,
    stride_um: int,
    stain: StainChoice,
    clock: Stopwatch | None = None,
    *,
    centers: np.ndarray | None = None,
) -> Survey:
    """With `centers`, those are the locations, wherever the mask finds tissue."""
    clock, canvas = clock or Stopwatch(), Canvas(slide)
    with clock("reading"):
        seen = overview(slide)
        if centers is None:
            centers = grid.locations(seen.mask, slide.size_um, stride_um)
    if seen.damage and not len(centers):
        raise SlideError("Its image data is corrupt, and the rest shows no tissue. Copy it again.")
    fit = None
    if stain.method == "vahadane" and stain.target and len(centers):
        with clock("reading"):
            sample = tissue_pixels(canvas, seen.mask)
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
