"""Who trains, validates and tests in each fold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from featstore.errors import FeatstoreError, SettingsError
from featstore.identity.groups import connected
from featstore.text import some
from featstore_heads.data.study import Subject
from featstore_heads.settings import Settings, SplitBy

_ATTEMPTS = 50
_VALIDATION_SHARE = 4  # one patient in this many validates, when the folds are sites
_UNITS = {"patient": "patients", "slide": "slides", "site": "sites"}


class FoldError(FeatstoreError):
    """The cohort cannot be split as asked."""


@dataclass(frozen=True, eq=False)
class Fold:
    """One fit per scale. The masks have one entry per subject; numbers count from 1."""

    repeat: int
    number: int
    test: np.ndarray
    validation: np.ndarray

    @property
    def train(self) -> np.ndarray:
        return ~(self.test | self.validation)

    @property
    def name(self) -> str:
        return f"r{self.repeat}f{self.number}"


def groups_of(subjects: Sequence[Subject], split_by: SplitBy) -> np.ndarray:
    """A number per subject, shared by those that no split may part.

    Copies of one slide always stay together. The numbers follow the patients' ids, not the slides'.
    """
    names = [s.identity.original if split_by == "slide" else s.cluster for s in subjects]
    if split_by == "site":
        linked = connected([subject.cluster, ("site", subject.site)] for subject in subjects)
        first: dict[int, str] = {}
        for name, group in sorted(zip(names, linked, strict=True)):
            first.setdefault(group, name)
        names = [first[group] for group in linked]
    return np.unique(names, return_inverse=True)[1]


def require_ids(subjects: Sequence[Subject], split_by: SplitBy) -> None:
    """Refuse a split by patient or site when some are unknown."""
    if split_by == "patient" and (unknown := [s.id for s in subjects if not s.patient]):
        which = "any slide" if len(unknown) == len(subjects) else some(unknown)
        raise FoldError(
            f"No patient is known for {which}, and one patient's slides must stay in one fold. "
            "Give the table a patient column (--patient-column), or a --slide-table. If every "
            "slide is from a different patient, give --split-by slide."
        )
    if split_by == "site" and (unknown := [s.id for s in subjects if not s.site]):
        which = "any slide" if len(unknown) == len(subjects) else some(unknown)
        raise FoldError(
            f"No site is known for {which}. Name the table's column of sites with --site-column, "
            "and fill it in for every labelled slide."
        )


def make_folds(subjects: Sequence[Subject], classes: Sequence[str], ask: Settings) -> list[Fold]:
    """Folds whose training, validation and test slides each have every class, or a refusal."""
    if ask.folds < 3 and ask.split_by != "site":
        raise SettingsError("--folds must be at least 3: one tests, one validates, the rest train.")
    require_ids(subjects, ask.split_by)
    groups = groups_of(subjects, ask.split_by)
    members = _members(subjects, groups, len(classes), by_slide=ask.split_by == "slide")
    having = (members > 0).sum(axis=0)
    if having.min() < (2 if ask.split_by == "site" else ask.folds):
        if ask.split_by == "site":
            refuse_linked_origins(subjects)
        raise _too_few(classes[having.argmin()], int(having.min()), ask)

    folds = []
    for repeat in range(1, ask.repeats + 1):
        rng = np.random.default_rng([ask.seed, repeat])
        for attempt in range(_ATTEMPTS):
            if ask.split_by == "site":
                # Fewer folds are better than none, when the sites' classes do not spread further.
                wanted = max(2, min(ask.folds, having.min()) - attempt // 10)
                made = _site_folds(subjects, deal(members, wanted, rng)[groups], repeat, rng)
            else:
                made = rotate(deal(members, ask.folds, rng)[groups], repeat)
            if not (problem := missing_class(subjects, classes, made)):
                break
        else:
            raise FoldError(
                f"Found no split by {ask.split_by} with every class in every fold: {problem}. "
                "Use fewer --folds, another --split-by, or leave a class out with --ignore-label."
            )
        folds += made
    return folds


def refuse_linked_origins(subjects: Sequence[Subject]) -> None:
    origins = defaultdict(set)
    for subject in subjects:
        origins[subject.cluster].add(subject.origin)
    if linked := [subject.id for subject in subjects if len(origins[subject.cluster]) > 1]:
        raise FoldError(
            f"The sites cannot be held out, since {len(linked):,} slides ({some(linked, 4)}) share "
            "a patient id with another origin, or are copies. If those ids mean other people "
            "there, give --independent. Otherwise use --split-by patient."
        )


def _too_few(name: str, number: int, ask: Settings) -> FoldError:
    if ask.split_by == "site":
        needed, advice = "a split by site needs it at 2", "Use --split-by patient, or add sites"
    else:
        needed = f"each of {ask.folds} folds needs one"
        advice = f"Use --folds {number}" if number >= 3 else "Add labelled slides (3 at least)"
    return FoldError(
        f"Class {name!r} is in only {number} of the {_UNITS[ask.split_by]}, and {needed}. "
        f"{advice}, or leave the class out with --ignore-label."
    )


def _members(
    subjects: Sequence[Subject], groups: np.ndarray, classes: int, *, by_slide: bool = False
) -> np.ndarray:
    """(G, K): how many patients of each class each group has."""
    found = np.zeros((groups.max() + 1, classes), int)
    pairs = zip(groups, subjects, strict=True)
    for group, label, _ in {(g, s.label, s.id if by_slide else s.person) for g, s in pairs}:
        found[group, label] += 1
    return found


def deal(members: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold per group. Rare classes go first, each to the fold that has the least of it."""
    dealt = np.full(len(members), -1)
    loads = np.zeros((folds, members.shape[1]), int)
    for label in np.argsort((members > 0).sum(axis=0), kind="stable"):
        waiting = rng.permutation(np.flatnonzero((dealt < 0) & (members[:, label] > 0)))
        for group in waiting[np.argsort(-members[waiting, label], kind="stable")]:
            dealt[group] = np.lexsort((rng.random(folds), loads.sum(axis=1), loads[:, label]))[0]
            loads[dealt[group]] += members[group]
    return dealt


