"""The page of `qc`: one file, without scripts."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from featstore.drawing import jpeg_url
from featstore.explore.metadata import Metadata
from featstore.explore.quality import flags, structure
from featstore.explore.quality.check import Check
from featstore.explore.thumbnails import thumbnail_patch
from featstore.identity.origins import origin_name
from featstore.store import Store, StoredSlide
from featstore.store.set_names import set_title
from featstore.text import printable

PatchReader = Callable[[StoredSlide, np.ndarray, float], Image.Image | None]
"""From a slide, a level-0 centre and a side in microns to a picture, if the slide is at hand."""

# Okabe and Ito's colours, and then Paul Tol's, stay apart with the common colour blindnesses.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#332288", "#999933", "#882255", "#44aa99", "#000000", "#f0e442"),
)
_OTHER = "#b8bec6"
_MOST_THUMBNAILS, _THUMBNAIL_PX, _PATCH_PX = 200, 260, 224


def groupings(metadata: Metadata) -> dict[str, dict[str, str]]:
    """The sites, and the origins if they say something else. A single value says nothing."""
    ways = {"site": metadata.sites}
    if metadata.origins != metadata.sites:
        ways["origin"] = metadata.origins
    return {way: values for way, values in ways.items() if len(set(values.values())) > 1}


def unmeasured(check: Check) -> Iterator[str]:
    """Says which checks were not made, so that a slide without flags is not taken as cleared."""
    count = len(check.profiles)
    for what, field, why in (
        ("Blur and ink", "ink", "imported, or extracted under tissue rule 1"),
        ("Stain", "stain", "imported, or packed without thumbnails"),
    ):
        if lacking := sum(getattr(profile, field) is None for profile in check.profiles):
            yield f"{what} could not be measured on {lacking:,} of {count:,} slides: {why}."
    if count < flags.FEW_SLIDES:
        yield f"Blur and fading are judged among {flags.FEW_SLIDES} or more slides."
    if not check.isolation:
        yield f"Outliers are looked for among {flags.FEW_FOR_OUTLIERS} or more different slides."


def render(
    store: Store,
    name: str,
    check: Check,
    metadata: Metadata,
    effects: Mapping[str, structure.SiteEffect],
    notes: list[str],
    patch: PatchReader | None,
) -> str:
    slides = {profile.slide.id: profile.slide for profile in check.profiles}
    flagged = {slide: found for slide, found in check.flags.items() if found}
    shown = [slides[slide] for slide in flagged if slide in slides][:_MOST_THUMBNAILS]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    return pages.get_template("page.html.jinja").render(
        title=origin_name(store),
        set=set_title(name),
        slides=len(check.flags),
        locations=sum(len(slide.on_grid_of(name)) for slide in slides.values()),
        flagged=flagged,
        counts=Counter(flag for found in flagged.values() for flag in found).most_common(),
        thumbnails={slide.id: _thumbnail(slide) for slide in shown},
        typical=_typical(check),
        notes=notes,
        effects=effects,
        has_sites=bool(groupings(metadata)),
        folds=structure.FOLDS,
        **_maps(check, metadata) if len(slides) > 2 else {},
        **_clusters(check, metadata, name, patch) if slides else {},
    )


def _typical(check: Check) -> dict[str, str] | None:
    """A sound slide of median stain, to compare the flagged ones with."""
    sound = [p for p in check.profiles if p.stain is not None and not check.flags[p.slide.id]]
    if not sound:
        return None
    slide = sorted(sound, key=lambda profile: profile.stain or 0)[len(sound) // 2].slide
    return {"slide": slide.id, "picture": _thumbnail(slide) or ""}


def _maps(check: Check, metadata: Metadata) -> dict[str, Any]:
    method, places = structure.slide_map(check.profiles)
    ids, maps = [profile.slide.id for profile in check.profiles], []
    ways = [(way.capitalize(), values) for way, values in groupings(metadata).items()]
    ways += metadata.labels.items()
    mpp = {profile.slide.id: profile.slide.mpp.mean() for profile in check.profiles}
    resolutions = {slide: f"{own:.2g} µm/px" for slide, own in mpp.items() if np.isfinite(own)}
    if len(set(resolutions.values())) > 1:
        ways.append(("Scan resolution", resolutions))
    for title, values in ways or [("Slides", dict.fromkeys(ids, "slides"))]:
        counts = Counter(values[slide] for slide in ids if slide in values)
        common = [value for value, _ in counts.most_common(len(_COLOURS))]
        colours = dict(zip(common, _COLOURS, strict=False))
        legend = [(value, colours[value], counts[value]) for value in sorted(common)]
        if rest := len(ids) - sum(counts[value] for value in common):
            legend.append(
                ("other or unknown" if len(counts) > len(common) else "unknown", _OTHER, rest)
            )
        points = [
            (x, 1 - y, colours.get(values.get(slide, ""), _OTHER), slide, values.get(slide))
            for slide, (x, y) in zip(ids, places.tolist(), strict=True)
        ]
        points.sort(
            key=lambda point: (
                point[3] in check.flags and bool(check.flags[point[3]]),
                point[2] != _OTHER,
            )
        )
        maps.append({"title": title, "legend": legend, "points": points})
    return {
        "method": method,
        "maps": maps,
        "radius": float(np.clip(50 / len(ids) ** 0.5, 2.2, 5.5)),
    }


def _clusters(
    check: Check, metadata: Metadata, name: str, patch: PatchReader | None
) -> dict[str, Any]:
    sources: set[str] = set()

    def picture(slide: StoredSlide, row: int) -> str | None:
        center, side = slide.centers_of(name)[row], slide.space.sets[name].side_um
        if patch and (found := patch(slide, center, side)):
            return _data_url(found)
        found = thumbnail_patch(slide, center, side, _PATCH_PX)
        sources.add("thumbnail" if found else "none")
        return _data_url(found) if found else None

    clusters = []
    ways = [*groupings(metadata).items(), *metadata.labels.items()]
    for cluster in structure.tissue_clusters(check.profiles):
        examples = [(slide.id, row, picture(slide, row)) for slide, row in cluster.examples]
        leaning = [text for way, values in ways if (text := _leaning(cluster, check, way, values))]
        clusters.append({"cluster": cluster, "examples": examples, "leaning": leaning})
    recipe = next(iter(check.profiles)).slide.space.sets[name]
    side = None if recipe.nominal else recipe.side_um
    return {"clusters": clusters, "sources": sources, "side": side}


def _leaning(
    cluster: structure.Cluster, check: Check, way: str, values: Mapping[str, str]
) -> str | None:
    """Names a value that has most of the cluster, and far more than its share of the slides."""
    weights: dict[str, float] = {}
    for slide in cluster.shares.keys() & values.keys():
        weights[values[slide]] = weights.get(values[slide], 0) + cluster.shares[slide]
    if not weights:
        return None
    value = max(sorted(weights), key=weights.__getitem__)
    known = [values[p.slide.id] for p in check.profiles if p.slide.id in values]
    share, expected = weights[value] / sum(weights.values()), known.count(value) / len(known)
    if share < expected + (1 - expected) / 2:
        return None
    return f"{share:.0%} from {way} {value}, which has {expected:.0%} of the slides"


def _thumbnail(slide: StoredSlide) -> str | None:
    if (pixels := slide.thumbnail) is None:
        return None
    picture = Image.fromarray(pixels)
    picture.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
    return _data_url(picture)


def _data_url(picture: Image.Image) -> str:
    return jpeg_url(picture, quality=85)
