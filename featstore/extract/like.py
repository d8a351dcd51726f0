"""`extract --like` and `verify --probe`: another lab's recipes, and proof that it is met here."""

from collections import defaultdict
from collections.abc import Iterable

from featstore.encoders.device import pick_device
from featstore.errors import FeatureSpaceError
from featstore.extract.extractor import Extractor
from featstore.extract.finding import Owner, encoders_like
from featstore.extract.pipeline import PRECISIONS, EncoderChoices, Pipeline
from featstore.extract.quantise import int8_device
from featstore.pixels import settings
from featstore.pixels.settings import NO_STAIN, StainChoice
from featstore.store import Store, StoreLike
from featstore.store.compatibility import choose_sets, probe_cosines
from featstore.store.models import open_store_or_model
from featstore.store.set_names import SetChoice, scale_of
from featstore.store.space import PROBE_COSINE
from featstore.units import Microns, ScaleChoice
from featstore.validated import Frozen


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
    trust_remote_code: bool = False,
) -> list[Pipeline]:
    """The sets of a store or model, with one pipeline for each stain, number type and stride.

    Sets without stain normalisation join those with one, so that the slides are read once.
    """
    settings.require_one_of("precision", precision, PRECISIONS)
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
    unstained = frozenset(name for name in names if owner.space.sets[name].stain == "none")
    for key in list(groups):
        if key[0] != NO_STAIN:
            groups[key] += groups.pop((NO_STAIN, *key[1:]), [])
    settings.choose_scales(map(scale_of, names), settings.ALL_SCALES)
    encoders, pipelines = encoders_like(owner, names, encoder, trust_remote_code), []
    advice = "Leave out --precision, and use the release of featstore that made it."
    for (stain, numbers, _), own in groups.items():
        arithmetic = "int8" if (precision, numbers) == ("auto", "int8") else precision
        ranges = {name: owner.space.sets[name].int8_ranges for name in own}
        pipeline = Pipeline({name: encoders[name] for name in own}, stain, arithmetic, unstained)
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
                strides[name].add(sampling.with_split(1).stride_um)
    return strides


def check_probe(
    store: StoreLike,
    *,
    encoder: EncoderChoices | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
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
    trust_remote_code
        Let a repository given as `encoder` run its own Python code.
    """
    owner, cosines = open_store_or_model(store), dict[str, float]()
    for pipeline in pipelines_like(owner, encoder=encoder, trust_remote_code=trust_remote_code):
        chosen = int8_device(device) if pipeline.precision == "int8" else device
        with Extractor(pipeline, pick_device(chosen)) as extractor:
            cosines |= probe_cosines(owner, extractor.probe())
    return ProbeCheck(ok=min(cosines.values()) >= PROBE_COSINE, cosines=cosines)