def rotate(dealt: np.ndarray, repeat: int) -> list[Fold]:
    """Each fold is tested once, with the next one for validation."""
    values = np.unique(dealt)
    pairs = zip(count(1), values, np.roll(values, -1))
    return [Fold(repeat, number, dealt == test, dealt == then) for number, test, then in pairs]


def _site_folds(
    subjects: Sequence[Subject], dealt: np.ndarray, repeat: int, rng: np.random.Generator
) -> list[Fold]:
    """With fewer than five folds, a whole fold cannot be spared, so some patients validate."""
    if len(np.unique(dealt)) >= 5:
        return rotate(dealt, repeat)
    people = groups_of(subjects, "patient")
    members = _members(subjects, people, max(subject.label for subject in subjects) + 1)
    spared = np.zeros(len(subjects), bool)
    for value in np.unique(dealt):
        here = np.isin(np.arange(len(members)), people[dealt == value])
        spared |= deal(members * here[:, None], _VALIDATION_SHARE, rng)[people] == 0
    return [
        Fold(repeat, number, dealt == value, spared & (dealt != value))
        for number, value in enumerate(np.unique(dealt), start=1)
    ]


def missing_class(
    subjects: Sequence[Subject], classes: Sequence[str], folds: Sequence[Fold]
) -> str | None:
    """Says where a class is absent, if it is anywhere."""
    labels = np.array([subject.label for subject in subjects])
    for fold in folds:
        roles = {"test": fold.test, "validation": fold.validation, "training": fold.train}
        for role, mask in roles.items():
            if absent := set(range(len(classes))) - set(labels[mask]):
                return f"fold {fold.number} has no {role} slide of class {classes[min(absent)]!r}"
    return None


def parts_of(folds: Sequence[Fold]) -> list[np.ndarray]:
    """The subjects, in sets that have one role in each of the folds."""
    roles = np.stack([fold.test + 2 * fold.validation for fold in folds], axis=1)
    parts = defaultdict(list)
    for subject, role in enumerate(roles):
        parts[role.tobytes()].append(subject)
    return [np.array(parts[role]) for role in sorted(parts)]
