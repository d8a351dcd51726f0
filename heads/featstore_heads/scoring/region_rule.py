"""Which region `score` uses, and what it says of the slides that lack it."""

from collections.abc import Mapping

from featstore.errors import ModelError
from featstore.store import StoredSlide
from featstore.store.regions import TISSUE, resolve_region
from featstore.text import normalise, some
from featstore_heads.model import Manifest, Model
from featstore_heads.settings import AUTO


def choose_rule(saved: Model, slides: Mapping[str, StoredSlide], region: str | None) -> str:
    """The model's own region rule, unless the user picks another."""
    manifest = saved.manifest
    if region is None or normalise(region) == normalise(manifest.region):
        return manifest.region
    if normalise(region) != AUTO:
        return resolve_region(slides.values(), region)
    if not manifest.detector:
        raise ModelError(
            f"{saved.name} has no region detector for --region {AUTO}. One is trained with "
            "`train --region NAME` on slides that have outlines and the tissue around them."
        )
    return AUTO


def refusal(refused: Mapping[str, str], manifest: Manifest, rule: str) -> str:
    slides = some(f"{slide} ({why})" for slide, why in refused.items())
    return f"Not scored, since they lack the region: {slides}. {_other_rules(manifest, rule)}"


def _other_rules(manifest: Manifest, rule: str) -> str:
    if rule in (TISSUE, AUTO):
        return "Extract them with all their tissue, or give --region with an outlined class."
    detect = f"--region {AUTO} to detect the region, or " if manifest.detector else ""
    return (
        f"The model was trained on {manifest.region!r}. Add outlines with `featstore annotate`, "
        f"or give {detect}--region {TISSUE} to score all tissue."
    )
