"""Writes reference.md from the commands' help and the functions' docstrings."""

import importlib
import inspect
import textwrap
from pathlib import Path

import click

from featstore_cli.commands import main

PAGE = Path(__file__).with_name("reference.md")

FUNCTIONS = {
    "featstore": ["open_store", "create_store", "info", "verify"],
    "featstore.extract": ["extract", "preview", "benchmark", "check_probe"],
    "featstore.annotations": ["annotate"],
    "featstore_heads": ["train", "score"],
    "featstore.pretrain": ["pretrain"],
    "featstore.exchange": ["pack", "merge", "export", "import_features"],
    "featstore.edit": ["remove", "rename"],
    "featstore_cli.workflows.compare": ["compare"],
    "featstore_cli.workflows.demo": ["demo"],
}
MEMBERS = {
    "Store": ["slide_ids", "feature_sets", "scales", "probe", "records", "failures", "add_slide"],
    "StoredSlide": [
        "feature_sets",
        "centers",
        "centers_of",
        "features",
        "mask",
        "thumbnail",
        "outlines",
    ],
}

INTRODUCTION = """\
# Reference

## Commands

The exit status is 0 when all was done, 1 when something failed or was refused, and 2 for wrong \
usage. Messages go to stderr, and `--json` prints one object on stdout.

Every command takes `--config FILE.toml`. The file has a table for each command, with the names of \
its options and arguments. Paths are read as if typed, and typed options win.

```toml
[extract]
store = "cohort.zarr"
scales = [5, 10]

[train]
labels = "labels.csv"
target = "diagnosis"
```

For completion in bash, add this to `~/.bashrc`. For zsh, use `zsh_source` and `~/.zshrc`.

```sh
eval "$(_FEATSTORE_COMPLETE=bash_source featstore)"
```
"""


def command_section(name: str, command: click.Command) -> str:
    context = click.Context(command, info_name=f"featstore {name}", **command.context_settings)
    usage = " ".join(command.collect_usage_pieces(context))
    lines = [f"### {name}\n", f"`featstore {name} {usage}`\n", inspect.cleandoc(command.help)]
    options = [p.get_help_record(context) for p in command.params if p.name != "config"]
    if options := [(f"`{option}`", text) for option, text in filter(None, options)]:
        lines.append("\n| Option | Meaning |\n|---|---|")
        for cells in options:
            escaped = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
            lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines) + "\n"


def call(name: str, function: object) -> str:
    if isinstance(function, property):
        return name
    parts, starred = [], False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not starred:
            parts.append("*")
            starred = True
        default = parameter.default
        shown = getattr(default, "__name__", "...") if callable(default) else repr(default)
        shown = "" if default is parameter.empty else f"={shown.replace('<lambda>', '...')}"
        parts += [] if parameter.name == "self" else [parameter.name + shown]
    return textwrap.fill(f"{name}({', '.join(parts)})", 96, subsequent_indent="    ")


def function_section(name: str, function: object) -> str:
    return f"```\n{call(name, function)}\n```\n\n{inspect.getdoc(function)}\n"


def reference() -> str:
    parts = [INTRODUCTION, *(command_section(*item) for item in main.commands.items())]
    parts.append(
        "## Python\n\nEach command calls one of these functions. "
        "They raise `featstore.FeatstoreError` for whatever a user can put right.\n"
    )
    for module, names in FUNCTIONS.items():
        parts.append(f"### {module}\n")
        parts += [function_section(n, getattr(importlib.import_module(module), n)) for n in names]
    for owner, names in MEMBERS.items():
        kind = getattr(importlib.import_module("featstore.store"), owner)
        parts.append(f"### {owner}\n\n{inspect.getdoc(kind)}\n")
        parts += [function_section(name, getattr(kind, name)) for name in names]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
