"""Messages go to stderr, and results for programs to stdout."""

import json
from typing import Any

import click

from featstore.text import printable

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
)


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
