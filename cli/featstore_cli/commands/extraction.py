"""`extract`, `encoders` and `preview`."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from featstore.errors import FeatstoreError, SettingsError
from featstore_cli.commands.annotate import origin_option
from featstore_cli.commands.output import (
    count,
    json_option,
    print_json,
    restore_option,
    say,
    say_removed,
)

if TYPE_CHECKING:
    from featstore.extract import Summary

_SLIDE_OPTIONS = [
    click.argument("slides", nargs=-1, type=click.Path(), metavar="SLIDE_OR_DIR..."),
    click.option(
        "--manifest",
        type=click.Path(),
        metavar="TABLE",
        help="A table of slide files, with an id, µm/px, annotation file or patient for each.",
    ),
    click.option(
        "--mpp",
        type=float,
        metavar="UM",
        help="Microns per pixel, for slides whose own figure is missing or implausible.",
    ),
    click.option(
        "--stain",
        type=click.Choice(["vahadane", "staintools", "none"], case_sensitive=False),
        help="Stain normalisation.  [default: vahadane; none for encoders other than ResNet-50]",
    ),
    click.option(
        "--stain-target",
        type=click.Path(),
        metavar="IMAGE",
        help="A picture of H&E tissue to normalise to, in place of the built-in target.",
    ),
    click.option(
        "--assume-he",
        is_flag=True,
        help="Declare the slides H&E, so that they are normalised whatever their colours.",
    ),
]
_overlap = click.option(
    "--overlap",
    type=float,
    help="The fraction by which neighbouring 10× patches overlap.  [default: 0]",
)
_annotations = click.option(
    "--annotations",
    type=click.Path(),
    metavar="DIR",
    help="A folder of QuPath, ASAP, Aperio or NDPA files, named after their slides.",
)
trust_option = click.option(
    "--trust-remote-code",
    is_flag=True,
    help="Let a repository given with --encoder run its own Python code.",
)


def slide_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options of every command that reads slides."""
    for option in reversed(_SLIDE_OPTIONS):
        command = option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Options that were left out take the Python function's default."""
    return {name: value for name, value in options.items() if value is not None}


@click.command()
@click.option(
    "--store", required=True, metavar="STORE", help="The folder or s3:// URL to make or add to."
)
@slide_options
@click.option(
    "--like",
    metavar="STORE|MODEL",
    help="Take the feature sets, with their weights, stain and overlap, from a store or model.",
)
@click.option("--sets", metavar="LIST", help="With --like, only these of its feature sets.")
@click.option(
    "--scales",
    metavar="LIST",
    help="Magnifications to embed, among 2.5, 5, 10, 20 and 40.  "
    "[default: a catalogue encoder's own; else 2.5,5,10]",
)
@click.option(
    "--encoder",
    metavar="NAME|FILE|DIR",
    multiple=True,
    help="A name from `featstore encoders`, a timm or transformers model on Hugging Face, a "
    "model's folder, NAME=DIR for a copy of a named one, or ResNet-50 weights. "
    "May be repeated.  [default: timm/resnet50.tv_in1k]",
)
@click.option(
    "--name",
    metavar="NAME",
    multiple=True,
    help="Name an encoder's feature sets NAME-10x and so on. Once for each --encoder.",
)
@click.option(
    "--add", is_flag=True, help="Add these features to a store that has others, on its locations."
)
@click.option(
    "--dense",
    is_flag=True,
    help="Run a ResNet-50 once over each scale, not patch by patch. Faster, above all with "
    "--overlap, and a feature space of its own.",
)
@click.option(
    "--pooling",
    type=click.Choice(["cls", "mean", "cls+mean", "model"], case_sensitive=False),
    help="The class token, the mean of the patch tokens, both, or the model's own pooling.  "
    "[default: the encoder's]",
)
@click.option(
    "--patch-px", type=int, metavar="PX", help="Cut patches of this side.  [default: the encoder's]"
)
@click.option("--resize-px", type=int, metavar="PX", help="Resize each patch to this side.")
@click.option(
    "--interpolation",
    type=click.Choice(["bilinear", "bicubic"], case_sensitive=False),
    help="For --resize-px.  [default: bilinear]",
)
@click.option("--crop-px", type=int, metavar="PX", help="Then keep the middle part of this side.")
@click.option(
    "--input-mean",
    metavar="R,G,B",
    help="The mean that is taken from pixels of 0 to 1.  [default: the encoder's]",
)
@click.option(
    "--input-std",
    metavar="R,G,B",
    help="The deviation that they are then divided by.  [default: the encoder's]",
)
@trust_option
@_overlap
@_annotations
@origin_option
@click.option("--regions-only", is_flag=True, help="Skip the tissue outside the outlines.")
@click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: auto]")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "mixed", "int8"]),
    help="auto is the fastest arithmetic that is as good as float32: on a CPU, 8-bit convolutions "
    "for the default encoder and slides of 5 mm² or more. mixed uses those for every slide. "
    "int8 is for CPUs with VNNI, and a feature space of its own.  [default: auto]",
)
@click.option(
    "--workers",
    type=int,
    metavar="N",
    help="Run in N worker processes.  [default: up to four per GPU, none on a CPU]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--watch", is_flag=True, help="Keep running, and extract slides as they arrive.")
