"""`extract --like` and `verify --probe`: another lab's recipes, and proof that it is met here."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from featstore.encoders.device import pick_device
from featstore.encoders.encoder import Encoder
from featstore.encoders.hub import is_hub_name
from featstore.encoders.loading import EncoderChoice, load_encoders
from featstore.errors import FeatstoreError, FeatureSpaceError
from featstore.extract.extractor import Extractor
from featstore.extract.pipeline import EncoderChoices, Pipeline, encoder_choices
from featstore.extract.quantise import int8_device
from featstore.pixels import settings
from featstore.pixels.settings import StainChoice
from featstore.store import Store, StoreLike
from featstore.store.compatibility import choose_sets, probe_cosines
from featstore.store.layout import encoder_file
from featstore.store.models import ModelFiles, open_store_or_model
from featstore.store.set_names import SetChoice, scale_of
from featstore.store.space import PROBE_COSINE, Recipe
from featstore.units import Microns, ScaleChoice
from featstore.validated import Frozen

Owner = Store | ModelFiles


class ProbeCheck(Frozen):
    """Per feature set, the lowest cosine between this machine's probe and the stored one."""

    ok: bool
    cosines: dict[str, float]
    needed: float = PROBE_COSINE


def pipelines_like(
    owner: Owner,
    sets: SetChoice | None = None,
    scales: ScaleChoice | None = None,
    encoder: EncoderChoices | None = None,
    precision: str = "auto",
) -> list[Pipeline]:
    """The sets of a store or model, with one pipeline for each stain, number type and stride."""
    settings.require_one_of("precision", precision, ("auto", "float32", "int8"))
    names, strides = choose_sets(owner, sets, scales), _strides(owner)
    groups = defaultdict(list)
    for name, recipe in owner.space.at(names).sets.items():
        if recipe.pixel_rule is None or recipe.stain is None or name not in owner.probe:
            raise FeatureSpaceError(
                f"{owner.name} holds features from another tool ({name}), so it has no recipe or "
                "probe that featstore can follow. Use that tool, and `featstore import`."
            )
        if (recipe.stain == "none") != (recipe.stain_target is None):
            raise FeatureSpaceError(f"The stain settings of {owner.name} contradict each other.")
        stain = StainChoice(recipe.stain, recipe.stain_target)
        groups[stain, recipe.numbers, frozenset(strides[name])].append(name)
    settings.choose_scales(map(scale_of, names))
    encoders, pipelines = encoders_like(owner, names, encoder), []
    advice = "Leave out --precision, and use the release of featstore that made it."
    for (stain, numbers, _), own in groups.items():
        arithmetic = "int8" if (precision, numbers) == ("auto", "int8") else precision
        ranges = {name: owner.space.sets[name].int8_ranges for name in own}
        pipeline = Pipeline({name: encoders[name] for name in own}, stain, arithmetic)
        pipelines.append(pipeline.with_ranges(ranges) if arithmetic == "int8" else pipeline)
        sides = owner.name, "this run"
        owner.space.require_same(pipelines[-1].space, names=sides, advice=advice, sets=own)
    return pipelines


def stride_like(owner: Owner | None, sets: Iterable[str]) -> Microns | None:
    """The stride of these sets in a store, if its slides share one. A model has none."""
    strides = _strides(owner)
    found = {stride for name in sets for stride in strides[name]}
    return found.pop() if len(found) == 1 else None


def _strides(owner: Owner | None) -> dict[str, set[Microns]]:
    strides = defaultdict(set)
    for record in owner.records(damage={}) if isinstance(owner, Store) else ():
        for name in record.sets:
            if sampling := record.sampling_of(name):
                strides[name].add(sampling.stride_um)
    return strides


def encoders_like(
    owner: Owner, sets: Sequence[str], given: EncoderChoices | None
) -> dict[str, Encoder]:
    """The very weights of `owner`: those `given`, those packed with it, or those on the hub."""
    wanted = {name: owner.space.sets[name] for name in sets}
    found: dict[str | None, Encoder] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for choice in encoder_choices(given):
                found |= _fitting(choice, wanted)
            for name, recipe in wanted.items():
                if recipe.weights not in found:
                    found |= _fitting(_source(owner, name, Path(folder)), {name: recipe})
        except FeatstoreError as error:
            raise _weights_needed(owner, sets, str(error)) from error
    # Under the owner's name, whatever the file is called here.
    return {name: replace(found[r.weights], name=r.encoder) for name, r in wanted.items()}


def _fitting(choice: EncoderChoice, wanted: Mapping[str, Recipe]) -> dict[str | None, Encoder]:
    """By their hashes, the encoders of `choice` that a set wants. It is an error if none does."""
    found: dict[str | None, Encoder] = {}
    problem = None
    for name, recipe in wanted.items():
        try:
            if recipe.weights not in found:
                (encoder,) = load_encoders(choice, [scale_of(name)]).values()
                if encoder.digest != recipe.weights:
                    raise FeatstoreError(f"{encoder.name} has weights {encoder.digest}.")
                found[encoder.digest] = encoder
        except FeatstoreError as error:
            problem = problem or error
    if problem and not found:
        raise problem
    return found


def check_probe(
    store: StoreLike, *, encoder: EncoderChoices | None = None, device: str = "auto"
) -> ProbeCheck:
    """Whether this machine reproduces the features of a store or model. It needs no slide.

    Parameters
    ----------
    store
        A store or a model.
    encoder
        Weights that were not packed with it and are not on the hub: one choice, or a list.
    device
        `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    owner, cosines = open_store_or_model(store), dict[str, float]()
    for pipeline in pipelines_like(owner, encoder=encoder):
        chosen = int8_device(device) if pipeline.precision == "int8" else device
        with Extractor(pipeline, pick_device(chosen)) as extractor:
            cosines |= probe_cosines(owner, extractor.probe())
    return ProbeCheck(ok=min(cosines.values()) >= PROBE_COSINE, cosines=cosines)


def _source(owner: Owner, name: str, folder: Path) -> str | Path:
    """A received name is never taken as a path on this machine."""
    if (packed := encoder_file(name)) in owner.attachments:
        path = folder / Path(packed).name
        path.write_bytes(owner.read(packed))
        return path
    encoder = owner.space.sets[name].encoder
    if not is_hub_name(encoder) or Path(encoder).exists():
        raise FeatstoreError("They were not packed with it.")
    return encoder


def _weights_needed(owner: Owner, sets: Sequence[str], cause: str) -> FeatureSpaceError:
    wanted = owner.space.at(sets).sets
    lines = [f"  {name}: {r.encoder}, weights {r.weights}" for name, r in wanted.items()]
    return FeatureSpaceError(
        "\n".join([f"{owner.name} needs these weights:", *lines, cause])
        + "\nGet them from whoever made it, and give their file or folder to --encoder."
    )
