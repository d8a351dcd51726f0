"""`pack`, `merge`, `export` and `import`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from featstore_cli.commands.heads import sheet_option, slide_table_option
from featstore_cli.commands.output import (
    count,
    json_option,
    print_json,
    restore_option,
    say,
    say_removed,
)

_slides = click.option(
    "--slides", metavar="LIST|TABLE", help="Only these: ids with commas, or a table's slide column."
)
_sets = click.option(
    "--sets", metavar="LIST", help="Only these feature sets, such as 10x,dino-10x."
)
_scales = click.option("--scales", metavar="LIST", help="Only these scales, such as 5,10.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace files that exist.")


@click.command()
@click.argument("source", metavar="STORE|MODEL")
@click.argument("file", metavar="FILE.zip")
@_slides
@_sets
@_scales
@click.option("--thumbnails", is_flag=True, help="Include a small picture of each slide.")
@click.option("--pseudonymize", is_flag=True, help="Replace slide and patient ids by random ones.")
@click.option(
    "--key", metavar="FILE.csv", help="The key to write or continue.  [default: FILE.key.csv]"
)
@click.option(
    "--labels",
    metavar="TABLE",
    multiple=True,
    help="Add the --columns of this table. May be repeated.",
)
@click.option("--columns", metavar="LIST", default="", help="Columns of --labels, with commas.")
@sheet_option
@slide_table_option
@click.option("--slide-column", metavar="COLUMN", help="The column of slide ids, as in `train`.")
@click.option("--patient-column", metavar="COLUMN", help="The column of patients, as in `train`.")
@click.option("--origin", metavar="NAME", help="Your lab's name, for slides that have no origin.")
@click.option("--encoder", metavar="FILE|DIR", help="Include the encoder's weights, from here.")
@_overwrite
@json_option
def pack(as_json: bool, **options: Any) -> None:
    """Write a store or a model to one zip, to send to another lab."""
    import featstore.exchange

    done = featstore.exchange.pack(**options)
    say(f"Wrote {done.file} ({done.bytes / 1e6:,.1f} MB). It reveals:")
    for line in done.reveals:
        say(f"  {line}")
    if done.kind == "model":
        say("It holds no slide or patient ids, labels, predictions or thumbnails.")
    if done.key:
        say(f"The key to the pseudonyms is {done.key}. Keep it, and do not send it.")
    for note in done.notes:
        say(note)
    if as_json:
        print_json(done.model_dump(mode="json"))


@click.command()
@click.argument("stores", metavar="STORE...", nargs=-1, required=True)
@click.option("--into", required=True, metavar="STORE", help="The store to make or add to.")
@click.option(
    "--origin",
    "origins",
    metavar="NAME",
    multiple=True,
    help="The lab that the slides came from: once for all stores, or once for each.  "
    "[default: the recorded origin, or the store's name]",
)
@_sets
@_scales
@click.option("--skip-duplicates", is_flag=True, help="Keep only the first of a slide's copies.")
@click.option("--rename-clashes", is_flag=True, help="Name a slide ORIGIN_ID if its id is taken.")
@restore_option
@json_option
def merge(as_json: bool, **options: Any) -> None:
    """Join stores' slides, or their feature sets, without encoding again."""
    import featstore.exchange

    done = featstore.exchange.merge(**options)
    for slide, kept in done.duplicates.items():
        say(f"{slide} is left out: it is the same slide as {kept}.")
    for new, old in done.renamed.items():
        say(f"{old} is now {new}. Use that id in label tables.")
    say(
        f"{count(len(done.added), 'slide')} added to {options['into']}, "
        f"{len(done.skipped)} already there, {len(done.failed)} failed."
    )
    if done.joined:
        say(f"{count(len(done.joined), 'slide')} gained feature sets.")
    say_removed(done.removed)
    for origin, slides in done.origins.items():
        say(f"  from {origin}: {count(slides, 'slide')}")
    for note in done.notes:
        say(note)
    _end(asdict(done), done.failed, as_json)


@click.command()
@click.argument("store")
@click.option(
    "--format",
    required=True,
    type=click.Choice(["clam", "trident", "stamp", "anndata"], case_sensitive=False),
)
@click.option("--out", required=True, metavar="DIR", help="The folder for the files.")
@click.option("--scale", metavar="X", help="The magnification, such as 10.  [default: the finest]")
@click.option("--set", "feature_set", metavar="NAME", help="The feature set, such as dino-10x.")
@_slides
@click.option(
    "--region", metavar="NAME|any|tissue", default="tissue", show_default=True, help="The rows."
)
@_overwrite
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Write one feature set as another tool's files."""
    import featstore.exchange

    done = featstore.exchange.export(**options)
    for slide, name in done.renamed.items():
        say(f"{slide!r} cannot be a file's name, and is written as {name}.")
    say(f"{count(len(done.exported), 'slide')} written to {done.folder}.")
    if done.left_out:
        say(f"{count(len(done.left_out), 'slide')} left out: {min(done.left_out.values())}.")
    _end(asdict(done) | {"folder": str(done.folder)}, done.failed, as_json)


@click.command("import")
@click.argument("folder", metavar="DIR")
@click.option(
    "--format",
    required=True,
    type=click.Choice(["clam", "trident", "stamp", "vectors"], case_sensitive=False),
)
@click.option("--store", required=True, metavar="STORE", help="The store to make or add to.")
@click.option("--encoder", metavar="NAME", help="The model that made the features.")
@click.option("--patch-size", type=int, metavar="PX", help="A patch's side as it was cut.")
@click.option("--scale", metavar="X", help="The magnification it was cut at; 20 is 0.5 µm/px.")
@click.option("--mpp", type=float, metavar="UM", help="The µm/px of the slides' level 0.")
@click.option(
    "--coords",
    type=click.Choice(["level0", "um", "patch"]),
    help="For older STAMP files and vectors: level-0 pixels, microns, or pixels at --scale.",
)
@click.option("--slide-table", metavar="TABLE", help="Each slide's `mpp` and `patient`.")
@restore_option
@json_option
def import_(as_json: bool, **options: Any) -> None:
    """Add another tool's feature files to a store. What they do not say is asked for."""
    import featstore.exchange

    done = featstore.exchange.import_features(**options)
    say(
        f"{len(done.imported)} imported, {len(done.skipped)} skipped, "
        f"{len(done.empty)} empty, {len(done.failed)} failed."
    )
    say_removed(done.removed)
    _end(asdict(done), done.failed, as_json)


def _end(result: dict[str, Any], failed: Mapping[str, str], as_json: bool) -> None:
    for reason in failed.values():
        say(reason)
    if as_json:
        print_json(result)
    if failed:
        raise SystemExit(1)
