"""`train` and `score`."""

from collections.abc import Callable
from typing import Any

import click

from featstore_cli.commands.output import (
    count,
    json_option,
    print_json,
    say,
    say_not_found,
    slides_option,
)

_TABLE_OPTIONS = (
    ("--slide-column", "COLUMN", "The column of slide ids, if not slide, slide_id or filename."),
    (
        "--patient-column",
        "COLUMN",
        "The column of patients, if not patient, patient_id, case_submitter_id or case_id.",
    ),
    ("--site-column", "COLUMN", "The column of sites. TCGA barcodes need none."),
)
sheet_option = click.option(
    "--sheet", metavar="NAME", help="The sheet of --labels, if several have the columns."
)
slide_table_option = click.option(
    "--slide-table",
    metavar="TABLE",
    multiple=True,
    help="A table that gives each slide's patient. May be repeated.",
)
_key = click.option(
    "--key",
    metavar="FILE.csv",
    multiple=True,
    help="A key to pseudonyms, unless it lies beside the pack. May be repeated.",
)


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--ignore-label",
        metavar="VALUE",
        multiple=True,
        help="Leave out slides with this label. May be repeated.",
    )(command)
    command = click.option(
        "--positive",
        metavar="VALUE",
        multiple=True,
        help="The positive class, or the event, unless it is plain as in 0/1 or no/yes. Repeat it "
        "to set several classes against the rest.",
    )(command)
    for name, metavar, text in reversed(_TABLE_OPTIONS):
        command = click.option(name, metavar=metavar, help=text)(command)
    return sheet_option(slide_table_option(command))


@click.command(context_settings={"show_default": True})
@click.argument("stores", metavar="STORE...", nargs=-1, required=True)
@click.option(
    "--labels",
    metavar="TABLE",
    required=True,
    multiple=True,
    help="A CSV, TSV or XLSX file. May be repeated.",
)
@click.option(
    "--target",
    metavar="COLUMN",
    multiple=True,
    help="The column to predict. Several, or a pattern such as '*_mut', make a screen.",
)
@click.option(
    "--task",
    type=click.Choice(["classification", "regression", "survival"]),
    help="What --target holds: classes (the default) or numbers.",
)
@click.option("--time", metavar="COLUMN", help="For survival: the follow-up times.")
@click.option("--event", metavar="COLUMN", help="For survival: whether the event happened.")
@click.option(
    "--covariate",
    metavar="COLUMN",
    multiple=True,
    help="A clinical column to compare the image with, and add it to. May be repeated.",
)
@click.option("--out", metavar="MODEL", required=True, help="The folder for the model and report.")
@table_options
@click.option(
    "--split-by",
    type=click.Choice(["patient", "slide", "site"]),
    default="patient",
    help="What is never on both sides of a split.",
)
@_key
@click.option(
    "--independent",
    is_flag=True,
    help="Your word that one patient id under two origins means two people.",
)
@click.option(
    "--region",
    metavar="NAME|any|tissue",
    help="The rows to train on. Needed when the slides have outlines.",
)
@click.option(
    "--min-region-fraction",
    type=float,
    default=0.0,
    help="The least share of a patch that must be in the region.",
)
@click.option(
    "--head",
    type=click.Choice(["blend", "mlp", "linear", "attention", "ridge"]),
    help="The model for each feature set. By default blend, or mlp with --preset or --epochs; "
    "ridge for survival, regression and screens.",
)
@click.option("--preset", type=click.Choice(["paper"]), help="The MLP's published recipe.")
@click.option("--epochs", type=int, help="The most epochs for mlp or attention.")
@click.option(
    "--sets", metavar="LIST", help="Some of the store's feature sets, such as 10x,dino-20x."
)
@click.option("--scales", metavar="LIST", help="Only the sets at these scales, such as 5,10.")
@click.option("--folds", default=5, help="Each tests once, and validates once.")
@click.option("--repeats", default=1, help="Cross-validate this many times, with other folds.")
@click.option("--folds-from", metavar="MODEL|TABLE", help="Use saved folds.")
@click.option("--seed", default=0, help="Decides the folds and the training.")
@click.option("--memory", metavar="SIZE", help="The budget, such as 4GB. [default: half of all]")
@json_option
def train(stores: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Cross-validate a head per feature set, and their ensemble."""
    import featstore_heads
    from featstore_cli.commands.results import say_results, say_screen

    if not (options["target"] or options["time"] or options["event"]):
        raise click.UsageError("Missing option '--target', or '--time' and '--event'.")
    result = featstore_heads.train(stores, log=say, **options)
    if isinstance(result, featstore_heads.ScreenResult):
        say_screen(result)
    else:
        say_results(result.results)
    say(f"Report: {result.report}")
    if as_json:
        print_json(result.to_json())
    if isinstance(result, featstore_heads.ScreenResult) and result.refused:
        raise SystemExit(1)


@click.command()
@click.argument("model")
@click.argument("stores", metavar="STORE...", nargs=-1, required=True)
@click.option("--out", metavar="SCORES.csv", required=True, help="The table to write.")
@click.option(
    "--region",
    metavar="NAME|any|tissue|auto",
    help="The rows to score, if not those that the model was trained on.",
)
@click.option(
    "--min-region-fraction",
    type=float,
    help="The least share of a patch that must be in the region, if not the model's.",
)
@click.option(
    "--labels",
    metavar="TABLE",
    multiple=True,
    help="Validate against these labels. May be repeated.",
)
@click.option("--target", metavar="COLUMN", help="The column of labels, if not the model's.")
@click.option("--time", metavar="COLUMN", help="The column of times, if not the model's.")
@click.option("--event", metavar="COLUMN", help="The column of events, if not the model's.")
@table_options
@_key
@click.option(
    "--independent",
    is_flag=True,
    help="Your word that these patients were not in training, where that cannot be checked.",
)
@click.option("--heatmaps", metavar="DIR", help="Write a PNG and QuPath GeoJSON per slide.")
@slides_option("for large heatmaps and galleries of patches")
@click.option("--locations", metavar="FILE.csv", help="Write every location's scores.")
@json_option
def score(
    model: str, stores: tuple[str, ...], slides: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Score slides with a trained model."""
    import featstore_heads
    from featstore_cli.commands.results import say_results

    figures = None
    if slides:
        from featstore_cli.workflows.figures.heatmaps import SlideFigures

        figures = SlideFigures(slides)
    result = featstore_heads.score(model, stores, figures=figures, log=say, **options)
    say_not_found(figures.not_found if figures else [])
    found = result.to_json()
    if result.validation:
        say_results(result.validation)
        say(f"Report: {result.report}")
    of = f" of {result.positive}" if result.positive else " per class" * (result.task.outputs > 1)
    say(f"Wrote {result.task.plural}{of} for {count(result.slides, 'slide')} to {result.out}.")
    notes = {
        "in_training": "seen in training, so scored only by the folds that tested them",
        "unlike_training": "unlike the training slides",
        "empty": "without rows in the store",
        "refused": "not scored",
    }
    for name, note in notes.items():
        if found[name]:
            say(f"  {count(len(found[name]), 'slide')} {note}")
    if as_json:
        print_json(found)
    if result.refused:
        raise SystemExit(1)
