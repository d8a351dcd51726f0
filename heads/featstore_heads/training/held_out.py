"""Turns the fits of a cross-validation into tested cases, under each region rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featstore.store.regions import TISSUE
from featstore_heads.data.folds import Fold
from featstore_heads.data.study import Study
from featstore_heads.evaluation.decision import Decision, fit_decision
from featstore_heads.evaluation.results import Detection
from featstore_heads.evaluation.summary import Bootstrap, Case, Tested
from featstore_heads.metrics import auc, roc_area
from featstore_heads.outcomes import Outcome, detected_rows, mean
from featstore_heads.settings import AUTO, ENSEMBLE
from featstore_heads.training.crossval import Fits


@dataclass(frozen=True)
class Verdicts:
    """Under one region rule: the tested cases, each fold's decision, and one for new slides."""

    tested: Tested
    by_fold: dict[str, Decision]
    decision: Decision


@dataclass(frozen=True)
class HeldOut:
    study: Study
    folds: Sequence[Fold]
    fits: Fits
    detect: bool

    @property
    def rules(self) -> list[str]:
        return [self.study.region, AUTO, TISSUE] if self.detect else [self.study.region]

    def verdicts(self, rule: str) -> Verdicts:
        """A fold's decision comes from the validation predictions of all slides but its own."""
        subjects = self.study.subjects
        pairs = [
            (fold, at) for fold in self.folds for at in np.flatnonzero(fold.validation).tolist()
        ]
        slides = np.array([at for _, at in pairs])
        labels = np.array([subjects[at].label for at in slides])
        pooled = np.stack([self._outcome(fold, at, rule).pooled[ENSEMBLE] for fold, at in pairs])
        by_fold = {
            fold.name: fit_decision(labels[~fold.test[slides]], pooled[~fold.test[slides]])
            for fold in self.folds
        }
        tested = [
            [
                Case(subjects[at], self._outcome(fold, at, rule), by_fold[fold.name])
                for at in np.flatnonzero(fold.test).tolist()
            ]
            for fold in self.folds
        ]
        return Verdicts(tested, by_fold, fit_decision(labels, pooled))

    def slide_means(self) -> dict[str, np.ndarray]:
        """Per scale, the (N, D) mean vectors of the subjects."""
        first = [fold for fold in self.folds if fold.repeat == 1]
        tests = [(fold.name, at) for fold in first for at in np.flatnonzero(fold.test).tolist()]
        return {
            scale: np.stack([self.fits[scale, name].mean(at) for name, at in tests])
            for scale in self.study.scales
        }

    def detection(self, verdicts: dict[str, Verdicts], seed: int) -> Detection | None:
        """Compares the outlined region, the detected one and all tissue, on the same slides."""
        if not self.detect:
            return None
        names = dict(zip(self.rules, ("outlined", "detected", "tissue"), strict=True))
        areas = {}
        for rule, name in names.items():
            whole = [[c for c in own if c.subject.has_all_tissue] for own in verdicts[rule].tested]
            tested = [own for own in whole if len({case.subject.label for case in own}) > 1]
            if not tested:
                return None
            bootstrap = Bootstrap(tested, seed)
            areas[name] = {
                level: bootstrap.measure(tested, ENSEMBLE, level, [roc_area])[0][0]
                for level in ("patch", "slide")
            }
        detector, dice = [], []
        for fold in self.folds:
            for at in np.flatnonzero(fold.test).tolist():
                if (subject := self.study.subjects[at]).has_all_tissue:
                    inside = self._inside(fold, at)
                    truth = np.isin(np.arange(len(inside)), subject.rows)
                    found = detected_rows(inside)[0]
                    dice.append(2 * truth[found].sum() / (len(found) + truth.sum()))
                    if not truth.all():
                        detector.append(auc(truth, np.stack([1 - inside, inside], axis=1)))
        return Detection(
            slides=len({case.subject.id for own in tested for case in own}),
            auc=areas,
            detector_auc=float(np.mean(detector)) if detector else None,
            dice=float(np.mean(dice)),
        )

    def _inside(self, fold: Fold, at: int) -> np.ndarray:
        return mean(self.fits[scale, fold.name].inside(at) for scale in self.study.scales)

    def _outcome(self, fold: Fold, at: int, rule: str) -> Outcome:
        subject = self.study.subjects[at]
        found = {scale: self.fits[scale, fold.name].prediction(at) for scale in self.study.scales}
        if not self.detect:
            return Outcome.of(subject.rows, found)
        if rule == AUTO:
            rows = detected_rows(self._inside(fold, at))[0]
        else:
            rows = np.arange(len(subject.slide)) if rule == TISSUE else subject.rows
        return Outcome.of(rows, {scale: own.at(rows) for scale, own in found.items()})
