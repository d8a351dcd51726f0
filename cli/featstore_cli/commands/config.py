"""What every command has: options from a TOML file, and completion of paths."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

_PATH_NAMES = re.compile(r"STORE|MODEL|TABLE|DIR|FILE|IMAGE|ENCODERS|SCORES")


def equipped(command: click.Command) -> click.Command:
    for param in command.params:
        named = param.metavar or (param.name or "").upper()
        if param.type is click.STRING and _PATH_NAMES.search(named):
            param.type = click.Path(readable=False)
    config = click.Option(
        ["--config"],
        type=click.Path(exists=True, dir_okay=False),
        metavar="FILE.toml",
        is_eager=True,
        expose_value=False,
        callback=_load,
        help=f"Take options from this file's [{command.name}] table. Typed ones win.",
    )
    command.params.append(config)
    return command


def _load(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is None or ctx.resilient_parsing:
        return
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except ValueError as error:
        raise click.UsageError(f"{path} is not valid TOML in UTF-8: {error}") from error
    group = ctx.find_root().command
    assert isinstance(group, click.Group)
    for name, value in document.items():
        if isinstance(value, dict) and name not in group.commands:
            raise click.UsageError(
                f"{path}: [{name}] is not a command.{_near(name, group.commands)}"
            )
    loose = {name: value for name, value in document.items() if not isinstance(value, dict)}
    params = {
        name.lstrip("-"): param
        for param in ctx.command.params
        for name in param.opts
        if param.expose_value
    }
    defaults: dict[str, Any] = {}
    for key, value in (loose | document.get(ctx.command.name or "", {})).items():
        param = params.get(key.lower().replace("_", "-")) or params.get(key.lower())
        if param is None or param.name is None:
            raise click.UsageError(f"{path}: {ctx.command.name} has no {key}.{_near(key, params)}")
        # As if typed, so that a value is checked in the same way.
        typed = [_typed(item) for item in (value if isinstance(value, list) else [value])]
        defaults[param.name] = typed if param.multiple or param.nargs != 1 else ",".join(typed)
    ctx.default_map = defaults


def _typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _near(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known)
    return f" Did you mean {' or '.join(close)}?" if close else ""
