"""`benchmark`."""

from dataclasses import asdict
from typing import Any

import click

from featstore_cli.commands.extraction import given
from featstore_cli.commands.output import json_option, print_json, say


@click.command()
@click.argument("slides", nargs=-1, type=click.Path(), metavar="[SLIDE_OR_DIR...]")
@click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: auto]")
@click.option("--encoder", metavar="NAME|FILE|DIR", help="As for extract.")
@click.option("--mpp", type=float, metavar="UM", help="As for extract.")
@json_option
def benchmark(as_json: bool, **options: Any) -> None:
    """Check a GPU or CPU against float32, and time it.

    Without slides it uses synthetic ones.
    """
    import featstore.extract

    found = featstore.extract.benchmark(**given(options), log=say)
    arithmetic = ", ".join(sorted(set(found.arithmetic.values())))
    say(f"{found.device}, {arithmetic}, in embeddings a second:")
    say(f"  slides to store {found.slides_to_store:>9,.0f}")
    say(f"  encoder alone   {found.encoder_alone:>9,.0f}")
    say(f"  feeding alone   {found.feeding_alone:>9,.0f}")
    if found.advice:
        say(found.advice)
    verdict = "right" if found.ok else "WRONG. Use --precision float32, and please report this"
    say(f"Cosine with float32 on the CPU is at least {found.lowest_cosine:.4f}: {verdict}.")
    if as_json:
        print_json(asdict(found))
    if not found.ok:
        raise SystemExit(1)
