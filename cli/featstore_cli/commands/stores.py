"""`info` and `verify`."""

import click

from featstore_cli.commands.output import count, json_option, print_json, say


@click.command()
@click.argument("store")
@json_option
def info(store: str, as_json: bool) -> None:
    """Show a store's recipe and what it holds."""
    import featstore.store

    found = featstore.store.info(store)
    if as_json:
        print_json(found.model_dump(mode="json"))
        return
    click.echo(f"{store} (format version {found.format_version})")
    click.echo(f"  {count(found.slides, 'slide')}, {count(found.locations, 'location')}")
    for name in found.scales:
        scale = found.space.scales[name]
        click.echo(
            f"  {name:>4}: {scale.patch_px} px at {scale.mpp:g} µm/px, "
            f"{scale.dim} numbers from {scale.describe_encoder()}"
        )
    click.echo(f"  stain normalisation: {found.space.stain or 'unknown'}")
    if found.empty:
        click.echo(f"  no tissue: {', '.join(found.empty)}")
    for slide, reason in found.failed.items():
        click.echo(f"  failed: {slide}: {reason}")
    for reason in found.damaged.values():
        click.echo(f"  {reason}")


@click.command()
@click.argument("store")
@json_option
def verify(store: str, as_json: bool) -> None:
    """Check every array of a store against its checksum."""
    import featstore.store

    found = featstore.store.verify(store)
    for reason in [*found.problems, *found.damaged.values()]:
        say(reason)
    verdict = "is whole" if found.ok else "is damaged"
    say(f"{store} {verdict}: {count(found.checked, 'slide')} checked, {len(found.damaged)} bad.")
    if as_json:
        print_json(found.model_dump(mode="json"))
    if not found.ok:
        raise SystemExit(1)
