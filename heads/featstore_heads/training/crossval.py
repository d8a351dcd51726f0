"""Fits a head per feature set and fold, and predicts the slides that it held out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from featstore.errors import FeatstoreError
from featstore.store.documents import checksum
from featstore.store.regions import TISSUE
from featstore.validated import Frozen
from featstore_heads.data.bags import Bag, Bags, Part, mean_row, scatter_share
from featstore_heads.data.folds import Fold, parts_of
from featstore_heads.data.rows import RowReader
from featstore_heads.data.study import Study, Subject
from featstore_heads.model import pack_tensors, seal, unseal, weights_name
from featstore_heads.progress import Clock
from featstore_heads.settings import Log
from featstore_heads.tasks import Task
from featstore_heads.trainers.interface import (
    Curve,
    Head,
    InnerFits,
    Job,
    Prediction,
    Predictor,
    SlidePredictor,
    predict,
    slide_probabilities,
)
from featstore_heads.trainers.linear import Linear
from featstore_heads.training.array_file import ArrayFile, Layout
from featstore_heads.training.draft import PROGRESS, Draft


class Receipt(Frozen):
    """Written last for a fit, with the checksums of its weight `files` and its `predictions`."""

    files: dict[str, str]
    curve: Curve | None
    layout: Layout
    predictions: str


@dataclass(frozen=True)
class Fitted:
    """One set's head in one fold, and its predictions for the slides that it did not train on.

    With a detector the predictions cover all of a slide's rows, and otherwise those of its region.
    """

    files: dict[str, str]
    curve: Curve | None
    unsaved: Predictor | None
    arrays: ArrayFile

    def prediction(self, subject: int) -> Prediction:
        name = f"attention{subject}"
        attention = self.arrays.read(name) if name in self.arrays.layout else None
        slide = self.arrays.read(f"slide{subject}") if self.has_inner_fits else None
        return Prediction(self.arrays.read(f"p{subject}"), attention, slide)

    @property
    def has_inner_fits(self) -> bool:
        """Whether the head learnt from the validation slides too, and judges slides by summary."""
        return "held_out" in self.arrays.layout

    def held_out(self) -> np.ndarray:
        """(N, K) for all subjects: from the inner fit without each, and NaN for test slides."""
        return self.arrays.read("held_out")

    def pooled(self, summary: np.ndarray, *, validation: bool) -> np.ndarray:
        """(K,) for the summary of any rows of a test or a validation slide."""
        return slide_probabilities(self.arrays.read("models")[int(validation)], summary)

    def inside(self, subject: int) -> np.ndarray:
        """The detector's probability that each row is in the region."""
        return self.arrays.read(f"inside{subject}")

    def mean(self, subject: int) -> np.ndarray:
        """The mean vector of a slide that the first repeat tested."""
        return self.arrays.read(f"mean{subject}")


Fits = dict[tuple[str, str], Fitted]
"""By feature set and fold name."""


def region_bags(subject: Subject, set_name: str) -> list[Bag]:
    """For the detector: the rows outside (0) and inside (1) the region, if the slide has both."""
    inside, count = subject.rows.of(set_name), len(subject.slide.on_grid_of(set_name))
    outside = np.setdiff1d(np.arange(count), inside, assume_unique=True)
    if not len(outside) or not subject.has_all_tissue:
        return []
    sides = enumerate([outside, inside])
    return [Bag(subject.slide, rows, side, subject.person) for side, rows in sides]


def can_detect(study: Study, folds: Sequence[Fold]) -> bool:
    """Whether every fold has outlines, and tissue around them, to train and validate on."""
    if study.region == TISSUE:
        return False
    usable = np.array([all(region_bags(s, name) for name in study.sets) for s in study.subjects])
    return all(usable[fold.train].any() and usable[fold.validation].any() for fold in folds)


def _splitter(
    bags: Sequence[list[Bag]], folds: Sequence[Fold], reader: RowReader, classes: int
) -> Callable[[Fold], tuple[Bags, Bags]]:
    """Gives a fold's training and validation bags, made of parts that all `folds` share."""
    share = scatter_share([len(bag.rows) for own in bags for bag in own])
    parts = {
        members[0]: Part(own, reader, share)
        for members in parts_of(folds)
        if (own := [bag for subject in members for bag in bags[subject]])
    }

    def among(mask: np.ndarray) -> Bags:
        return Bags([part for subject, part in parts.items() if mask[subject]], classes)

    return lambda fold: (among(fold.train), among(fold.validation))


