"""`info`, `verify`, `remove` and `rename`."""

from dataclasses import asdict

import click

from featstore.text import printable, some
from featstore_cli.commands.extraction import trust_option
from featstore_cli.commands.output import count, json_option, print_json, say


@click.command()
@click.argument("store")
@json_option
def info(store: str, as_json: bool) -> None:
    """Show a store's feature sets and what it holds."""
    import featstore.store
    from featstore.store.health import describe_missing

    found = featstore.store.info(store)
    if as_json:
        print_json(found.model_dump(mode="json"))
        return
    lines = [f"{count(found.slides, 'slide')}, {count(found.locations, 'location')}"]
    width = max(map(len, found.feature_sets))
    for name in found.feature_sets:
        recipe = found.space.sets[name]
        lines.append(
            f"{name:>{width}}: {recipe.describe_patches()}, {recipe.dim} "
            f"dimensions from {recipe.describe_encoder()}, "
            f"stain normalisation: {recipe.stain or 'unknown'}"
        )
    lines += describe_missing(found.missing)
    for rule in sorted(set(found.tissue_rules.values())):
        slides = [slide for slide, own in found.tissue_rules.items() if own == rule]
        advice = "; `extract --redo-tissue` brings them up to date" if rule == 1 else ""
        lines.append(f"tissue rule {rule}: {count(len(slides), 'slide')} ({some(slides)}){advice}")
    lines += [f"from {origin}: {count(n, 'slide')}" for origin, n in found.origins.items()]
    lines += [f"no tissue: {', '.join(found.empty)}"] if found.empty else []
    lines += [f"failed: {slide}: {reason}" for slide, reason in found.failed.items()]
    lines += found.damaged.values()
    click.echo(printable("\n  ".join([f"{store} (format version {found.format_version})", *lines])))


@click.command()
@click.argument("store", metavar="STORE|MODEL")
@click.option("--probe", is_flag=True, help="Also prove that this machine computes its features.")
@click.option(
    "--encoder", metavar="NAME|FILE|DIR", multiple=True, help="The weights for --probe, if it asks."
)
@click.option("--device", default="auto", help="For --probe: auto, cpu, cuda or cuda:N.")
@trust_option
@json_option
def verify(
    store: str,
    probe: bool,
    encoder: tuple[str, ...],
    device: str,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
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

        check = check_probe(
            store, encoder=encoder, device=device, trust_remote_code=trust_remote_code
        )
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


@click.command()
@click.argument("store")
@click.option("--slides", metavar="ID,...", default="", help="These slides.")
@click.option(
    "--patients",
    metavar="ID,...",
    default="",
    help="All slides of these patients. An id that several origins use is ORIGIN/ID.",
)
@click.option("--sets", metavar="NAME,...", default="", help="These feature sets, of every slide.")
@json_option
def remove(store: str, as_json: bool, **what: str) -> None:
    """Delete slides, patients or feature sets from a store for good."""
    import featstore.edit

    done = featstore.edit.remove(store, **what)
    if what["slides"] or what["patients"]:
        named = f" ({some(done.slides)})" if done.slides else ""
        say(f"Removed {count(len(done.slides), 'slide')}{named} from {store}.")
        say("Packs, exports and models that were made earlier still hold what they were given.")
    if done.sets:
        say(f"Removed {', '.join(done.sets)} from {store}.")
    for note in done.notes:
        say(note)
    if as_json:
        print_json(asdict(done))


@click.command()
@click.argument("store")
@click.argument("old")
@click.argument("new")
@json_option
def rename(store: str, old: str, new: str, as_json: bool) -> None:
    """Give a slide another id, without extracting it again."""
    import featstore.edit

    featstore.edit.rename(store, old, new)
    say(f"{old} is now {new}. Use that id in label tables.")
    if as_json:
        print_json({"old": old, "new": new})
