"""`qc`, `search` and `view`."""

from typing import Any

import click

from featstore.text import some
from featstore_cli.commands.output import count, json_option, print_json, say

_set = click.option(
    "--set", "feature_set", metavar="NAME", help="The feature set. [default: 10x, or the last]"
)


def slides_option(purpose: str) -> Any:
    text = f"A folder with the slide files, {purpose}. May be repeated."
    return click.option("--slides", metavar="DIR", multiple=True, help=text)


def say_not_found(slides: list[str]) -> None:
    if slides:
        say(
            f"No file under --slides has the content of {count(len(slides), 'slide')} "
            f"({some(slides, 3)})."
        )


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
