"""`extract --like` and `verify --probe`: another lab's recipe, and proof that it is met here."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featstore.encoders.device import pick_device
from featstore.encoders.weights import Encoder, EncoderChoice, is_hub_name, load_encoders
from featstore.errors import FeatstoreError, FeatureSpaceError, SettingsError
from featstore.extract.extractor import Extractor
from featstore.extract.recipe import Recipe
from featstore.pixels import settings
from featstore.pixels.grid import PATCH_PX
from featstore.pixels.settings import PathLike, StainChoice
from featstore.store import Store, StoreLike
from featstore.store.compatibility import choose_scales, probe_cosine
from featstore.store.layout import encoder_file
from featstore.store.models import ModelFiles, open_store_or_model
from featstore.store.space import PROBE_COSINE, ScaleChoice
from featstore.validated import Frozen

Owner = Store | ModelFiles


class ProbeCheck(Frozen):
    """Per scale, the lowest cosine between this machine's probe and the stored one."""

    ok: bool
    cosines: dict[str, float]
    needed: float = PROBE_COSINE


def recipe_like(
    owner: Owner,
    scales: ScaleChoice | None = None,
    encoder: EncoderChoice | None = None,
    stain: str | None = None,
    stain_target: PathLike | None = None,
    precision: str = "auto",
) -> Recipe:
    """The recipe of a store or model. The options may narrow it, but not change it."""
    space = owner.space
    if space.pixel_rule is None or space.stain is None or not owner.probe:
        raise FeatureSpaceError(
            f"{owner.name} holds features from another tool, so it has no recipe or probe that "
            "featstore can follow. Use that tool, and `featstore import`."
        )
    if stain_target is not None or stain not in (None, space.stain):
        raise SettingsError("--like sets the stain. Leave out --stain and --stain-target.")
    if (space.stain == "none") != (space.stain_target is None):
        raise FeatureSpaceError(f"The stain settings of {owner.name} contradict each other.")
    settings.require_one_of("precision", precision, ("auto", "float32", "int8"))
    if precision == "auto" and space.numbers == "int8":
        precision = "int8"
    names = settings.choose_scales(choose_scales(owner, scales))
    encoders = encoders_like(owner, names, encoder)
    recipe = Recipe(encoders, StainChoice(space.stain, space.stain_target), precision)
    advice = "Leave out --precision, and use the release of featstore that made it."
    space.require_same(recipe.space, names=(owner.name, "this run"), advice=advice, scales=names)
    return recipe


def overlap_like(owner: Owner | None) -> float:
    """The overlap of a store's slides, if they share one. A model has none."""
    records = owner.records(damage={}) if isinstance(owner, Store) else []
    strides = {record.sampling.stride_um for record in records if record.sampling}
    return max(0, 1 - strides.pop() / PATCH_PX) if len(strides) == 1 else 0


def encoders_like(
    owner: Owner, scales: Sequence[str], given: EncoderChoice | None
) -> dict[str, Encoder]:
    """The very weights of `owner`: those `given`, those packed with it, or those on the hub."""
    wanted = {scale: owner.space.scales[scale] for scale in scales}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            choice = given or {scale: _source(owner, scale, Path(folder)) for scale in scales}
            found = load_encoders(choice, scales)
        except FeatstoreError as error:
            raise _weights_needed(owner, scales, str(error)) from error
    for scale, encoder in found.items():
        if encoder.digest != wanted[scale].weights:
            raise _weights_needed(owner, scales, f"{encoder.name} has weights {encoder.digest}.")
    # Under the owner's name, whatever the file is called here.
    named = {e.digest: replace(e, name=wanted[scale].encoder) for scale, e in found.items()}
    return {scale: named[encoder.digest] for scale, encoder in found.items()}


def compare_probe(owner: Owner, probe: Mapping[str, np.ndarray]) -> ProbeCheck:
    stored = owner.probe
    cosines = {scale: probe_cosine(stored.get(scale), rows) for scale, rows in probe.items()}
    return ProbeCheck(ok=min(cosines.values()) >= PROBE_COSINE, cosines=cosines)


def check_probe(
    store: StoreLike, *, encoder: EncoderChoice | None = None, device: str = "auto"
) -> ProbeCheck:
    """Whether this machine reproduces the features of a store or model. It needs no slide."""
    owner = open_store_or_model(store)
    with Extractor(recipe_like(owner, encoder=encoder), pick_device(device)) as extractor:
        return compare_probe(owner, extractor.probe())


def _source(owner: Owner, scale: str, folder: Path) -> str | Path:
    """A received name is never taken as a path on this machine."""
    if (packed := encoder_file(scale)) in owner.attachments:
        path = folder / Path(packed).name
        path.write_bytes(owner.read(packed))
        return path
    name = owner.space.scales[scale].encoder
    if not is_hub_name(name) or Path(name).exists():
        raise FeatstoreError("They were not packed with it.")
    return name


def _weights_needed(owner: Owner, scales: Sequence[str], cause: str) -> FeatureSpaceError:
    wanted = {scale: owner.space.scales[scale] for scale in scales}
    lines = [
        f"  {scale}: {space.encoder}, weights {space.weights}" for scale, space in wanted.items()
    ]
    return FeatureSpaceError(
        "\n".join([f"{owner.name} needs these weights:", *lines, cause])
        + "\nGet them from whoever made it, and give their file or folder to --encoder."
    )