@dataclass(frozen=True)
class CrossValidation:
    study: Study
    task: Task
    folds: Sequence[Fold]
    head: Head
    detect: bool
    seed: int
    draft: Draft

    def run(self, budget: int, log: Log) -> Fits:
        """One set at a time, so that its rows are read as seldom as the budget allows."""
        keys = [(set_name, fold.name) for set_name in self.study.sets for fold in self.folds]
        fits = {key: fitted for key in keys if (fitted := self._finished(*key))}
        if fits:
            log(f"Resuming: {len(fits)} of {len(keys)} fits were already done.")
        clock = Clock(len(keys) - len(fits), "fits", log)
        subjects, classes = self.study.subjects, len(self.study.cohort.classes)
        for set_name in self.study.sets:
            labelled = [[subject.bag(set_name)] for subject in subjects]
            outlined = (
                [region_bags(subject, set_name) for subject in subjects] if self.detect else []
            )
            reader = RowReader(set_name, budget)
            for _, grouped in groupby(self.folds, lambda fold: fold.repeat):
                folds = list(grouped)
                split = _splitter(labelled, folds, reader, classes)
                split_regions = _splitter(outlined, folds, reader, 2) if self.detect else None
                for fold in (fold for fold in folds if (set_name, fold.name) not in fits):
                    regions = split_regions(fold) if split_regions else None
                    fits[set_name, fold.name] = self._fit(reader, fold, split(fold), regions, clock)
                    clock.advance()
        return fits

    def _fit(
        self,
        reader: RowReader,
        fold: Fold,
        bags: tuple[Bags, Bags],
        regions: tuple[Bags, Bags] | None,
        clock: Clock,
    ) -> Fitted:
        set_name = reader.set_name
        entropy = [self.seed, fold.repeat, fold.number, *set_name.encode()]
        job = Job(int(np.random.SeedSequence(entropy).generate_state(1)[0]), clock.within)
        fit = self.head.fit(*bags, job)
        files, detector = {}, None
        if fit.predictor is None:
            files[weights_name("heads", set_name, fold.name)] = pack_tensors(fit.tensors)
        if regions:
            tensors = Linear().fit(*regions, job).tensors
            files[weights_name("detectors", set_name, fold.name)] = pack_tensors(tensors)
            detector = Linear().load(tensors)
        predictor = fit.predictor or self.head.load(fit.tensors)
        self.draft.files.write(files)
        # Not synced: after a crash the receipt's checksums tell whether they can be used.
        stem = self.draft.root / PROGRESS / f"{set_name}-{fold.name}"
        # The inner fits stand in for the validation slides, unless other regions are needed too.
        predicted = fold.test if fit.inner and not detector else ~fold.train
        found = self._predict(reader, fold, predicted, predictor, detector)
        if fit.inner and isinstance(predictor, SlidePredictor):
            found = chain(self._inner(fit.inner, predictor, bags), found)
        arrays = ArrayFile.write(Path(f"{stem}.bin"), found)
        receipt = Receipt(
            files={name: checksum(data) for name, data in files.items()},
            curve=fit.curve,
            layout=arrays.layout,
            predictions=arrays.checksum(),
        )
        Path(f"{stem}.json").write_bytes(seal(receipt))
        return Fitted(receipt.files, fit.curve, fit.predictor, arrays)

    def _inner(
        self, inner: InnerFits, predictor: SlidePredictor, bags: tuple[Bags, Bags]
    ) -> Iterator[tuple[str, np.ndarray]]:
        places = {subject.id: at for at, subject in enumerate(self.study.subjects)}
        held_out = np.full((len(places), inner.held_out.shape[1]), np.nan)
        held_out[[places[slide] for own in bags for slide in own.slide_ids]] = inner.held_out
        yield "held_out", held_out
        if self.detect:
            yield "models", np.stack([predictor.slide, inner.validation])

    def _predict(
        self,
        reader: RowReader,
        fold: Fold,
        predicted: np.ndarray,
        predictor: Predictor,
        detector: Predictor | None,
    ) -> Iterator[tuple[str, np.ndarray]]:
        held_out = np.flatnonzero(predicted)
        slides = reader.read(self.study.subjects[index].slide for index in held_out)
        for index, stored in zip(held_out, slides, strict=True):
            subject = self.study.subjects[index]
            bag = subject.bag(reader.set_name)
            own = bag.of(stored)
            rows = stored if detector else own
            found = predict(predictor, rows, partial(bag.summary, reader, own))
            self._check(found.probabilities, len(rows), subject.id)
            yield f"p{index}", found.probabilities
            if found.slide is not None:
                yield f"slide{index}", found.slide
            if found.attention is not None:
                yield f"attention{index}", found.attention
            if detector:
                yield f"inside{index}", predict(detector, rows).probabilities[:, 1]
            if fold.repeat == 1 and fold.test[index]:
                yield f"mean{index}", mean_row(own)

    def _check(self, outputs: np.ndarray, rows: int, slide: str) -> None:
        shape = (rows, self.task.outputs)
        wrong_shape = f"they must have shape {shape}, not {outputs.shape}"
        if problem := wrong_shape if outputs.shape != shape else self.task.output_problem(outputs):
            raise FeatstoreError(
                f"The {self.head.name} head gave no valid {self.task.plural} for slide {slide}: "
                f"{problem}. Check the head, or try --head linear."
            )

    def _finished(self, set_name: str, fold: str) -> Fitted | None:
        """What an earlier run of this job left, if all of it is whole."""
        stem = f"{PROGRESS}/{set_name}-{fold}"
        try:
            receipt = unseal(self.draft.files.read(f"{stem}.json") or b"", Receipt)
            arrays = ArrayFile(self.draft.root / f"{stem}.bin", receipt.layout)
            predictions = arrays.checksum()
        except (ValueError, FileNotFoundError):
            return None
        files = {name: checksum(self.draft.files.read(name) or b"") for name in receipt.files}
        if (files, predictions) != (receipt.files, receipt.predictions):
            return None
        return Fitted(files, receipt.curve, None, arrays)
