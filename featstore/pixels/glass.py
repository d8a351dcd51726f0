"""The colour of a slide's background."""

import numpy as np

from featstore.errors import SlideError

DENSITY = -np.log(np.maximum(np.arange(256, dtype=np.float32), 1) / 255)
"""The optical density of each 8-bit level."""


def glass_colour(rgb: np.ndarray) -> np.ndarray:
    """The brightest even, nearly neutral colour that is common; white if there is none."""
    step, (height, width) = max(1, round((rgb.size / 3 / 250_000) ** 0.5)), rgb.shape[:2]
    here, *around = (
        rgb[y : height - 3 + y : step, x : width - 3 + x : step].reshape(-1, 3).astype(np.int16)
        for y, x in ((0, 0), (1, 1), (0, 3), (3, 0), (3, 2))
        if min(height, width) > 3 or (y, x) == (0, 0)
    )
    even = np.all([np.abs(here - beside).max(axis=1, initial=0) <= 2 for beside in around], axis=0)
    pale = here[even & (here.min(axis=1) >= 140) & (np.ptp(here, axis=1) <= 32)]
    # Pure white may be the unscanned area, which can be most of the frame.
    least = max(0.05 * np.count_nonzero(here.min(axis=1) < 254), 0.002 * len(here), 8)
    common = []
    while len(pale) > least:
        bins = (pale // 4) @ np.array([64 * 64, 64, 1])
        colour = np.median(pale[bins == np.bincount(bins).argmax()], axis=0).astype(np.int16)
        near = np.abs(pale - colour).max(axis=1) <= 4
        if near.sum() <= least:
            break
        common.append(colour)
        pale = pale[~near]
    # Beside a faintly tinted colour, pure white is the unscanned area and not the glass.
    faint = [colour for colour in common if colour.min() < 253 and np.ptp(colour) <= 20]
    return max(faint or common, key=lambda colour: colour.sum(), default=np.full(3, 255))


def refuse_dark_field(rgb: np.ndarray) -> None:
    step = max(1, max(rgb.shape) // 512)
    darkest = rgb[:-1:step, :-1:step].min(axis=2)  # the last row and column hold white padding
    if darkest.size and np.median(darkest) < 25 and np.mean(darkest > 100) < 0.02:
        raise SlideError(
            "Its background is black, as in a fluorescence or dark-field scan. "
            "Give a brightfield slide."
        )
