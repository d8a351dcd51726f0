"""Folds as a table, so that another run can use the same ones."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from featstore.tables.columns import SLIDE_COLUMNS, read_table
from featstore.tables.slide_ids import SlideNames
from featstore.text import some
from featstore_heads import tables
from featstore_heads.data.folds import (
    Fold,
    FoldError,
    groups_of,
    require_ids,
    rotate,
)
from featstore_heads.data.study import Subject
from featstore_heads.settings import PathLike, Settings, SplitBy
from featstore_heads.tasks import Task

FOLDS = "folds.csv"


def fold_rows(subjects: Sequence[Subject], folds: Sequence[Fold]) -> list[tables.Row]:
    """A row per repeat and slide: the fold that tests it, and the folds that it validates."""
    rows = []
    for repeat in sorted({fold.repeat for fold in folds}):
        own = [fold for fold in folds if fold.repeat == repeat]
        for index, subject in enumerate(subjects):
            tested = next(fold.number for fold in own if fold.test[index])
            validates = " ".join(str(fold.number) for fold in own if fold.validation[index])
            rows.append(
                {"slide": subject.id, "repeat": repeat, "fold": tested, "validates": validates}
            )
    return rows


def plan_folds(
    task: Task, subjects: Sequence[Subject], ask: Settings, table: PathLike | None
) -> list[Fold]:
    """Those in the table or model, if one is given, and otherwise new ones."""
    if table is None:
        return task.make_folds(subjects, ask)
    return read_folds(Path(table).expanduser(), subjects, task, ask.split_by)


def read_folds(
    path: Path, subjects: Sequence[Subject], task: Task, split_by: SplitBy
) -> list[Fold]:
    """The folds in a table or a model, refused if they leak or lack a class."""
    require_ids(subjects, split_by)
    path = path / FOLDS if path.is_dir() else path
    roles = {"fold": ["fold"], "slide": SLIDE_COLUMNS, "repeat": ["repeat"]}
    table = read_table(path, roles | {"validates": ["validates"]})
    for role in ("slide", "fold"):
        if role not in table.columns:
            raise table.no_column(roles[role], f"Give --folds-from a model's {FOLDS}.")

    names = SlideNames(subject.id for subject in subjects)
    repeats: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for row in table.rows:
        found = names.find(row.cells["slide"])
        if len(found) == 1 and row.cells["fold"]:
            first = repeats[row.cells["repeat"]].setdefault(found[0], row.cells)
            if first["fold"] != row.cells["fold"]:
                raise FoldError(f"{row} puts {found[0]} in a second fold. Delete one of its rows.")

    folds = []
    for repeat, cells in enumerate(repeats.values() or [{}], start=1):
        if absent := [subject.id for subject in subjects if subject.id not in cells]:
            raise FoldError(
                f"{path} gives no fold for {some(absent)}. Add rows for them, or leave out "
                "--folds-from to make new folds."
            )
        folds += _repeat(repeat, [cells[subject.id] for subject in subjects])
    problem = _leak(subjects, folds, split_by) or task.fold_problem(subjects, folds)
    if problem:
        raise FoldError(
            f"The folds in {path} cannot be used: {problem}. Correct the table or --split-by, or "
            "leave out --folds-from to make new folds."
        )
    return folds


def _repeat(repeat: int, rows: list[dict[str, str]]) -> list[Fold]:
    names = sorted({row["fold"] for row in rows}, key=lambda name: (len(name), name))
    dealt = np.array([names.index(row["fold"]) for row in rows])
    if not any(row["validates"] for row in rows):
        return rotate(dealt, repeat)
    folds = []
    for index, name in enumerate(names):
        validation = np.array([name in row["validates"].split() for row in rows])
        folds.append(Fold(repeat, index + 1, dealt == index, validation & (dealt != index)))
    return folds


def _leak(subjects: Sequence[Subject], folds: Sequence[Fold], split_by: SplitBy) -> str | None:
    tested = groups_of(subjects, split_by)
    validated = groups_of(subjects, "patient") if split_by == "site" else tested
    for fold in folds:
        for groups, mask in ((tested, fold.test), (validated, fold.validation)):
            if len(parted := np.intersect1d(groups[mask], groups[~mask])):
                slides = some(s.id for s in compress(subjects, groups == parted[0]))
                return f"they part slides of one {split_by} ({slides})"
    return None
