"""Turns the fits of a cross-validation into tested cases, under each region rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from featstore.store.regions import TISSUE
from featstore_heads.data.folds import Fold
from featstore_heads.data.selection import Selection, SetGroup, grids_of
from featstore_heads.data.study import Study, targets_of
from featstore_heads.data.summaries import summarise
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.results import Detection
from featstore_heads.evaluation.summary import Case, Tested, bootstrap_of, fold_items, has_level
from featstore_heads.metrics import auc
from featstore_heads.outcomes import Outcome, detected_rows, mean
from featstore_heads.settings import AUTO, ENSEMBLE
from featstore_heads.tasks import Task
from featstore_heads.trainers.interface import Prediction
from featstore_heads.training.crossval import Fits


@dataclass(frozen=True)
class Predictions:
    """Under one region rule: the tested cases, each fold's decision, and one for new slides."""

    tested: Tested
    by_fold: dict[str, Decision]
    decision: Decision


@dataclass(frozen=True)
class HeldOut:
    study: Study
    task: Task
    folds: Sequence[Fold]
    fits: Fits
    detect: bool

    @property
    def rules(self) -> list[str]:
        return [self.study.region, AUTO, TISSUE] if self.detect else [self.study.region]

    def predictions(self, rule: str) -> Predictions:
        """A fold's decision comes from held-out predictions of all slides but its own."""
        subjects = self.study.subjects
        inner = rule == self.study.region and all(f.has_inner_fits for f in self.fits.values())
        masks = [~fold.test if inner else fold.validation for fold in self.folds]
        owners, slides = np.nonzero(masks)
        targets = targets_of(subjects[at] for at in slides)
        if inner:
            sets = self.study.sets
            blended = [
                mean(self.fits[s, fold.name].held_out() for s in sets) for fold in self.folds
            ]
            pooled = np.stack(blended)[owners, slides]
        else:
            pairs = zip(owners.tolist(), slides.tolist(), strict=True)
            outcomes = (self._outcome(self.folds[number], at, rule) for number, at in pairs)
            pooled = np.stack([outcome.pooled[ENSEMBLE] for outcome in outcomes])
        by_fold = {}
        for number, fold in enumerate(self.folds):
            used = owners == number if inner else ~fold.test[slides]
            by_fold[fold.name] = self.task.decide(targets[used], pooled[used])
        tested = [
            [
                Case(subjects[at], self._outcome(fold, at, rule), by_fold[fold.name])
                for at in np.flatnonzero(fold.test).tolist()
            ]
            for fold in self.folds
        ]
        return Predictions(tested, by_fold, self.task.decide(targets, pooled))

    def unseen(self, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
        """Subjects outside the test fold, and their (N, K) outputs from fits that saw neither."""
        fits = [self.fits[name, fold.name] for name in self.study.sets]
        if all(fitted.has_inner_fits for fitted in fits):
            outputs = mean(fitted.held_out() for fitted in fits)
            return np.flatnonzero(~fold.test), outputs[~fold.test].astype(float)
        places = np.flatnonzero(fold.validation)
        outcomes = (self._outcome(fold, at, self.study.region) for at in places.tolist())
        return places, np.stack([outcome.pooled[ENSEMBLE] for outcome in outcomes])

    def slide_means(self) -> dict[str, np.ndarray]:
        """Per feature set, the (N, D) mean vectors of the subjects."""
        first = [fold for fold in self.folds if fold.repeat == 1]
        tests = [(fold.name, at) for fold in first for at in np.flatnonzero(fold.test).tolist()]
        return {
            name: np.stack([self.fits[name, fold].mean(at) for fold, at in tests])
            for name in self.study.sets
        }

    def detection(self, by_rule: dict[str, Predictions], seed: int) -> Detection | None:
        """Compares the outlined region, the detected one and all tissue, on the same slides."""
        if not self.detect:
            return None
        names = dict(zip(self.rules, ("outlined", "detected", "tissue"), strict=True))
        areas, measure = {}, self.task.measure
        for rule, name in names.items():
            whole = [[c for c in own if c.subject.has_all_tissue] for own in by_rule[rule].tested]
            tested = [own for own in whole if self.task.can_measure(case.subject for case in own)]
            if not tested:
                return None
            bootstrap = bootstrap_of(tested, seed)
            areas[name] = {
                level: measure.statistic(
                    fold_items(tested, ENSEMBLE, level, bootstrap), bootstrap
                ).estimate()
                for level in measure.levels[:-1]
                if has_level(tested, ENSEMBLE, level)
            }
        detector, dice = [], []
        for fold in self.folds:
            for at in np.flatnonzero(fold.test).tolist():
                if not (subject := self.study.subjects[at]).has_all_tissue:
                    continue
                for sets, outlined in subject.rows.grids.items():
                    inside = self._inside(fold, at, sets)
                    truth = np.isin(np.arange(len(inside)), outlined)
                    found = detected_rows(inside)[0]
                    dice.append(2 * truth[found].sum() / (len(found) + truth.sum()))
                    if not truth.all():
                        detector.append(auc(truth, np.stack([1 - inside, inside], axis=1)))
        return Detection(
            slides=len({case.subject.id for own in tested for case in own}),
            measure=measure.name,
            by_rule=areas,
            detector_auc=float(np.mean(detector)) if detector else None,
            dice=float(np.mean(dice)),
        )

    def _inside(self, fold: Fold, at: int, sets: SetGroup) -> np.ndarray:
        return mean(self.fits[name, fold.name].inside(at) for name in sets)

    @cached_property
    def _all_rows(self) -> np.ndarray:
        """One array for all slides' outcomes to share."""
        slides = (subject.slide for subject in self.study.subjects)
        return np.arange(max(len(s.on_grid_of(name)) for s in slides for name in self.study.sets))

    def _outcome(self, fold: Fold, at: int, rule: str) -> Outcome:
        """Its locations stay in the draft's files."""
        subject = self.study.subjects[at]
        rows = subject.rows
        if self.detect and rule == AUTO:
            chances = {sets: self._inside(fold, at, sets) for sets in rows.grids}
            rows = Selection({s: detected_rows(p)[0].astype(np.int32) for s, p in chances.items()})
        elif self.detect and rule == TISSUE:
            views = grids_of(subject.slide, rows.sets)
            rows = Selection({sets: self._all_rows[: len(view)] for sets, view in views.items()})

        @cache
        def pooled(name: str) -> np.ndarray:
            """Which rows are detected is known only once all sets are fitted."""
            summary = summarise(subject.slide.features(name, np.float16)[rows.of(name)])
            return self.fits[name, fold.name].pooled(summary, validation=fold.validation[at])

        def read(name: str) -> Prediction:
            found = self.fits[name, fold.name].prediction(at)
            if not self.detect:
                return found
            slide = found.slide if found.slide is None or rows is subject.rows else pooled(name)
            return replace(found.at(rows.of(name)), slide=slide)

        return Outcome.on_demand(rows, read)
