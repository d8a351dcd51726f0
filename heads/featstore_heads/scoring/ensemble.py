"""A saved model at work: the mean of its folds' heads on one slide."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from featstore.errors import ModelError
from featstore.store import StoredSlide
from featstore.store.models import REFERENCE
from featstore_heads import novelty
from featstore_heads.data.bags import mean_row
from featstore_heads.data.rows import GB, memory_budget
from featstore_heads.data.selection import Selection
from featstore_heads.data.summaries import summarise
from featstore_heads.evaluation.decision import Decision
from featstore_heads.model import Model, weights_name
from featstore_heads.outcomes import Outcome, detected_rows, mean
from featstore_heads.settings import AUTO
from featstore_heads.trainers.interface import Head, Predictor, predict
from featstore_heads.trainers.linear import Linear

_MAX_LOADED_BYTES = GB


@dataclass(frozen=True)
class Scored:
    """`seen` is `slide` or `patient` if training had it, and `folds` are those that scored it."""

    outcome: Outcome
    decision: Decision
    seen: str | None
    folds: list[str]
    distance: float
    region_found: bool


class Ensemble:
    """The heads of all sets and folds, loaded when they are needed, and kept while they fit."""

    def __init__(
        self, model: Model, head: Head | None, unsaved: Mapping[tuple[str, str], Predictor]
    ) -> None:
        self._model = model
        self._loaded = {weights_name("heads", *key): found for key, found in unsaved.items()}
        self._room = min(_MAX_LOADED_BYTES, memory_budget(None) // 4)
        manifest = model.manifest
        names = {weights_name("heads", s, fold) for s in manifest.sets for fold in manifest.folds}
        if names - manifest.files.keys() - self._loaded.keys():
            raise ModelError(
                f"{model.name} holds the results of a {manifest.head} head but not the head, which "
                "only a pickle could save. In Python, give `score` the result of `train`."
            )
        if head is None and manifest.head.startswith("scikit-learn "):
            head = Linear()
        if head is None and manifest.head not in manifest.task.heads:
            raise ModelError(
                f"{model.name} was trained with a head of your own, {manifest.head!r}. In Python, "
                "give `score` that head as `head=`."
            )
        self._head = head or manifest.task.head(manifest.head)
        try:
            novelty.distance(model.reference, {s: self._blank(s)[0] for s in manifest.sets})
        except (KeyError, ValueError) as error:
            raise model.damaged(REFERENCE) from error

    def score(
        self, slide: StoredSlide, rule: str, rows: Selection, seen: str | None, folds: list[str]
    ) -> Scored:
        """`rows` are those of the region; with the rule `auto`, those to search for it."""
        manifest, folds, found = self._model.manifest, folds or self._model.manifest.folds, True
        if rule == AUTO:
            detected = {
                sets: detected_rows(mean(self._inside(slide, name, folds) for name in sets))
                for sets in rows.grids
            }
            rows = Selection({sets: own for sets, (own, _) in detected.items()})
            found = all(any_inside for _, any_inside in detected.values())
        values = {}
        for name in manifest.sets:
            stored, own = slide.features(name, np.float16), rows.of(name)
            values[name] = stored if len(own) == len(stored) else stored[own]
        means = {name: mean_row(own) for name, own in values.items()}
        summaries = {name: cache(partial(summarise, own)) for name, own in values.items()}
        outcome = Outcome.average(
            Outcome.of(
                rows,
                {
                    s: predict(self._load("heads", s, fold), v, summaries[s])
                    for s, v in values.items()
                },
            )
            for fold in folds
        )

        rule = rule if rule in manifest.decisions else manifest.region
        decision = self._model.fold_decision(rule, folds[0]) if seen else manifest.decisions[rule]
        distance = novelty.distance(self._model.reference, means)
        return Scored(outcome, decision, seen, folds, distance, found)

    def _inside(self, slide: StoredSlide, set_name: str, folds: list[str]) -> np.ndarray:
        values = slide.features(set_name, np.float16)
        detectors = (self._load("detectors", set_name, fold) for fold in folds)
        return mean(predict(detector, values).probabilities[:, 1] for detector in detectors)

    def _load(self, kind: str, set_name: str, fold: str) -> Predictor:
        name = weights_name(kind, set_name, fold)
        if name in self._loaded:
            return self._loaded[name]
        head = self._head if kind == "heads" else Linear()
        classes = self._model.manifest.task.outputs if kind == "heads" else 2
        try:  # a received model may hold any tensors under a checksum that is right
            loaded = head.load(tensors := self._model.tensors(name))
            found = predict(loaded, self._blank(set_name))
            fits = (found.probabilities.shape, found.pooled().shape) == ((1, classes), (classes,))
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise self._model.damaged(name) from error
        if not fits:
            raise self._model.damaged(name)
        # Every slide visits all heads, so keeping the first ones beats any eviction.
        if (size := 4 * sum(values.size for values in tensors.values())) <= self._room:
            self._loaded[name], self._room = loaded, self._room - size
        return loaded

    def _blank(self, set_name: str) -> np.ndarray:
        return np.zeros((1, self._model.space.sets[set_name].dim), np.float16)
