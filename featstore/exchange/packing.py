"""`pack`: a store or a model as one zip, which holds only what was asked for."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from featstore.encoders.catalogue import is_public
from featstore.errors import FeatstoreError, SettingsError, StoreError
from featstore.exchange import disclosure
from featstore.exchange.pseudonyms import continued_key, refuse_ids_in_labels
from featstore.exchange.selection import Facts, PathLike, choose_slides, read_facts
from featstore.identity.origins import with_origins
from featstore.identity.pretraining import seen_in_pretraining
from featstore.identity.roster import read_roster
from featstore.storage.files import MANIFEST, METADATA
from featstore.storage.outputs import check_file, whole_file
from featstore.store import SlideRecord, Store, StoreLike, arrays, documents, models
from featstore.store.compatibility import choose_sets
from featstore.store.creation import skeleton
from featstore.store.health import describe_missing, missing_sets
from featstore.store.layout import LABELS, encoder_file, slide_key
from featstore.store.models import ModelFiles, open_store_or_model
from featstore.store.records import Header, Pack
from featstore.store.set_names import SetChoice, scale_of
from featstore.store.writing import outline_files
from featstore.tables.csv_files import csv_bytes
from featstore.tables.label_tables import TableFiles
from featstore.text import Names
from featstore.units import ScaleChoice
from featstore.validated import Frozen

Entries = Iterable[tuple[str, bytes | memoryview]]


class Packed(Frozen):
    """`reveals` says in words what the file holds. `key` must stay with the sender."""

    kind: Literal["store", "model"]
    file: Path
    bytes: int
    slides: int = 0
    key: Path | None = None
    reveals: list[str]
    notes: list[str]


def pack(
    source: StoreLike,
    file: PathLike,
    *,
    slides: Names | PathLike | None = None,
    sets: SetChoice | None = None,
    scales: ScaleChoice | None = None,
    thumbnails: bool = False,
    pseudonymize: bool = False,
    key: PathLike | None = None,
    labels: TableFiles | None = None,
    columns: Names = (),
    sheet: str | None = None,
    slide_table: TableFiles | None = None,
    slide_column: str | None = None,
    patient_column: str | None = None,
    origin: str | None = None,
    encoder: PathLike | None = None,
    overwrite: bool = False,
) -> Packed:
    """Write a store or a model to one zip, which appears whole or not at all.

    Everything is checked against its checksum on the way. A model takes only the last two options.

    Parameters
    ----------
    source
        A store or a model.
    file
        The zip to write.
    slides
        Only these: a list of ids, text with commas, or a table with a slide column.
    sets, scales
        Only these feature sets, or only those at these magnifications.
    thumbnails
        Include a small picture of each slide.
    pseudonymize, key
        Replace slide and patient ids by random ones; and the key file to write or continue.
    labels, columns, sheet
        One label table or several, the columns to include, and the sheet of a workbook.
    slide_table, slide_column, patient_column
        A table of each slide's patient, and the tables' columns of ids if not the usual ones.
    origin
        Your lab's name, for slides that have no origin.
    encoder
        A file or folder with the encoder's weights, which are then included.
    overwrite
        Replace the zip if it exists.
    """
    owner, path = open_store_or_model(source), Path(file).expanduser()
    _check_target(owner, path, overwrite)
    if isinstance(owner, ModelFiles):
        if any(
            [slides, sets, scales, thumbnails, key, labels, columns, sheet, slide_table, origin]
        ):
            raise SettingsError(
                f"{owner.name} is a model, which is packed whole and without any slide or label. "
                "Its only options are --encoder and --overwrite."
            )
        return _pack_model(owner, path, encoder)
    if key is not None and not pseudonymize:
        raise SettingsError("--key is the key to pseudonyms. Give --pseudonymize too.")
    names, chosen = choose_sets(owner, sets, scales), choose_slides(owner, slides)
    records = with_origins(
        owner, (r.with_only(names) for r in chosen if r.content(names) or not r.rows)
    )
    if not records:
        raise StoreError(f"{owner.name} has no slides to pack. Run `featstore extract` first.")
    facts = read_facts(records, labels, columns, sheet, slide_table, slide_column, patient_column)
    sent = _outgoing(owner, records, thumbnails, facts, origin)
    added = _encoders(owner, names, encoder)
    key_path = None
    if pseudonymize:
        refuse_ids_in_labels(facts)
        key_path = Path(key).expanduser() if key else path.with_suffix(".key.csv")
        if key_path.resolve() == path.resolve():
            raise SettingsError("The key must stay outside the pack. Give --key another name.")
        check_file(key_path, "--key")
    classes: set[str] = set()
    with continued_key(key_path) if key_path else nullcontext() as book:
        sent = book.pseudonymized(sent.values()) if book else sent
        sent = dict(sorted(sent.items(), key=lambda item: item[1].id))  # so the order tells nothing
        if facts.columns:
            added[LABELS] = _label_table(sent, facts)
        with whole_file(path) as staged:
            _write_zip(staged, _store_entries(owner, sent, names, added, classes))
            if book:
                book.save()  # first, so that no pack is ever without its key
    return Packed(
        kind="store",
        file=path,
        bytes=path.stat().st_size,
        slides=sum(record.rows > 0 for record in sent.values()),
        key=key_path,
        reveals=disclosure.of_store(owner.space.at(names), sent, facts, classes, added),
        notes=disclosure.store_notes(owner, names, sent, facts, added)
        + describe_missing(missing_sets(chosen, names)),
    )


def _check_target(owner: Store | ModelFiles, path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".zip" or path.is_dir():
        raise SettingsError(f"{path} is not the name of a zip. Give one that ends in .zip.")
    if path.resolve().is_relative_to(Path(owner.location).resolve()):
        raise SettingsError(f"{path} is, or lies in, what is being packed. Give another place.")
    check_file(path, "place")
    if path.exists() and not overwrite:
        raise FeatstoreError(f"{path} exists. Give another name, or --overwrite.")


def _outgoing(
    store: Store, records: Sequence[SlideRecord], thumbnails: bool, facts: Facts, origin: str | None
) -> dict[str, SlideRecord]:
    """The records as the pack will have them, by the slides' ids in the store."""
    if origin and len(had := {record.origin or "none" for record in records}) > 1:
        raise SettingsError(
            f"{store.name} has slides of several origins ({', '.join(sorted(had))}), which "
            "--origin would make one lab. Leave it out, or pack one origin's --slides."
        )
    sent, was_seen = {}, seen_in_pretraining(store.header)
    for record in records:
        patient = facts.patients.get(record.id)
        changes = {
            "arrays": {
                name: array
                for name, array in record.arrays.items()
                if thumbnails or name != "thumbnail"
            },
            "thumbnail_mpp": record.thumbnail_mpp if thumbnails else None,
            "stamp": None,
            "origin": origin or record.origin,
            "patient": patient,
            "pretrained": was_seen(record, patient),
        }
        sent[record.id] = record.model_copy(update=changes)
    return sent


