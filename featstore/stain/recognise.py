"""Whether tissue has the colours of H&E, which is all that stain normalisation can repaint."""

import numpy as np

from featstore.stain.fit import DENSITY

_MAX_PIXELS = 100_000
_FAINTEST = 0.05  # in optical density; the hue of anything paler is noise
_CLEAR = 0.2  # from here on, an error in the glass's colour hardly changes the hue


def looks_like_he(rgb: np.ndarray, tissue: np.ndarray, glass: np.ndarray) -> bool:
    """From an (H, W, 3) uint8 picture, its (H, W) tissue mask and the colour of its glass.

    Only hues count, so a faded slide passes. So does one with too little colour to judge.
    """
    step = max(1, round((np.count_nonzero(tissue) / _MAX_PIXELS) ** 0.5))
    density = DENSITY[rgb[::step, ::step][tissue[::step, ::step]]] - DENSITY[glass]
    red, green, blue = density[density.max(axis=1) > _FAINTEST].T
    if len(green) < 30:
        return True
    # Haematoxylin and eosin both absorb green most. Blood absorbs blue too, but hardly any red.
    purple = (red + blue < 1.48 * green) & (blue < 0.78 * green) & (red < 1.15 * green)
    pink = (np.maximum(red, blue) < 0.78 * green) | ((red + blue < 1.2 * green) & (blue < green))
    brown = (blue > green) & (blue > 0.15)
    blue_or_green = red > 1.15 * green
    true_green = (red > green) & (blue > 0.85 * green) & (green > 0.15)  # mislabelled channels
    he_share = (purple | pink).mean()
    has_dab = brown.mean() > 0.02 + 5 * pink.mean()  # melanin lies among eosin, and DAB does not
    foreign = blue_or_green.mean() > 0.35 or true_green.mean() > 0.03 + 0.2 * he_share
    # Haematoxylin absorbs red nearly as much as green, and DAB adds blue. Eosin adds only green.
    with_eosin = pink | ((red < 0.92 * green) & (red + blue < 1.35 * green))
    has_eosin = with_eosin[green >= min(np.median(green), _CLEAR)].mean() > 0.15
    return bool(he_share > 0.25 and has_eosin and not has_dab and not foreign)
