"""The kinds of target. Everything else in training and scoring is the same for all of them."""

from featstore_heads.tasks.classification import Classification
from featstore_heads.tasks.interface import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification,)}

__all__ = ["TASKS", "Classification", "Task"]
