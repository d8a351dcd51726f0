"""How a model was made, and where that departs from the published method."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from statistics import median

from featstore.store.records import SlideRecord
from featstore.store.regions import ANY, TISSUE
from featstore.store.set_names import set_title
from featstore.store.space import Recipe
from featstore_heads.data.study import Study, Subject
from featstore_heads.model import Manifest
from featstore_heads.trainers.interface import Curve, Head

_HEADS = {
    "linear": "A ridge discriminant on standardised features, with classes, patients and slides "
    "weighted equally. The validation fold picks the ridge strength and the scale of the logits.",
    "blend": "A blend of seven ridge models: two of each slide's mean and deviations, two of its "
    "mean, and three of its mean in units of the rows' covariance. They learn from all slides "
    "outside the test fold, and a cross-validation among those slides weights them. The sixth "
    "gives each location's probability.",
    "mlp": "A three-layer MLP on standardised features. It starts from the linear head's solution, "
    "and all its layers are trained with AdamW on batches of 256 rows in which classes, patients "
    "and slides are equally likely. The validation fold's patch AUC picks the epoch.",
    "paper": "The published three-layer MLP, trained with SGD (batch 256, momentum 0.9, learning "
    "rate 0.001, 20 warm-up steps, cosine annealing) on every row, without class weights. The "
    "validation fold's patch AUC picks the epoch.",
    "attention": "Gated attention pooling on standardised features. Its classifier starts from "
    "ridge models of the slides' means, and all its layers are trained with AdamW on slides in "
    "which classes and patients are equally likely. The validation fold's slide AUC picks the "
    "epoch.",
}
_RIDGE = (
    "{} with a ridge penalty, on each patient's standardised {} of the features. It learns from "
    "all folds but the test fold, and a cross-validation within them picks the strength."
)
_RIDGE_MODELS = {"survival": "Cox's model", "regression": "Least squares"}
_RIDGE_INPUTS = {"ridge": "mean and standard deviation", "linear": "mean"}
_STAINS = {
    "vahadane": "Vahadane, fitted once per slide",
    "staintools": "Vahadane by StainTools, fitted per patch",
    "none": "none",
    None: "unknown",
}


def describe_region(region: str, min_fraction: float) -> str:
    if region == TISSUE:
        return "all tissue"
    outline = "any outline" if region == ANY else f"an outline of class {region!r}"
    share = f", with at least {min_fraction:.0%} of the finest patch" if min_fraction else ""
    return f"locations centred inside {outline}{share}"


def _features(made: Recipe) -> str:
    return (
        f"{made.dim:,} dimensions from {made.describe_encoder()}, "
        f"on patches of {made.describe_patches()}"
    )


def _strides(records: Iterable[SlideRecord], name: str) -> str:
    strides = Counter(found.stride_um for r in records if (found := r.sampling_of(name)))
    return ", ".join(f"{um} µm apart on {count:,} slides" for um, count in strides.items())


def _per_set(texts: Mapping[str, str]) -> str:
    """Each different text once, with the sets that it holds for unless that is all."""
    groups = defaultdict(list)
    for name, text in texts.items():
        groups[text].append(set_title(name))
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{', '.join(names)}: {text}" for text, names in groups.items())


def recipe(
    manifest: Manifest,
    subjects: Iterable[Subject],
    head: Head | None,
    curves: Sequence[Curve | None],
) -> dict[str, str]:
    space, ask = manifest.space, manifest.settings
    lines = {
        f"Features at {set_title(name)}": _features(space.sets[name]) for name in manifest.sets
    }
    stains = (_STAINS[space.sets[name].stain] for name in manifest.sets)
    lines["Stain normalisation"] = _per_set(dict(zip(manifest.sets, stains, strict=True)))
    records = [subject.slide.record for subject in subjects]
    if grids := {name: text for name in manifest.sets if (text := _strides(records, name))}:
        lines["Grid"] = _per_set(grids)
    used = (record.arithmetic.get(name) for record in records for name in space.sets)
    if arithmetic := sorted(set(filter(None, used))):
        lines["Encoder arithmetic"] = ", ".join(arithmetic)
    lines["Training rows"] = describe_region(manifest.region, ask.min_region_fraction)
    lines["Head"] = _HEADS.get(ask.preset or manifest.head, manifest.head)
    if manifest.task.name in _RIDGE_MODELS and manifest.head in _RIDGE_INPUTS:
        lines["Head"] = _RIDGE.format(
            _RIDGE_MODELS[manifest.task.name], _RIDGE_INPUTS[manifest.head]
        )
    if is_dataclass(head) and fields(head) and type(head).__module__.startswith("featstore_heads"):
        values = (f"{f.name.replace('_', ' ')} {getattr(head, f.name)}" for f in fields(head))
        lines["Head settings"] = ", ".join(values)
    kept = sorted(int(curve.x[curve.chosen]) for curve in curves if curve)
    if kept and manifest.head in ("mlp", "attention") and not ask.preset:
        lines["Stopping points"] = (
            f"The weights were kept after a median of {median(kept):g} training steps "
            f"({kept[0]} to {kept[-1]}) in {len(kept)} fits."
        )
    poolings = {"attention": "attention-pooled", "blend": "the blend's, not its locations' mean"}
    poolings["ridge"] = "the whole model's, and a location's is from a model of the means alone"
    pooling = poolings.get(manifest.head, "the mean over its locations")
    lines["Ensemble"] = (
        f"The mean of the feature sets' {manifest.task.plural}. "
        f"A slide's {manifest.task.column} is {pooling}."
    )
    repeats = f", repeated {ask.repeats} times" if ask.repeats > 1 else ""
    lines["Folds"] = f"{ask.folds}, split by {ask.split_by}{repeats}, with seed {ask.seed}"
    lines["Software"] = manifest.written_by
    return lines


def _self_training(study: Study, name: str) -> tuple[str, bool]:
    """How a set's encoder was trained, and whether that departs from the paper."""
    used = study.stores[0].header.pretraining[name].settings
    method, start = used.get("method", "an unknown method"), used.get("init", "unknown")
    changed = ("epochs", "steps", "learning_rate", "queue_size", "key_momentum")
    as_published = (method, start, used.get("preset")) == ("neighbor", "random", "paper")
    as_published &= (used.get("batch_size"), used.get("crop")) == (128, 224)
    as_published &= all(used.get(name) is None for name in changed)
    length = f" for {used['steps']} steps" if used.get("steps") is not None else ""
    length = length or (f" for {used['epochs']} epochs" if used.get("epochs") is not None else "")
    return (
        f"Self-training used the {method} method from {start} weights{length}, with settings of "
        "its own; the paper trains with neighbours from random weights for 100 epochs.",
        not as_published,
    )


