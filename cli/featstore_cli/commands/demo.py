"""`demo`."""

import os
import shlex
import subprocess
from pathlib import Path

import click

from featstore_cli.commands.output import count, say


@click.command()
@click.argument("folder", metavar="[DIR]", default="featstore-demo")
def demo(folder: str) -> None:
    """Extract, train and score on a synthetic cohort.

    Everything is written to DIR, by default featstore-demo.
    """
    from featstore_cli.commands.progress import ExtractionLog, progress_bar
    from featstore_cli.workflows.demo import demo

    with progress_bar() as bar:
        result = demo(folder, log=bar.say, progress=ExtractionLog(bar, each_slide=False))
    auc = result.trained.auc["ensemble"]
    say(
        f"Ensemble AUC on synthetic data: {auc['slide']:.2f} by slide, {auc['patch']:.2f} by patch."
    )
    say(f"Scores of {count(result.scored.slides, 'new slide')}: {result.scored.out}")
    say(f"Report: {result.trained.report}")
    command = ["featstore", "view", Path(folder, "cohort.zarr"), "--model", result.trained.model]
    command += ["--slides", Path(folder, "slides")]
    quoted = subprocess.list2cmdline if os.name == "nt" else shlex.join
    say(f"To see the slides, their heatmaps and similar patches:\n  {quoted([*map(str, command)])}")
