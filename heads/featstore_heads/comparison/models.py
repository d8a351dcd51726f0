"""The held-out predictions of models that are already trained."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featstore.errors import FeatstoreError, ModelError, SettingsError
from featstore.patient_ids import patient_key
from featstore.store import Store
from featstore.tables.csv_files import by_cell, unescape
from featstore_heads.comparison.files import write_comparison
from featstore_heads.comparison.table import (
    Comparison,
    HeldOutCase,
    HeldOutSlide,
    MethodPredictions,
    tabulate,
)
from featstore_heads.data.selection import Selection, select_rows, why_incomplete
from featstore_heads.data.sources import Stores, gather_slides, open_stores
from featstore_heads.model import Model, weights_name
from featstore_heads.outcomes import Outcome
from featstore_heads.settings import ENSEMBLE, PathLike
from featstore_heads.trainers.interface import predict


def compare_models(
    models: Iterable[PathLike], out: PathLike, *, stores: Stores = (), seed: int = 0
) -> Comparison:
    """Compare models that were trained on the same folds, and write the tables to the folder `out`.

    Parameters
    ----------
    models
        Two or more folders that `train` wrote, of one task, with the same slides and folds.
    out
        The folder for the tables, as HTML, Markdown and CSV.
    stores
        The stores that classifiers were trained on, in any order. They add the AUCs by patch.
    seed
        Decides the resamples.

    Returns
    -------
    Comparison
    """
    paths = [Path(model).expanduser() for model in models]
    if len({path.resolve() for path in paths}) < max(2, len(paths)):
        raise SettingsError("Give a TOML file, or two or more models, each once.")
    names = _short_names(paths)
    opened = open_stores(stores) if stores else []
    entries, cautions, budget = {}, [], []
    for name, path in zip(names, paths, strict=True):
        entries[name] = held_out(path, name, opened)
        cautions.append((name, cautions_of(path)))
        made = Model(path).manifest
        encoders = ", ".join(dict.fromkeys(s.encoder for s in made.space.sets.values()))
        budget.append(f"{name}: the {made.head} head on {encoders}; region: {made.region}.")
    target = Model(paths[0]).manifest.settings.target
    table = tabulate(target, entries, seed, merged_cautions(cautions))
    return write_comparison(Comparison(Path(out).expanduser(), {target: table}, budget))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    parts = [path.resolve().parts for path in paths]
    length = 1
    while len(set(names := ["/".join(own[-length:]) for own in parts])) < len(parts):
        length += 1
    return names


def cautions_of(model: Path) -> list[str]:
    try:
        return [str(text) for text in json.loads((model / "metrics.json").read_bytes())["cautions"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(model / "metrics.json") from error


def merged_cautions(found: Sequence[tuple[str, list[str]]]) -> list[str]:
    """Each caution once, with the names of the methods that it concerns unless that is all."""
    merged = []
    for text in dict.fromkeys(text for _, texts in found for text in texts):
        names = [name for name, texts in found if text in texts]
        merged.append(text if len(names) == len(found) else f"{', '.join(names)}: {text}")
    return merged


def held_out(path: Path, title: str, stores: Sequence[Store]) -> MethodPredictions:
    """What each fold of the model said of its test slides; of their locations too, with stores."""
    model = Model(path)
    folds: dict[str, list[HeldOutCase]] = {name: [] for name in model.manifest.folds}
    table = path / ("repeats.csv" if model.manifest.settings.repeats > 1 else "predictions.csv")
    try:
        for fold, case in _read_predictions(table, model):
            folds[fold].append(case)
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise _unreadable(table) from error
    listed = sorted((fold, case.subject.id) for fold, own in folds.items() for case in own)
    if (
        listed != sorted((fold, m.id) for m in model.roster.slides for fold in m.folds)
        or not listed
    ):
        raise _unreadable(table)
    if stores:
        folds = _with_locations(model, folds, stores)
    ordered = [sorted(own, key=lambda case: case.subject.id) for own in folds.values()]
    return MethodPredictions(title, model.manifest.task, ordered)


def _unreadable(path: Path) -> ModelError:
    return ModelError(
        f"{path} is missing or altered, or the model was shared without its list of slides. "
        "Give the folder that `featstore train` wrote, or train the model again."
    )


def _read_predictions(table: Path, model: Model) -> Iterator[tuple[str, HeldOutCase]]:
    task, members = model.manifest.task, by_cell({m.id: m for m in model.roster.slides})
    copies = {member.fingerprint: f"slide {member.id}" for member in model.roster.slides}
    with table.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            member = members[unescape(row["slide"])]
            person = patient_key(member.patient) if member.patient else copies[member.fingerprint]
            target, cluster = task.read_target(row), member.cluster or person
            slide = HeldOutSlide(
                member.id, member.fingerprint, target.label, person, cluster, target.value
            )
            outcome = Outcome(Selection({}), {}, task.read_scores(row, model.manifest.sets))
            yield f"r{row.get('repeat', 1)}f{row['fold']}", HeldOutCase(slide, outcome)


def _with_locations(
    model: Model, folds: dict[str, list[HeldOutCase]], stores: Sequence[Store]
) -> dict[str, list[HeldOutCase]]:
    made = model.manifest
    if made.head not in made.task.heads:
        raise ModelError(f"{model.name} has a head of its own, {made.head}. Leave out --store.")
    own = [store for store in stores if not made.space.differences(store.space, made.sets)]
    slides = gather_slides(own)[0] if own else {}
    head = made.task.head(made.head)
    scored: dict[str, list[HeldOutCase]] = {}
    for fold, cases in folds.items():
        heads = {s: head.load(model.tensors(weights_name("heads", s, fold))) for s in made.sets}
        scored[fold] = []
        for case in cases:
            slide, outcome = slides.get(case.subject.id), None
            if slide and slide.record.fingerprint == case.subject.fingerprint:
                rows = why_incomplete(slide, heads) or select_rows(
                    slide, heads, made.region, made.settings.min_region_fraction
                )
                if not isinstance(rows, str):
                    stored = {s: slide.features(s, np.float16)[rows.of(s)] for s in heads}
                    outcome = Outcome.of(rows, {s: predict(heads[s], stored[s]) for s in heads})
            recorded = case.outcome.pooled
            if outcome is None or abs(outcome.pooled[ENSEMBLE] - recorded[ENSEMBLE]).max() > 0.01:
                raise FeatstoreError(
                    f"No store has slide {case.subject.id} as {model.name} was trained on it, with "
                    "the same features and outlines. Give its --store, or none to compare by slide."
                )
            # The recorded scores stand, so that the figures by slide are those of its report.
            scored[fold].append(
                HeldOutCase(case.subject, replace(outcome, pooled=outcome.pooled | recorded))
            )
    return scored
