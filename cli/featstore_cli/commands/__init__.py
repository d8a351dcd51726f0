"""The `featstore` command. Each subcommand parses, calls one Python function and prints.

Subcommands import that function when they run, so that `--help` answers at once.
"""

from typing import Any

import click

from featstore.errors import FeatstoreError, SettingsError
from featstore_cli.commands import (
    annotate,
    checkup,
    demo,
    extraction,
    heads,
    pretraining,
    sharing,
    stores,
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise click.UsageError(str(error)) from error
        except FeatstoreError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except OSError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="featstore-wsi", prog_name="featstore")
def main() -> None:
    """Encode whole-slide images once, then experiment in seconds."""


main.add_command(stores.info)
main.add_command(stores.verify)
main.add_command(extraction.extract)
main.add_command(extraction.preview)
main.add_command(annotate.annotate)
main.add_command(heads.train)
main.add_command(heads.score)
main.add_command(pretraining.pretrain)
main.add_command(pretraining.compare)
main.add_command(sharing.pack)
main.add_command(sharing.merge)
main.add_command(sharing.export)
main.add_command(sharing.import_)
main.add_command(demo.demo)
main.add_command(checkup.benchmark)
