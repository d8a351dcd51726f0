"""The kinds of target. Everything else in training and scoring is the same for all of them."""

from collections.abc import Sequence

from featstore.errors import SettingsError
from featstore_heads.tasks.classification import Classification
from featstore_heads.tasks.interface import Task
from featstore_heads.tasks.regression import Regression
from featstore_heads.tasks.survival import Survival

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression, Survival)}

__all__ = ["TASKS", "Classification", "Regression", "Survival", "Task", "choose_task"]


def choose_task(
    name: str | None, targets: Sequence[str], time: str | None, event: str | None
) -> Task:
    """From the options of `train`. Of several targets, it is the task of the first."""
    if name is not None and name not in TASKS:
        raise SettingsError(f"There is no task {name!r}. Give --task one of {', '.join(TASKS)}.")
    if time is None and event is None and name != Survival.name:
        if not targets:
            raise SettingsError(
                "Name the column to predict with --target, or for survival with --time and --event."
            )
        return TASKS[name or Classification.name](targets[0])
    if not time or not event:
        raise SettingsError("Survival needs two columns. Give both --time and --event.")
    if targets or name not in (None, Survival.name):
        raise SettingsError("--time and --event are the target. Leave out --target and --task.")
    if time == event:
        raise SettingsError("--time and --event are one column. Give each its own.")
    return Survival(time)
