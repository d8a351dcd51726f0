"""Follow-up times, and event columns as people write them."""

import re

from featstore.errors import SettingsError
from featstore.text import some
from featstore_heads.labels.classes import class_key, class_names, positive_keys
from featstore_heads.labels.cohort import Cohort
from featstore_heads.labels.numbers import read_numbers
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import EVENT, LABEL
from featstore_heads.labels.targets import words_of

_EVENTS = {
    *("dead", "death", "deceased", "died", "expired", "event", "dead with tumor"),
    *("progressed", "progression", "recurred", "recurrence", "relapse", "relapsed"),
    "recurred/progressed",
}
_CENSORED = {
    *("alive", "living", "censored", "no event", "no progression", "no recurrence", "no relapse"),
    *("diseasefree", "disease free", "disease-free", "progressionfree", "progression free"),
    "alive or dead tumor free",
}
_FLAGS = dict.fromkeys(("1", "true", "yes", "y"), 1) | dict.fromkeys(("0", "false", "no", "n"), 0)
# Under such a heading, 1 means an event in some tables, and its absence in others.
_EITHER_WAY = {
    *("censor", "censored", "censoring", "censorship", "cens", "cnsr"),
    *("alive", "living", "survived", "survivor", "vital"),
}
_CODED = re.compile(r"([01]) ?: ?(.+)")  # as in cBioPortal's 1:DECEASED


def read_survival(rows: LabelRows) -> Cohort:
    """A slide's `value` is its time and event, and its `label` the event."""
    times, left_out = read_numbers(rows, LABEL, "time")
    cells, no_event = rows.cells(EVENT, "event")
    names = class_names(cells.values())
    meanings = _meanings(names, rows)
    negative = {slide: f"time is negative ({time:g})" for slide, time in times.items() if time < 0}
    left_out = no_event | negative | left_out
    events = {s: meanings[class_key(cell)] for s, cell in cells.items() if s not in left_out}
    values = {slide: (times[slide], float(event)) for slide, event in events.items()}
    members = {name: meanings[key] for key, name in names.items()}
    return rows.cohort(["censored", "event"], events, left_out, values, members)


def _meanings(names: dict[str, str], rows: LabelRows) -> dict[str, int]:
    """1 for each value that is an event, and 0 for each that is censored."""
    column = rows.column(EVENT)
    if rows.source.positive:
        events = positive_keys(names, rows.source.positive, column, may_be_all=True)
        return {key: int(key in events) for key in names}
    flags = {} if _may_be_reversed(rows.heading(EVENT)) else _FLAGS
    found = {key: _meaning(key, flags) for key in names}
    if None in found.values():
        raise SettingsError(
            f"The {column} has {some(map(repr, names.values()), 12)}. Which of them means that "
            "the event happened? Name it with --positive, which may be repeated. The others then "
            "count as censored."
        )
    return {key: meaning or 0 for key, meaning in found.items()}


def _meaning(key: str, flags: dict[str, int]) -> int | None:
    if coded := _CODED.fullmatch(key):
        worded = _meaning(coded[2], {})
        return flags.get(coded[1]) if worded is None else worded
    return 1 if key in _EVENTS else 0 if key in _CENSORED else flags.get(key)


def _may_be_reversed(heading: str) -> bool:
    words = words_of(heading)
    free_of = "free" in words and not heading.lower().endswith("event")
    return bool(words & _EITHER_WAY) or free_of or words == {"survival"}