def _label_table(sent: Mapping[str, SlideRecord], facts: Facts) -> bytes:
    rows = [[r.id, r.patient or "", *facts.cells[s]] for s, r in sent.items() if s in facts.cells]
    return csv_bytes([["slide", "patient", *facts.columns], *rows])


def _store_entries(
    store: Store,
    sent: Mapping[str, SlideRecord],
    sets: Sequence[str],
    added: Mapping[str, bytes],
    classes: set[str],
) -> Iterator[tuple[str, bytes | memoryview]]:
    """Each file of the pack, a chunk at a time. `classes` collects the outlines' names."""
    probe = {name: rows for name, rows in store.probe.items() if name in sets}
    yield from {**skeleton(probe), **added}.items()
    outlined = []
    for slide_id, record in sent.items():
        slide, folder = store[slide_id], f"slides/{slide_key(record.id)}"
        yield from ((f"{folder}/{name}", data) for name, data in slide.array_files(record.arrays))
        yield f"{folder}/{METADATA}", documents.encode(record)
        if outlines := slide.outlines:
            outlined.append(record.id)
            classes.update(outline.name for outline in outlines)
            yield from outline_files(record, outlines).items()
    trained = store.header.pretraining
    header = Header(
        space=store.space.at(sets),
        added=[name for name in store.header.added if name in sets],
        probe={name: arrays.describe(rows) for name, rows in probe.items()},
        pretraining={name: trained[name].anonymous() for name in sets if name in trained},
        pack=Pack(
            slides=[record.id for record in sent.values()],
            outlined=outlined,
            files={name: documents.checksum(data) for name, data in added.items()},
        ),
    )
    yield METADATA, documents.encode(header)


def _pack_model(model: ModelFiles, path: Path, encoder: PathLike | None) -> Packed:
    absent = [s for s in model.contents.self_trained if encoder_file(s) not in model.attachments]
    added = _encoders(model, model.feature_sets, encoder)
    if absent and not added:
        added = _encoders_nearby(model)
    files = {name: found for name, found in model.contents.files.items() if name != models.ROSTER}
    if (roster := read_roster(model).anonymous()).traces:
        added[models.SKETCHES] = models.seal(roster.model_dump(mode="json", exclude={"slides"}))
    files |= {name: documents.checksum(data) for name, data in added.items()}

    def entries() -> Iterator[tuple[str, bytes]]:
        yield MANIFEST, models.seal(model.document | {"files": files})
        yield from ((name, added.get(name) or model.read(name)) for name in files)

    with whole_file(path) as staged:
        _write_zip(staged, entries())
    return Packed(
        kind="model",
        file=path,
        bytes=path.stat().st_size,
        reveals=disclosure.of_model(model, files),
        notes=disclosure.weights_notes(model.space, files),
    )


def _encoders(
    owner: Store | ModelFiles, sets: Sequence[str], encoder: PathLike | None
) -> dict[str, bytes]:
    """Weights files without their lists of slides and patients. Packed ones are passed on."""
    if encoder is None:
        return {n: owner.read(n) for n in map(encoder_file, sets) if n in owner.attachments}
    from featstore.extract.finding import encoders_like  # torch is slow to load

    # A foundation model's licence may forbid passing it on, so it goes only if it is asked for.
    public = [n for n, r in owner.space.sets.items() if r.architecture and is_public(r)]
    found = encoders_like(owner, sets, encoder, optional=public)
    return {encoder_file(name): own.to_bytes() for name, own in found.items()}


def _encoders_nearby(model: ModelFiles) -> dict[str, bytes]:
    """A model records no path, so look for `pretrain`'s folder. The weights' hashes decide."""
    pattern = f"*/{scale_of(model.contents.self_trained[0])}.safetensors"
    near = (file for place in (Path(model.location).parent, Path()) for file in place.glob(pattern))
    for folder in sorted({file.parent.resolve() for file in near}):
        try:
            return _encoders(model, model.feature_sets, folder)
        except FeatstoreError:
            continue
    raise FeatstoreError(
        f"{model.name} needs self-trained encoders, which are not beside it:\n"
        + "".join(f"  {s}: weights {space.weights}\n" for s, space in model.space.sets.items())
        + "Give --encoder the folder that `featstore pretrain` wrote."
    )


def _write_zip(path: Path, entries: Entries) -> None:
    """Not compressed, so that it is read as fast as a folder, and without dates or owners."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries:
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, data)