@click.option(
    "--settle",
    type=float,
    metavar="SECONDS",
    help="How long a watched file must stand still before it is read.  [default: 10]",
)
@click.option(
    "--repair", is_flag=True, help="Check all finished slides' checksums, and redo damaged ones."
)
@click.option("--redo-tissue", is_flag=True, help="Redo the slides that have an older tissue rule.")
@restore_option
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json writes one object a line to stderr.  [default: text]",
)
@json_option
def extract(as_json: bool, log_format: str, **options: Any) -> None:
    """Embed the tissue of slides into a store. A rerun skips finished slides."""
    with _stop_on_signal() as stop:
        import featstore.extract
        from featstore_cli.commands.progress import ExtractionLog, JsonLog, progress_bar

        if options["workers"] is None:
            options["workers"] = "auto"
        run = partial(featstore.extract.extract, **given(options), stop=stop)
        if log_format == "json":
            try:
                summary = run(progress=JsonLog())
            except (FeatstoreError, OSError) as error:
                JsonLog.write("error", message=str(error))
                raise SystemExit(2 if isinstance(error, SettingsError) else 1) from error
            JsonLog.write("summary", **asdict(summary))
        else:
            with progress_bar() as bar:
                summary = run(progress=ExtractionLog(bar))
            _say_summary(summary, options["store"])
    if as_json:
        print_json(asdict(summary))
    if not summary.ok:
        raise SystemExit(1)


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM asks the job to stop. A second one ends the process."""
    stop = threading.Event()

    def ask(*_: object) -> None:
        for number in before:
            signal.signal(number, signal.SIG_DFL)
        # The main thread may be inside `stop.wait`, holding the lock that `set` needs.
        threading.Thread(target=stop.set).start()

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in before:
        signal.signal(number, ask)
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _say_unused(annotations: Sequence[object], pictures: Sequence[object]) -> None:
    for path in annotations:
        say(f"{path} matches no slide, and was not used.")
    if pictures:
        say(
            f"{count(len(pictures), 'picture')} beside the slides passed over, such as "
            f"{pictures[0]}. To read a PNG or JPEG as a slide, name it, and give --mpp."
        )


def _say_summary(summary: "Summary", store: str) -> None:
    from featstore.store.health import describe_missing
    from featstore.store.set_names import prefix_of
    from featstore.text import duration

    _say_unused(summary.unmatched_annotations, summary.passed_over)
    say(
        f"{len(summary.extracted)} extracted, {len(summary.skipped)} skipped, "
        f"{len(summary.empty)} empty, {len(summary.failed)} failed in {duration(summary.seconds)}."
    )
    if summary.embeddings:
        kinds = (kind for listed in summary.arithmetic.values() for kind in listed.split(", "))
        how = ", ".join(dict.fromkeys([*summary.devices, *kinds]))
        rate = summary.embeddings / summary.seconds
        say(f"{count(summary.embeddings, 'embedding')} written to {store}, {rate:,.0f}/s ({how}).")
        total = sum(summary.stages.values())
        shares = ", ".join(f"{name} {spent / total:.0%}" for name, spent in summary.stages.items())
        say(f"Time: {shares}. {summary.advice or ''}".rstrip())
    if summary.embeddings and any(map(prefix_of, summary.feature_sets)):
        say(f"Feature sets: {', '.join(summary.feature_sets)}.")
    say_removed(summary.removed)
    for line in describe_missing(summary.missing):
        advice = f" To complete them, extract those slides with --like {store}."
        say(line if summary.errors else line + advice)
    if summary.unfinished:
        say(f"Stopped with {count(len(summary.unfinished), 'slide')} to do. Run again to go on.")
    if summary.errors:
        say(f"See the errors above for: {', '.join(sorted(summary.errors))}.")


@click.command()
@json_option
def encoders(as_json: bool) -> None:
    """List the encoders that --encoder knows by name."""
    from featstore.encoders.catalogue import catalogue

    entries = catalogue().values()
    if as_json:
        shown = {"name", "hub", "dim", "scale", "licence", "gated", "needs"}
        listed = [e.model_dump(include=shown) | e.settings.model_dump() for e in entries]
        print_json({"encoders": listed})
        return
    rows = [("Name", "Width", "Scale", "Gated", "Licence", "Needs")]
    for e in entries:
        gated = "yes" if e.gated else "no"
        rows.append((e.name, str(e.dim), e.scale, gated, e.licence, e.needs or ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@click.command()
@click.option("--out", required=True, metavar="DIR", help="The folder for the page.")
@slide_options
@_overlap
@_annotations
@origin_option
def preview(**options: Any) -> None:
    """Draw each slide's tissue, regions, grid and stain on a page."""
    import featstore.extract

    result = featstore.extract.preview(**given(options))
    _say_unused(result.unmatched_annotations, result.passed_over)
    errors = [slide.error for slide in result.slides if slide.error]
    for error in errors:
        say(error)
    locations = count(sum(slide.locations for slide in result.slides), "location")
    say(f"{count(len(result.slides), 'slide')}, {locations}. Open {result.page}")
    if errors:
        raise SystemExit(1)
