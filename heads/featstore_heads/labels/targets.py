"""Refuses target columns that hold a measurement or survival data, and not classes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore.text import some

MAX_GRADES = 10
"""A column of more different numbers than this is a measurement, unless they number classes."""

_NUMBER = re.compile(r"[<>≤≥=]* ?[+-]?(\d[\d.,]*|\.\d+)(e[+-]?\d+)? ?[%+]?")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ENDPOINTS = {
    *("os", "css", "dss", "dfi", "dfs", "efs", "pfi", "pfs", "rfs", "surv", "survival"),
    *("vital", "alive", "dead", "death", "deceased", "died"),
    *("event", "censor", "censored", "censorship", "progression", "recurrence", "relapse"),
}
_QUALIFIERS = {"status", "indicator", "is", "overall", "disease", "free", "specific", "demographic"}
_TIMES = {"time", "duration", "days", "weeks", "months", "years"}
_FOLLOW_UP = {"follow", "followup", "fu"}


def refuse_measurement(keys: Sequence[str], heading: str, column: str) -> None:
    """`keys` has each slide's label, as `class_key` gives it."""
    counts = Counter(keys)
    numbers = [key for key in counts if _NUMBER.fullmatch(key)]
    # A few words may stand among the numbers, such as "not done".
    if len(numbers) < 0.8 * len(counts) or _are_class_numbers(counts):
        return
    hardly_repeated = len(numbers) > max(MAX_GRADES, len(keys)) / 2
    if len(numbers) > MAX_GRADES or hardly_repeated:
        task = "regression: give --task regression"
        if _is_follow_up(heading):
            task = (
                f"a survival model: give --time {heading!r} and its --event in place of --target. "
                "If every time was observed to its end, --task regression will do too"
            )
        raise TableError(
            f"In {column}, the slides have {len(numbers):,} different numbers ({some(numbers)}). "
            f"Predicting them takes {task}. To train on classes, add a column that names them in "
            "words, such as 'low' and 'high' or 'type 12', and give that to --target."
        )


def refuse_event(labels: Sequence[str], heading: str, header: Iterable[str], column: str) -> None:
    """`labels` are the two classes, and `header` has the headings of the other columns too."""
    words = words_of(heading)
    times = [name for name in header if _is_follow_up(name)]
    if words == {"status"}:  # of anything, unless the time is just as nameless
        times = [name for name in times if words_of(name) <= _TIMES]
    elif not (words & _ENDPOINTS and words <= _ENDPOINTS | _QUALIFIERS):
        return
    if times:
        time = max(times, key=lambda name: len(words_of(name) & words))
        raise SettingsError(
            f"The {column} is an event, and {time!r} is its time. That takes a survival model: "
            f"give --time {time!r} --event {heading!r} in place of --target. As two classes, a "
            "patient who was followed for a week would count like one without an event in ten "
            f"years. To train on {labels[0]!r} and {labels[1]!r} as they are, name the event with "
            "--positive."
        )


def _are_class_numbers(counts: Counter[str]) -> bool:
    """Classes numbered from 0 or 1 without a gap. A count has gaps, or a thin tail."""
    first = 0 if "0" in counts else 1
    gapless = counts.keys() == {str(first + place) for place in range(len(counts))}
    return gapless and (len(counts) <= MAX_GRADES or min(counts.values()) >= 3)


def _is_follow_up(heading: str) -> bool:
    words = words_of(heading)
    return bool(words & _TIMES) and (words <= _TIMES or bool(words & (_ENDPOINTS | _FOLLOW_UP)))


def words_of(heading: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(heading)}
