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
    for origin, slides in found.origins.items():
        click.echo(f"  from {origin}: {count(slides, 'slide')}")
    if found.empty:
        click.echo(f"  no tissue: {', '.join(found.empty)}")
    for slide, reason in found.failed.items():
        click.echo(f"  failed: {slide}: {reason}")
    for reason in found.damaged.values():
        click.echo(f"  {reason}")


@click.command()
@click.argument("store", metavar="STORE|MODEL")
@click.option("--probe", is_flag=True, help="Also prove that this machine computes its features.")
@click.option("--encoder", metavar="NAME|FILE|DIR", help="The weights for --probe, if it asks.")
@click.option("--device", default="auto", help="For --probe: auto, cpu, cuda or cuda:N.")
@json_option
def verify(store: str, probe: bool, encoder: str | None, device: str, as_json: bool) -> None:
    """Check all of a store or model against its checksums."""
    import featstore.store

    if encoder and not probe:
        raise click.UsageError("--encoder gives the weights for --probe. Add that option.")
    found = featstore.store.verify(store)
    result = found.model_dump(mode="json")
    for reason in [*found.problems, *found.damaged.values()]:
        say(reason)
    verdict = "is whole" if found.ok else "is damaged"
    slides = f": {count(found.checked, 'slide')} checked, {len(found.damaged)} bad"
    say(f"{store} {verdict}{slides if found.checked else ''}.")
    if probe and not found.problems:
        from featstore.extract import check_probe

        check = check_probe(store, encoder=encoder, device=device)
        result |= {"ok": found.ok and check.ok, "probe": check.model_dump(mode="json")}
        cosines = ", ".join(f"{cosine:.6f} at {scale}" for scale, cosine in check.cosines.items())
        verdict = "reproduces" if check.ok else "does not reproduce"
        say(f"This machine {verdict} its features: cosine {cosines}; {check.needed} is needed.")
        if not check.ok:
            say("Use the releases of featstore and torch that made it.")
    if as_json:
        print_json(result)
    if not result["ok"]:
        raise SystemExit(1)
