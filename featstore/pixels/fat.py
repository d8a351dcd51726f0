"""Adds the fat that is too pale for the network, by its cell walls and by its place.

The walls are far thinner than a pixel. They leave a faint grain, which is pinker where it is
darker, as noise and dust are not. JPEG blurs that colour away, and then a lobule shows only as
grainier and pinker than the slide's own glass. The stroma of IHC, with a thin blue counterstain,
is as pale, and is added in the same way.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from featstore.pixels.glass import DENSITY

_CELL = 4  # mask pixels, so 64 µm. The sizes below are in cells.
_WINDOW = 5
_NARROWEST_LOBULE = 7
_WIDEST_BAY = 61
_LEAST_GLASS = 5000  # 20 mm². Any less may well be the fat itself.
_STRIP = 128

_DARKEST = 0.15  # in optical density, like all that is measured


class _Signs(NamedTuple):
    """Means over the pale pixels around each cell; NaN where those are few."""

    walls: np.ndarray
    grain: np.ndarray
    pink: np.ndarray
    blue: np.ndarray
    density: np.ndarray


def pale_fat(rgb: np.ndarray, glass: np.ndarray, tissue: np.ndarray, ink: np.ndarray) -> np.ndarray:
    """(H, W) bool from an (H, W, 3) uint8 slide at 16 µm/px, its glass's colour and its masks."""
    found, inked = (mask[::_CELL, ::_CELL] for mask in (tissue, ink))
    signs = _measure(rgb, glass, ink)
    like_fat = _like_fat(signs, found, inked)
    # Tissue has a halo, and dirt lies in specks. A lobule is wide, and touches tissue.
    lobules = ndimage.grey_opening(
        _closed(like_fat, 3) & ~found, _NARROWEST_LOBULE, mode="constant"
    )
    joined = ndimage.binary_propagation(found, mask=_closed(lobules | found, _WINDOW))
    fat = joined & ndimage.maximum_filter(lobules, _NARROWEST_LOBULE)
    # Narrower gaps are filled only amid pale tissue.
    pale = ndimage.grey_opening((found | fat) & (signs.density < 0.06), _WINDOW)
    fat |= like_fat & _closed(pale, 2 * _NARROWEST_LOBULE + 1)
    return fat.repeat(_CELL, 0).repeat(_CELL, 1)[: len(ink), : ink.shape[1]] & ~ink


def _like_fat(signs: _Signs, found: np.ndarray, inked: np.ndarray) -> np.ndarray:
    """What tissue encloses needs less proof. Elsewhere, dirtier glass calls for more."""
    enclosed = ndimage.binary_fill_holes(_closed(ndimage.grey_opening(found, _WINDOW), _WIDEST_BAY))
    bare = ~enclosed & ~ndimage.maximum_filter(found | inked, _WINDOW) & np.isfinite(signs.grain)
    walls, grain, pink = signs.walls, signs.grain, signs.pink
    dirt = 0
    if np.count_nonzero(bare) > 100:
        calm = np.percentile(grain[bare], 25)  # much of the rest may be fat
        grain, pink = grain - 1.8 * calm, pink - np.median(pink[bare & (grain <= calm)])
    if np.count_nonzero(bare) > _LEAST_GLASS:
        dirt = max(0, np.median(walls[bare]))
    inside = (walls > 0.00035) | (grain > 0.0004) & (pink > 0.002) | (grain > 0.003) & (pink > 0)
    outside = (walls > 0.00035 + 4 * dirt) | (grain > 0.0007) & (pink > 0.004 + 20 * dirt)
    is_film = signs.density > 0.005 + 5 * signs.grain  # darker than its grain accounts for
    counterstained = (signs.blue > 0.004) & (signs.density > 0.015) & (grain > 0.0015)
    counterstained &= ~ndimage.maximum_filter(inked, 3 * _WINDOW)  # blue pen smudges
    return np.where(enclosed, inside, outside) & ~is_film | counterstained


def _measure(rgb: np.ndarray, glass: np.ndarray, ink: np.ndarray) -> _Signs:
    """In strips, to spare memory."""
    strips = []
    for top in range(0, -(-len(rgb) // _CELL), _STRIP):
        above = min(top, _WINDOW)
        rows = slice(_CELL * (top - above), _CELL * (top + _STRIP + _WINDOW))
        strips.append(_measure_strip(rgb[rows], glass, ink[rows])[:, above : above + _STRIP])
    return _Signs(*np.concatenate(strips, axis=1))


def _measure_strip(rgb: np.ndarray, glass: np.ndarray, ink: np.ndarray) -> np.ndarray:
    coarse = np.asarray(Image.fromarray(rgb).reduce(2))
    red, green, blue = (DENSITY[coarse[..., c]] - DENSITY[glass[c]] for c in range(3))
    pale = ~ndimage.maximum_filter((green > _DARKEST) | ink[::2, ::2], 3)
    if glass.min() < 253:  # pure white is then the unscanned area
        pale &= ndimage.minimum_filter(coarse[..., 1], 3) < 255

    def around(values: np.ndarray) -> np.ndarray:
        cells = Image.fromarray((values * pale).astype(np.float32)).reduce(_CELL // 2)
        return ndimage.uniform_filter(np.asarray(cells), _WINDOW)

    grain = (green - ndimage.grey_opening(green, 3)).clip(max=0.015)
    pink = green - (red + blue) / 2
    darker, pinker = (v - ndimage.uniform_filter(v, 3) for v in (red + green + blue, pink))
    walls = (darker / 0.009).clip(-1, 1) * pinker.clip(-0.005, 0.005)
    share = around(pale)
    share[share < 0.3] = np.nan
    signs = walls, grain, pink.clip(-0.03, 0.03), red - green, green
    return np.stack([around(values) for values in signs]) / share


def _closed(mask: np.ndarray, size: int) -> np.ndarray:
    """Beyond the picture there is no tissue."""
    return ndimage.grey_closing(np.pad(mask, size), size)[size:-size, size:-size]
