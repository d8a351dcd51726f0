"""`qc`, `search` and `view`."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from featstore.text import some
from featstore_cli.commands.heads import sheet_option, slide_table_option
from featstore_cli.commands.output import (
    count,
    json_option,
    print_json,
    say,
    say_not_found,
    slides_option,
)

_set = click.option(
    "--set", "feature_set", metavar="NAME", help="The feature set. [default: 10x, or the last]"
)


def _tables(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--labels", metavar="TABLE", multiple=True, help="Labels and sites. May be repeated."
        ),
        click.option("--target", metavar="COLUMN", help="The column of labels to show."),
        slide_table_option,
        sheet_option,
        *(
            click.option(f"--{role}-column", metavar="COLUMN", help=f"The column of {what}.")
            for role, what in (
                ("slide", "slide ids, as in train"),
                ("patient", "patients, as in train"),
                ("site", "sites, if not site, centre, center, hospital or institution"),
            )
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("store")
@click.option("--out", metavar="DIR", required=True, help="The folder for index.html and qc.csv.")
@_tables
@_set
@slides_option("for sharp example patches")
@json_option
def qc(store: str, slides: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Check a cohort for site effects, duplicates and poor slides."""
    from featstore.explore import qc

    if slides:
        from featstore.pixels.originals import Originals

        options["patch"] = Originals(slides).patch
    result = qc(store, log=say, **options)
    flagged = sum(map(bool, result.flags.values()))
    counts = Counter(flag for flags in result.flags.values() for flag in flags).most_common()
    kinds = ", ".join(f"{number:,} {flag}" for flag, number in counts)
    say(f"{flagged:,} of {count(len(result.flags), 'slide')} flagged{kinds and ': '}{kinds}.")
    for way, effect in result.site_effects.items():
        say(f"The features alone predict the {way} with an AUC of {effect.auc:.2f}.")
    for note in result.unmeasured:
        say(note)
    say(f"Page: {result.page}")
    if as_json:
        print_json(result.to_json())


@click.command(context_settings={"show_default": True})
@click.argument("stores", metavar="STORE...", nargs=-1, required=True)
@click.option("--slide", metavar="ID", required=True, help="The query's slide.")
@click.option("--row", metavar="N", type=int, required=True, help="The query's row, from 0.")
@click.option("--top", default=20, help="How many locations to give.")
@_set
@click.option("--other-slides", is_flag=True, help="Leave out the query's whole slide.")
@click.option(
    "--exact", is_flag=True, help="Compare every row, and neither build nor use an index."
)
@slides_option("for a contact sheet")
@click.option("--out", metavar="FILE.png", help="The contact sheet. [default: similar.png]")
@json_option
def search(
    stores: tuple[str, ...], slides: tuple[str, ...], out: str | None, as_json: bool, **options: Any
) -> None:
    """Find the locations that are most similar to one."""
    from featstore.explore import search

    if out and not slides:
        raise click.UsageError("--out is for a contact sheet, which needs --slides.")
    sheet = None
    if slides:
        from featstore_cli.workflows.figures.contact_sheet import ContactSheet

        sheet = ContactSheet(slides, out or "similar.png")
    result = search(stores, log=say, **options)
    say(
        f"Nearest to row {result.query.row} of {result.query.slide}, among "
        f"{count(result.searched, 'row')} of {result.feature_set}"
        f"{'' if result.exact else ', by the index'}:"
    )
    say(f"  {'cosine':>7} {'row':>7}  slide")
    for hit in result.hits:
        home = f" in {hit.store}" if len(stores) > 1 else ""
        say(f"  {hit.similarity:7.4f} {hit.row:7}  {hit.slide}{home}")
    if result.lacking:
        say(f"Not searched, for lack of that set: {some(result.lacking, 3)}.")
    if sheet:
        say_not_found(sheet.write(result, stores))
        say(f"Contact sheet: {sheet.path}")
    if as_json:
        print_json(result.to_json() | {"sheet": sheet and str(sheet.path)})


@click.command()
@click.argument("store")
@click.option("--model", metavar="MODEL", help="A trained model, for scores and heatmaps.")
@slides_option("for full resolution")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="On 127.0.0.1. [default: any that is free]",
)
@click.option(
    "--region",
    metavar="NAME|any|tissue|auto",
    help="The rows to score, if not those that the model was trained on.",
)
@_tables
@json_option
def view(store: str, as_json: bool, **options: Any) -> None:
    """Browse slides, heatmaps and similar patches in a web browser."""
    from featstore_cli.workflows.viewer import view

    with suppress(KeyboardInterrupt), view(store, log=say, **options) as viewer:
        say(f"Open {viewer.url}")
        say("It is for this computer alone. Press Ctrl-C to stop.")
        if as_json:
            print_json({"url": viewer.url})
        viewer.wait()
