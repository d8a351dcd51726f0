"""What every command has: options from a TOML file, each option once, and completion of paths."""

import difflib
import re
import tomllib
from collections import Counter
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


def refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """click would keep the last value of a repeated option, and drop the others silently."""
    _, _, given = ctx.command.make_parser(ctx).parse_args(list(args))
    for param, times in Counter(given).items():
        if times > 1 and not param.multiple:
            raise click.UsageError(f"{param.opts[-1]} is given {times} times. {_once(param)}", ctx)


def _once(param: click.Parameter) -> str:
    if _takes_commas(param):
        return "Give it once, with commas between the values."
    if isinstance(param, click.Option) and param.is_flag:
        return "Give it once."
    return "Give it once. For several values, run the command once for each."


def _takes_commas(param: click.Parameter) -> bool:
    return "LIST" in (param.metavar or "")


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
    for table in (loose, document.get(ctx.command.name or "", {})):
        keys: dict[str, str] = {}
        for key, value in table.items():
            param = params.get(key.lower().replace("_", "-")) or params.get(key.lower())
            if param is None or param.name is None:
                near = _near(key, params)
                raise click.UsageError(f"{path}: {ctx.command.name} has no {key}.{near}")
            if (first := keys.setdefault(param.name, key)) != key:
                raise click.UsageError(f"{path}: {first} and {key} are one option. Delete one.")
            defaults[param.name] = _as_typed(f"{path}: {key}", param, value)
    ctx.default_map = defaults


def _as_typed(where: str, param: click.Parameter, value: object) -> str | list[str]:
    """As if typed, so that a value is checked in the same way."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise click.UsageError(f"{where} holds a table or a nested list. Give plain values.")
    typed = [_typed(item) for item in items]
    if param.multiple or param.nargs != 1:
        return typed
    if len(typed) != 1 and not (typed and _takes_commas(param)):
        raise click.UsageError(f"{where} is a list of {len(typed)} values. Give it one value.")
    return ",".join(typed)


def _typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _near(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known)
    return f" Did you mean {' or '.join(close)}?" if close else ""
