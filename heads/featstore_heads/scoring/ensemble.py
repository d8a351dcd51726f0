"""A saved model at work: which folds may score a slide, on which rows, and with what result."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from featstore.errors import ModelError
from featstore.store import StoredSlide
from featstore.store.models import REFERENCE
from featstore.tables.patients import is_universal, own_id, patient_key
from featstore.text import some
from featstore_heads import novelty
from featstore_heads.data.bags import mean_row
from featstore_heads.evaluation.decision import Decision
from featstore_heads.model import Member, Model, weights_name
from featstore_heads.outcomes import Outcome, detected_rows, mean
from featstore_heads.settings import AUTO
from featstore_heads.trainers import BUILT_IN, choose_head
from featstore_heads.trainers.interface import Head, Predictor, predict
from featstore_heads.trainers.linear import Linear

_Person = tuple[str | None, str]  # the lab, unless the id holds everywhere, and the id


@dataclass(frozen=True)
class Scored:
    """`seen` is `slide` or `patient` if training had it, and `folds` are those that scored it."""

    outcome: Outcome
    decision: Decision
    seen: str | None
    folds: list[str]
    distance: float
    region_found: bool


def _people(patient: str | None, origin: str | None, labs: list[str | None]) -> set[_Person]:
    """Who a patient of `origin` would be in each of `labs`."""
    if not patient:
        return set()
    own = own_id(patient, origin)
    return {
        (None if is_universal(own) else (lab or "").casefold(), patient_key(own)) for lab in labs
    }


class Acquaintance:
    """Which folds never trained on a slide or its patient.

    `patients` gives the patients of the slides to score, and of any of the model's own slides.
    An id counts within its origin. Origins that share a slide are one lab under two names.
    """

    def __init__(
        self,
        members: list[Member],
        slides: Mapping[str, StoredSlide],
        patients: Mapping[str, str],
        origins: Mapping[str, str],
        scales: list[str],
    ) -> None:
        self._scales = scales
        self._by_content = {m.content: m.fingerprint for m in members if m.content}
        self._tested = {member.fingerprint: member.folds for member in members if member.folds}
        self._names: dict[str, set[_Person]] = defaultdict(set)
        for member in members:
            absent = member.id not in slides
            for patient in (member.patient, patients.get(member.id) if absent else None):
                self._names[member.fingerprint] |= _people(patient, member.origin, [member.origin])
        homes = {member.fingerprint: member.origin for member in members}
        labs: dict[str | None, set[str | None]] = defaultdict(set)
        for name, slide in slides.items():
            if self._fingerprint(slide) in homes:
                labs[origins.get(name)].add(homes[self._fingerprint(slide)])
        if not labs[None] and None not in homes.values():  # one's own slides may be any lab's
            labs[None] = set(homes.values())
        for name, slide in slides.items():
            origin = origins.get(name)
            found = _people(patients.get(name), origin, [origin, *labs[origin]])
            self._names[self._fingerprint(slide)] |= found
        self._ids = {name for known in self._tested for _, name in self._names[known]}
        self._of_patient = defaultdict(list)
        for fingerprint, folds in self._tested.items():
            for person in self._names[fingerprint]:
                self._of_patient[person].append(set(folds))

    def of(self, slide: StoredSlide) -> tuple[str | None, list[str]]:
        """What training had of the slide, and if anything, the folds that tested that."""
        fingerprint = self._fingerprint(slide)
        if fingerprint in self._tested:
            return "slide", self._tested[fingerprint]
        relatives = [folds for name in self._names[fingerprint] for folds in self._of_patient[name]]
        if not relatives:
            return None, []
        # After a split by slide, no fold may have been spared the whole patient.
        return "patient", sorted(set.intersection(*relatives) or set.union(*relatives))

    def has_namesake(self, slide: StoredSlide) -> bool:
        """Whether training had the id of the slide's patient, but only under another origin."""
        names = {name for _, name in self._names[self._fingerprint(slide)]}
        return self.of(slide)[0] is None and not names.isdisjoint(self._ids)

    def doubts(self, slides: Mapping[str, StoredSlide]) -> list[str]:
        """What may have been in training without being recognised."""
        if not self._tested:
            return [
                "A packed model does not know its training slides. If any of these slides or "
                "their patients were among them, their scores are too good."
            ]
        if names := [name for name, slide in slides.items() if self.has_namesake(slide)]:
            return [
                f"{len(names):,} slide(s) ({some(names, 3)}) have a training patient's id under "
                "another origin, and count as other people. If they are the same, their scores "
                "are too good: score the unpacked store, or merge both under one --origin."
            ]
        return []

    def _fingerprint(self, slide: StoredSlide) -> str:
        """As the model knows it. A pseudonymized copy has another, but the same features."""
        content = slide.record.content(self._scales) or ""
        return self._by_content.get(content, slide.record.fingerprint)


