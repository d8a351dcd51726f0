"""`pretrain` and `compare`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from featstore_cli.commands.extraction import given, slide_options
from featstore_cli.commands.output import count, json_option, print_json, say

if TYPE_CHECKING:
    from featstore_cli.workflows.compare import Comparison

_RECIPE_OPTIONS = (
    ("--epochs", int, "N", "Passes over each scale's patches.  [default: 20]"),
    ("--steps", int, "N", "Batches per scale, in place of --epochs."),
    ("--batch-size", int, "N", "Queries per step, over all processes.  [default: 128]"),
    ("--max-patches", int, "N", "The most patches per slide and scale.  [default: 144]"),
    ("--crop", int, "PX", "The side of the training crops; less is quicker.  [default: 224]"),
    ("--learning-rate", float, "RATE", "At its peak.  [default: 0.00035 at batch 128]"),
    ("--queue-size", int, "N", "Negatives.  [default: up to 65536, less in a short run]"),
    ("--key-momentum", float, "M", "Of the key encoder.  [default: 0.999, less in a short run]"),
    ("--seed", int, "N", "Decides the weights, batches and views.  [default: 0]"),
    ("--checkpoint-every", float, "SECONDS", "The most work that a kill costs.  [default: 300]"),
)


def _recipe_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, kind, metavar, text in reversed(_RECIPE_OPTIONS):
        command = click.option(name, type=kind, metavar=metavar, help=text)(command)
    return command


@click.command()
@click.option("--out", required=True, metavar="ENCODERS", help="The folder for the encoders.")
@click.option(
    "--method",
    type=click.Choice(["neighbor", "mocov2", "mocov1"]),
    help="neighbor is MoCo v2 with adjacent patches as positives too.  [default: neighbor]",
)
@click.option(
    "--init",
    metavar="random|NAME|FILE",
    help="The weights to start from.  [default: timm/resnet50.tv_in1k]",
)
@click.option(
    "--preset",
    type=click.Choice(["paper"]),
    help="The published recipe: 100 epochs from random weights. Other options still hold.",
)
@_recipe_options
@click.option(
    "--exclude",
    metavar="TABLE",
    multiple=True,
    help="Keep out the slides and patients that this table lists. May be repeated.",
)
@slide_options
@click.option("--scales", metavar="LIST", help="Magnifications to train.  [default: 2.5,5,10]")
@click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: auto]")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32"]),
    help="auto is mixed precision where the hardware has it.  [default: auto]",
)
@click.option("--cache", metavar="DIR", help="Keep the decoded patches here, for other runs too.")
@json_option
def pretrain(as_json: bool, **options: Any) -> None:
    """Train one encoder per scale on unlabelled slides. A rerun resumes."""
    import featstore.pretrain
    from featstore.text import duration
    from featstore_cli.commands.progress import progress_bar, show_training

    with progress_bar() as bar:
        listen = partial(show_training, bar)
        result = featstore.pretrain.pretrain(**given(options), log=bar.say, progress=listen)
    if result.leader:
        if result.skipped:
            say(f"Already trained: {', '.join(result.skipped)}.")
        say(
            f"{count(len(result.encoders), 'encoder')} in {options['out']} after "
            f"{duration(result.seconds)}. Give that folder to `featstore extract --encoder`."
        )
        if result.errors:
            say(f"Left out, with the errors above: {', '.join(sorted(result.errors))}.")
        if as_json:
            print_json({k: v for k, v in asdict(result).items() if k != "leader"})
        if result.errors:
            raise SystemExit(1)


@click.command()
@click.argument("inputs", metavar="EXPERIMENT.toml | MODEL MODEL...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="The folder for the tables and the work.")
@click.option(
    "--store",
    "stores",
    metavar="STORE",
    multiple=True,
    help="With models: a store that one was trained on, for AUCs by patch. May be repeated.",
)
@json_option
def compare(inputs: tuple[str, ...], out: str, stores: tuple[str, ...], as_json: bool) -> None:
    """Compare methods on identical folds: run an experiment, or take trained models."""
    from featstore_cli.commands.progress import ExtractionLog, progress_bar, show_training
    from featstore_cli.workflows import compare as workflow

    if len(inputs) > 1 or Path(inputs[0]).is_dir():
        result = workflow.compare_models(inputs, out, stores=stores)
    elif stores:
        raise click.UsageError("--store goes with models. An experiment makes its own stores.")
    else:
        with progress_bar() as bar:
            result = workflow.compare(
                inputs[0],
                out,
                log=bar.say,
                pretraining=partial(show_training, bar),
                extraction=ExtractionLog(bar, each_slide=False),
            )
    _say_tables(result)
    if as_json:
        print_json(result.to_json())
    if result.errors:
        raise SystemExit(1)


def _say_tables(result: "Comparison") -> None:
    for table in result.tables.values():
        width = max(len(title) for title in table.titles.values())
        say(f"{table.cohort}: {table.task.measure.title} by slide")
        say(f"  {'':{width}}{''.join(f'{scale:>10}' for scale in table.scales)}")
        for method, own in table.values.items():
            cells = (f"{own[s]['slide']:.3f}" if s in own else "–" for s in table.scales)
            say(f"  {table.titles[method]:{width}}{''.join(f'{cell:>10}' for cell in cells)}")
        for caution in table.cautions:
            say(f"Caution: {caution}")
    for error in result.errors:
        say(f"Failed: {error}")
    say(f"Intervals and differences: {result.page}")
