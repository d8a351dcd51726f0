"""The `featstore` command. Each subcommand parses, calls one Python function and prints.

Subcommands import that function when they run, so that `--help` answers at once.
"""

import atexit
import gc
from typing import Any

import click

from featstore.errors import FeatstoreError, SettingsError
from featstore.resources import allow_malloc_tuning
from featstore.text import printable
from featstore_cli.commands import (
    annotate,
    benchmark,
    config,
    demo,
    explore,
    extraction,
    heads,
    pretraining,
    sharing,
    stores,
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of the work

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            config.refuse_repeats(click.Context(command, ctx, name), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise click.UsageError(printable(str(error))) from error
        except FeatstoreError as error:
            raise click.ClickException(printable(str(error))) from error
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except OSError as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="featstore-wsi", prog_name="featstore")
def main() -> None:
    """Encode whole-slide images once, then experiment in seconds."""
    # The collector would search the libraries' objects again and again while they load, and once
    # more at the exit. That is a third of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    allow_malloc_tuning()


for _command in (
    demo.demo,
    extraction.encoders,
    extraction.preview,
    extraction.extract,
    annotate.annotate,
    explore.qc,
    heads.train,
    heads.score,
    explore.view,
    explore.search,
    pretraining.pretrain,
    pretraining.compare,
    stores.info,
    stores.verify,
    stores.remove,
    stores.rename,
    sharing.pack,
    sharing.merge,
    sharing.export,
    sharing.import_,
    benchmark.benchmark,
):
    main.add_command(config.equipped(_command))