class Ensemble:
    """The heads of all scales and folds, each loaded when it is first needed."""

    def __init__(
        self, model: Model, head: Head | None, unsaved: Mapping[tuple[str, str], Predictor]
    ) -> None:
        self._model = model
        self._loaded = {weights_name("heads", *key): found for key, found in unsaved.items()}
        manifest = model.manifest
        names = {weights_name("heads", s, fold) for s in manifest.scales for fold in manifest.folds}
        if names - manifest.files.keys() - self._loaded.keys():
            raise ModelError(
                f"{model.name} holds the results of a {manifest.head} head but not the head, which "
                "only a pickle could save. In Python, give `score` the result of `train`."
            )
        if head is None and manifest.head.startswith("scikit-learn "):
            head = Linear()
        if head is None and manifest.head not in BUILT_IN:
            raise ModelError(
                f"{model.name} was trained with a head of your own, {manifest.head!r}. In Python, "
                "give `score` that head as `head=`."
            )
        self._head = head or choose_head(manifest.head)
        try:
            novelty.distance(model.reference, {s: self._blank(s)[0] for s in manifest.scales})
        except (KeyError, ValueError) as error:
            raise model.damaged(REFERENCE) from error

    def score(
        self, slide: StoredSlide, rule: str, rows: np.ndarray, seen: str | None, folds: list[str]
    ) -> Scored:
        """`rows` are those of the region; with the rule `auto`, those to search for it."""
        manifest, folds, found = self._model.manifest, folds or self._model.manifest.folds, True
        if rule == AUTO:
            inside = mean(self._inside(slide, scale, folds) for scale in manifest.scales)
            rows, found = detected_rows(inside)
        predictions: dict[str, dict] = {fold: {} for fold in folds}
        means = {}
        for scale in manifest.scales:
            values = slide.features(scale, np.float16)
            values = values if len(rows) == len(values) else values[rows]
            means[scale] = mean_row(values)
            for fold in folds:
                predictions[fold][scale] = predict(self._load("heads", scale, fold), values)
        outcome = Outcome.average([Outcome.of(rows, own) for own in predictions.values()])

        rule = rule if rule in manifest.decisions else manifest.region
        decision = (
            self._model.roster.decisions[rule][folds[0]] if seen else manifest.decisions[rule]
        )
        distance = novelty.distance(self._model.reference, means)
        return Scored(outcome, decision, seen, folds, distance, found)

    def _inside(self, slide: StoredSlide, scale: str, folds: list[str]) -> np.ndarray:
        values = slide.features(scale, np.float16)
        detectors = (self._load("detectors", scale, fold) for fold in folds)
        return mean(predict(detector, values).probabilities[:, 1] for detector in detectors)

    def _load(self, kind: str, scale: str, fold: str) -> Predictor:
        name = weights_name(kind, scale, fold)
        if name not in self._loaded:
            head = self._head if kind == "heads" else Linear()
            classes = len(self._model.manifest.classes) if kind == "heads" else 2
            try:  # a received model may hold any tensors under a checksum that is right
                loaded = head.load(self._model.tensors(name))
                fits = predict(loaded, self._blank(scale)).probabilities.shape == (1, classes)
            except (LookupError, ValueError, TypeError, RuntimeError) as error:
                raise self._model.damaged(name) from error
            if not fits:
                raise self._model.damaged(name)
            self._loaded[name] = loaded
        return self._loaded[name]

    def _blank(self, scale: str) -> np.ndarray:
        return np.zeros((1, self._model.space.scales[scale].dim), np.float16)
