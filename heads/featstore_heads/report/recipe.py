"""How a model was made, and where that departs from the published method."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from statistics import median

from featstore.store.regions import ANY, TISSUE
from featstore_heads.data.study import Study, Subject
from featstore_heads.model import Manifest
from featstore_heads.trainers.interface import Curve, Head

_HEADS = {
    "linear": "A ridge discriminant on standardised features, with classes, patients and slides "
    "weighted equally. The validation fold picks the ridge strength and the scale of the logits.",
    "mlp": "A three-layer MLP on standardised features. It starts from the linear head's solution, "
    "and all its layers are trained with AdamW on batches of 256 rows in which classes, patients "
    "and slides are equally likely. The validation fold's patch AUC picks the epoch.",
    "paper": "The published three-layer MLP, trained with SGD (batch 256, momentum 0.9, learning "
    "rate 0.001, 20 warm-up steps, cosine annealing) on every row, without class weights. The "
    "validation fold's patch AUC picks the epoch.",
    "attention": "Gated attention pooling on standardised features. Its classifier starts from the "
    "linear head's solution, and all its layers are trained with AdamW on slides in which classes "
    "and patients are equally likely. The validation fold's slide AUC picks the epoch.",
}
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


def recipe(
    manifest: Manifest,
    subjects: Iterable[Subject],
    head: Head | None,
    curves: Sequence[Curve | None],
) -> dict[str, str]:
    space, ask = manifest.space, manifest.settings
    lines = {
        f"Features at {name.replace('x', '×')}": f"{scale.dim:,} dimensions from "
        f"{scale.describe_encoder()}, on patches of {scale.patch_px} px at {scale.mpp:g} µm/px"
        for name, scale in ((name, space.scales[name]) for name in manifest.scales)
    }
    lines["Stain normalisation"] = _STAINS[space.stain]
    records = [subject.slide.record for subject in subjects]
    if strides := Counter(record.sampling.stride_um for record in records if record.sampling):
        lines["Grid"] = ", ".join(f"{um} µm apart on {n:,} slides" for um, n in strides.items())
    if arithmetic := sorted({name for record in records for name in record.arithmetic.values()}):
        lines["Encoder arithmetic"] = ", ".join(arithmetic)
    lines["Training rows"] = describe_region(manifest.region, ask.min_region_fraction)
    lines["Head"] = _HEADS.get(ask.preset or manifest.head, manifest.head)
    if is_dataclass(head) and fields(head) and type(head).__module__.startswith("featstore_heads"):
        values = (f"{f.name.replace('_', ' ')} {getattr(head, f.name)}" for f in fields(head))
        lines["Head settings"] = ", ".join(values)
    kept = sorted(int(curve.x[curve.chosen]) for curve in curves if curve)
    if kept and manifest.head in ("mlp", "attention") and not ask.preset:
        lines["Stopping points"] = (
            f"The weights were kept after a median of {median(kept):g} training steps "
            f"({kept[0]} to {kept[-1]}) in {len(kept)} fits."
        )
    pooling = "attention-pooled" if manifest.head == "attention" else "the mean over its locations"
    lines["Ensemble"] = (
        f"The mean of the scales' probabilities. A slide's probability is {pooling}."
    )
    repeats = f", repeated {ask.repeats} times" if ask.repeats > 1 else ""
    lines["Folds"] = f"{ask.folds}, split by {ask.split_by}{repeats}, with seed {ask.seed}"
    lines["Software"] = manifest.written_by
    return lines


def _self_training(study: Study, scale: str) -> tuple[str, bool]:
    """How a scale's encoder was trained, and whether that departs from the paper."""
    used = study.stores[0].header.pretraining[scale].settings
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
    """Those that apply to this model, each as what was done and what the paper did."""
    space, ask = manifest.space, manifest.settings
    pretrained = all(scale in study.stores[0].header.pretraining for scale in manifest.scales)
    encoders = sorted({space.scales[scale].encoder for scale in manifest.scales})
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
        **dict(_self_training(study, scale) for scale in manifest.scales if pretrained),
        stain[space.stain]: True,
        f"The scales are {', '.join(manifest.scales).replace('x', '×')}; the paper uses 2.5×, 5× "
        "and 10×.": manifest.scales != ["2.5x", "5x", "10x"],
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
