"""`annotate`."""

from collections import defaultdict

import click

from featstore_cli.commands.output import count, json_option, print_json, say

origin_option = click.option(
    "--annotation-origin",
    type=click.Choice(["bounds", "image"]),
    help="Where GeoJSON measures from: the scanned area's corner, as in QuPath, or the image's.  "
    "[default: bounds, unless the tissue speaks against it]",
)


@click.command()
@click.argument("store")
@click.argument("folder", metavar="DIR")
@origin_option
@json_option
def annotate(store: str, folder: str, annotation_origin: str | None, as_json: bool) -> None:
    """Add or replace outlines, without encoding again.

    DIR holds QuPath GeoJSON, ASAP XML, Aperio XML or NDPA files, named after their slides.
    """
    import featstore.annotations
    from featstore.text import normalise, some

    done = featstore.annotations.annotate(store, folder, annotation_origin=annotation_origin)
    classes = defaultdict(list)
    for slide, rows in done.annotated.items():
        for name, number in rows.items():
            classes[normalise(name)].append((name, number))
        if not any(rows.values()):
            say(f"{slide}: no row is inside its outlines. They are small, or beside the tissue.")
    for slide, notes in done.notes.items():
        say(f"{slide}: {' '.join(notes)}")
    say(f"Annotated {count(len(done.annotated), 'slide')}.")
    for _, found in sorted(classes.items()):
        total = sum(number for _, number in found)
        say(f"  {min(found)[0]}: {count(total, 'row')} in {count(len(found), 'slide')}")
    for heading, items in (
        ("Slides whose file has no area annotations", done.empty),
        ("Slides without a file, left as they were", done.without_file),
        ("Files that name no slide", [path.name for path in done.unmatched]),
    ):
        if items:
            say(f"{heading}: {len(items):,} ({some(items)})")
    for slide, reason in done.failed.items():
        say(f"Failed: {slide}: {reason}")
    if as_json:
        print_json(done.model_dump(mode="json"))
    if done.failed:
        raise SystemExit(1)
