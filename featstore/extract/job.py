"""`extract`: slides in, a store out."""

import time
from collections.abc import Callable
from contextlib import suppress

from featstore.encoders.device import pick_device
from featstore.encoders.weights import EncoderChoice, load_encoders
from featstore.errors import SettingsError, StoreError
from featstore.extract import settings
from featstore.extract.extractor import Extractor, feature_space
from featstore.extract.inputs import SlidePaths, gather
from featstore.extract.probe import require_probe
from featstore.extract.progress import Progress, Summary, Tally
from featstore.extract.settings import DEFAULT_ENCODER, SCALES, PathLike, ScaleChoice
from featstore.extract.task import Rules
from featstore.slides.discovery import SlideSource
from featstore.slides.grid import stride_um
from featstore.store import Store
from featstore.store.store import ensure_store


def extract(
    slides: SlidePaths,
    store: PathLike,
    *,
    scales: ScaleChoice = SCALES,
    encoder: EncoderChoice = DEFAULT_ENCODER,
    stain: str = "vahadane",
    stain_target: PathLike | None = None,
    overlap: float = 0.0,
    annotations: PathLike | None = None,
    regions_only: bool = False,
    mpp: float | None = None,
    manifest: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Embed every tissue location of `slides` (files or folders) into `store`.

    The keywords are the options of `featstore extract`; `encoder` may also map scales to encoders.
    A slide that fails is listed in the summary while the others finish. What concerns the whole
    job, such as a store of another feature space, raises a `FeatstoreError`.
    """
    started = time.monotonic()
    names = settings.choose_scales(scales)
    settings.require_one_of("precision", precision, ("auto", "float32"))
    if regions_only and annotations is None and manifest is None:
        raise SettingsError("--regions-only needs outlines: give --annotations or a --manifest.")
    stride = stride_um(settings.check_overlap(overlap))
    rules = Rules(settings.choose_stain(stain, stain_target), stride, regions_only, mpp)
    target = pick_device(device)
    inputs = gather(slides, manifest=manifest, annotations=annotations, mpp=mpp)
    encoders = load_encoders(encoder, names)
    with Extractor(encoders, rules.stain, target, exact=precision == "float32").running() as work:
        probe = work.probe()
        opened = ensure_store(store, feature_space(encoders, rules.stain), probe)
        require_probe(opened, probe)
        tally = Tally(_bytes_to_read(opened, inputs.sources, rules), len(names), progress)
        work.run(inputs.sources, opened, rules, tally)
    summary = tally.summary
    for ids in (summary.extracted, summary.skipped, summary.empty, summary.failed):
        ids.sort()
    summary.unmatched_annotations = [str(path) for path in inputs.unmatched_annotations]
    summary.device = str(target.torch)
    if summary.extracted:
        summary.arithmetic = {scale: work.embedder.arithmetic(scale) for scale in names}
    summary.seconds = time.monotonic() - started
    return summary


def _bytes_to_read(store: Store, sources: list[SlideSource], rules: Rules) -> dict[str, int]:
    """Each slide's size, or 0 if it is finished. A rerun that samples otherwise stops here."""
    finished = {record.id: record for record in store.records(damage={})}
    sizes = dict.fromkeys((source.id for source in sources), 0)
    for source in sources:
        if source.id not in finished:
            with suppress(OSError):  # the slide will fail in its turn
                sizes[source.id] = sum(path.stat().st_size for path in source.files)
        elif difference := rules.sampling_difference(finished[source.id]):
            raise StoreError(
                f"Slide {source.id} is in {store.name} with {difference}. "
                "Use the earlier settings, or write to a new store. Nothing was done."
            )
    return sizes
