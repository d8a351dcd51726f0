"""Messages go to stderr, and results for programs to stdout."""

import json
from typing import Any

import click

from featstore.text import printable, some

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
)
restore_option = click.option(
    "--restore", is_flag=True, help="Also take slides that `remove` has withdrawn from the store."
)


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def say_removed(slides: list[str]) -> None:
    if slides:
        say(
            f"{count(len(slides), 'slide')} left out ({some(slides, 3)}), since they or their "
            "patients were removed from the store. --restore brings them back."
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
