"""What a pack reveals and what it lacks, in words, for its sender to read before sending."""

from collections.abc import Collection, Mapping, Sequence

from featstore.encoders.catalogue import is_public, licence_of
from featstore.exchange.selection import Facts
from featstore.store import FeatureSpace, SlideRecord, Store
from featstore.store.layout import LABELS, encoder_file
from featstore.store.models import SKETCHES, ModelFiles
from featstore.text import some


def of_store(
    space: FeatureSpace,
    sent: Mapping[str, SlideRecord],
    facts: Facts,
    classes: Collection[str],
    added: Collection[str],
) -> list[str]:
    """`sent` has the pack's records by the slides' ids in the store."""
    records = list(sent.values())
    renamed = all(slide != record.id for slide, record in sent.items())
    kind = "pseudonyms" if renamed else "ids, as they are"
    patients = sorted({record.patient for record in records if record.patient})
    origins = sorted({record.origin for record in records if record.origin})
    having = {name for record in records for name in record.arrays}
    lines = [
        f"Features at {', '.join(space.names)} and positions of "
        f"{sum(record.rows for record in records):,} locations. Whoever has a slide, or its "
        "features, can recognise it by them",
        f"{len(records):,} slide {kind}: {some((record.id for record in records), 3)}",
        patients and f"{len(patients):,} patient {kind}: {some(patients, 3)}",
        "Each slide's µm/px" + (", size, stain colours and tissue mask" * ("mask" in having)),
        "quality" in having and "Each location's tissue share, ink share and sharpness",
        not renamed and "A fingerprint of each slide's file",
        "thumbnail" in having and "Thumbnails, which also show any writing on the scanned glass",
        classes and f"Outlines of {some(sorted(classes), 10)}",
        facts.columns and f"Labels of {len(facts.cells):,} slides: {', '.join(facts.columns)}",
        origins and f"Origins: {some(origins, 10)}",
        any(record.pretrained for record in records) and "Which slides the encoder was trained on",
        *_recipe(space, added),
    ]
    return [line for line in lines if isinstance(line, str)]


def of_model(model: ModelFiles, files: Collection[str]) -> list[str]:
    document = model.document
    sketches = (
        "A one-way sketch of each training slide, and its fold. Whoever has a slide can tell "
        "whether the model was trained on it"
    )
    return [
        f"The weights of its {document.get('head')} heads, and its thresholds and settings",
        f"The target {document.get('settings', {}).get('target')!r}, its classes "
        f"({some(document.get('classes', ()), 10)}) and the region {document.get('region')!r}",
        "The mean and spread of the training slides' features, over all slides",
        *[sketches] * (SKETCHES in files),
        *_recipe(model.space, files),
    ]


def store_notes(
    store: Store,
    sets: Sequence[str],
    sent: Mapping[str, SlideRecord],
    facts: Facts,
    added: Collection[str],
) -> list[str]:
    notes = weights_notes(store.space.at(sets), added)
    if unknown := sorted(s for s, r in sent.items() if s != r.id and not r.patient):
        notes.append(
            f"No patient is known for {len(unknown):,} slide(s) ({some(unknown, 3)}), so the "
            "receiver cannot keep a patient's slides in one fold. Give --slide-table."
        )
    if facts.columns and (unlabelled := sorted(sent.keys() - facts.cells.keys())):
        notes.append(f"{len(unlabelled):,} slide(s) have no label row: {some(unlabelled, 3)}.")
    if LABELS in store.attachments and not facts.columns:
        notes.append(f"Its labels stay behind. To pass them on, give --labels {store.name}.")
    if failed := store.failures():
        notes.append(f"{len(failed):,} slide(s) that failed to extract are left out.")
    return notes


def weights_notes(space: FeatureSpace, files: Collection[str]) -> list[str]:
    needed = {
        recipe.describe_encoder()
        for name, recipe in space.sets.items()
        if recipe.weights and not is_public(recipe) and encoder_file(name) not in files
    }
    advice = "To add slides, the receiver also needs {}. --encoder packs the weights too."
    return [advice.format(some(sorted(needed)))] if needed else []


def _recipe(space: FeatureSpace, files: Collection[str]) -> list[str]:
    names = some(sorted({recipe.encoder for recipe in space.sets.values()}))
    shipped = [name for name in space.names if encoder_file(name) in files]
    weights = [f"The encoder's weights at {', '.join(shipped)}"] if shipped else []
    licences = {
        f"The licence of {recipe.encoder}, which may also bind its features: "
        + (licence_of(recipe) or "not known here, so see the model's own page")
        for recipe in space.sets.values()
        if recipe.architecture or is_public(recipe)
    }
    return [f"The recipe, with the encoder's name: {names}", *sorted(licences), *weights]
