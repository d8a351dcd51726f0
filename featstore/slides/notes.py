"""What a user should know of a slide's file, though it does not stop the extraction."""

from featstore.store.records import Geometry

_LENS_SLACK = 1.6  # cameras differ by less than this; another lens differs by 2


def notes_on(geometry: Geometry) -> list[str]:
    notes = []
    power, mpp = geometry.objective_power, geometry.mpp[0]
    odd_lens = power and not 1 / _LENS_SLACK < power * mpp / 10 < _LENS_SLACK
    if power and odd_lens and not geometry.mpp_overridden:
        notes.append(
            f"Its {power:g}× objective lens suggests {10 / power:.2g} µm/px, but the file says "
            f"{mpp:.3g}, which is used. If that is wrong, correct it in a --manifest."
        )
    if geometry.icc_profile:
        notes.append("Its ICC colour profile is not applied.")
    if geometry.focal_planes > 1:
        notes.append(f"It is a z-stack: one of its {geometry.focal_planes} focal planes is read.")
    if geometry.black_fill:
        notes.append("Its unscanned area is black, and is read as white.")
    return notes