def departures(manifest: Manifest, study: Study) -> list[str]:
    """Those that apply to this model, each as what was done and what the paper did.

    There are none unless the model follows the paper's recipe, or asks its question.
    """
    space, ask = manifest.space, manifest.settings
    of_ebv = re.search("ebv|epstein", " ".join([ask.target, *manifest.classes]), re.IGNORECASE)
    if not (ask.preset or (of_ebv and manifest.positive)) or manifest.task.name != "classification":
        return []
    pretrained = all(name in study.stores[0].header.pretraining for name in manifest.sets)
    encoders = sorted({space.sets[name].encoder for name in manifest.sets})
    stain = {
        "vahadane": "Stain was fitted once per slide rather than per patch, and normalised for the "
        "heads' patches too.",
        "staintools": "Stain was normalised for the heads' patches too.",
        "none": "Stain was not normalised; the paper uses Vahadane's method.",
        None: "The vectors were made elsewhere, so their pixels and stain handling are unknown.",
    }
    found = {
        f"The encoder ({' and '.join(encoders)}) was not self-trained; the paper trains one "
        "ResNet-50 per scale with MoCo and neighbouring patches.": not pretrained,
        **dict(_self_training(study, name) for name in manifest.sets if pretrained),
        **{stain[space.sets[name].stain]: True for name in manifest.sets},
        f"The feature sets are {', '.join(map(set_title, manifest.sets))}; the paper uses 2.5×, "
        "5× and 10×.": manifest.sets != ["2.5x", "5x", "10x"],
        "All tissue was used; the paper uses outlined tumour regions.": manifest.region == TISSUE,
        f"The head is {manifest.head}; the paper uses a three-layer MLP.": manifest.head != "mlp",
        "The MLP has a faster recipe, with balanced sampling and early stopping; the paper runs "
        "100 epochs of SGD.": manifest.head == "mlp" and not ask.preset,
        f"The MLP ran for {ask.epochs} epochs; the paper runs 100.": bool(ask.preset)
        and ask.epochs not in (None, 100),
        f"Folds are split by {ask.split_by}; the paper splits by slide.": ask.split_by != "slide",
        f"There are {ask.folds} folds; the paper has five.": ask.folds != 5,
        f"The cross-validation was run {ask.repeats} times; the paper runs it once.": ask.repeats
        > 1,
    }
    return [text for text, applies in found.items() if applies]
