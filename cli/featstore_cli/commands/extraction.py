"""`extract` and `preview`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

from featstore_cli.commands.output import count, duration, json_option, print_json, say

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
        help="Stain normalisation.  [default: vahadane]",
    ),
    click.option(
        "--stain-target",
        type=click.Path(),
        metavar="IMAGE",
        help="A picture of H&E tissue to normalise to, in place of the built-in target.",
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


def slide_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options of every command that reads slides."""
    for option in reversed(_SLIDE_OPTIONS):
        command = option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Options that were left out take the Python function's default."""
    return {name: value for name, value in options.items() if value is not None}


@click.command()
@click.option("--store", required=True, help="The store to make or add to.")
@slide_options
@click.option("--scales", metavar="LIST", help="Magnifications to embed.  [default: 2.5,5,10]")
@click.option(
    "--encoder",
    metavar="NAME|FILE|DIR",
    help="ResNet-50 weights: a Hugging Face name, a file, or a folder with a file per scale.  "
    "[default: timm/resnet50.tv_in1k]",
)
@_overlap
@_annotations
@click.option("--regions-only", is_flag=True, help="Skip the tissue outside the outlines.")
@click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: auto]")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32"]),
    help="auto is the fastest arithmetic that keeps cosine 0.999 with float32.  [default: auto]",
)
@json_option
def extract(as_json: bool, **options: Any) -> None:
    """Embed the tissue of slides into a store. A rerun skips finished slides."""
    import featstore.extract
    from featstore_cli.commands.progress import extraction_progress

    with extraction_progress() as progress:
        summary = featstore.extract.extract(**given(options), progress=progress)
    for path in summary.unmatched_annotations:
        say(f"{path} matches no slide, and was not used.")
    say(
        f"{len(summary.extracted)} extracted, {len(summary.skipped)} skipped, "
        f"{len(summary.empty)} empty, {len(summary.failed)} failed in {duration(summary.seconds)}."
    )
    if summary.embeddings:
        arithmetic = " and ".join(sorted(set(summary.arithmetic.values())))
        say(
            f"{count(summary.embeddings, 'embedding')} written to {options['store']}, "
            f"{summary.embeddings / summary.seconds:,.0f}/s ({summary.device}, {arithmetic})."
        )
    if summary.errors:
        say(f"See the errors above for: {', '.join(sorted(summary.errors))}.")
    if as_json:
        print_json(asdict(summary))
    if not summary.ok:
        raise SystemExit(1)


@click.command()
@click.option("--out", required=True, metavar="DIR", help="The folder for the page.")
@slide_options
@_overlap
@_annotations
def preview(**options: Any) -> None:
    """Draw each slide's tissue, regions, grid and stain on one page, without encoding."""
    import featstore.extract

    result = featstore.extract.preview(**given(options))
    for path in result.unmatched_annotations:
        say(f"{path} matches no slide, and was not used.")
    errors = [slide.error for slide in result.slides if slide.error]
    for error in errors:
        say(error)
    locations = count(sum(slide.locations for slide in result.slides), "location")
    say(f"{count(len(result.slides), 'slide')}, {locations}. Open {result.page}")
    if errors:
        raise SystemExit(1)
