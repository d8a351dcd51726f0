"""Follow-up times, and event columns as people write them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore.text import some
from featstore_heads.labels.classes import class_key, class_names, positive_keys, refuse_unsure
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
    *("alive or dead tumor free", "lost to follow-up", "lost to follow up"),
}
_DIGITS = {"1": 1, "0": 0}
_ANSWERS = dict.fromkeys(("true", "yes", "y"), 1) | dict.fromkeys(("false", "no", "n"), 0)
# Under such a heading, 1 means an event in some tables, and its absence in others.
_EITHER_WAY = {
    *("censor", "censored", "censoring", "censorship", "cens", "cnsr"),
    *("alive", "living", "survived", "survives", "surviving", "survivor", "vital", "remission"),
}
_CODED = re.compile(r"([01]) ?: ?(.+)")  # as in cBioPortal's 1:DECEASED
_FEW_TIMELESS = 5


def read_survival(rows: LabelRows, trained: Mapping[str, int]) -> Cohort:
    """A slide's `value` is its time and event, and its `label` the event.

    `trained` is what each value of this event column meant when a model was trained on it.
    """
    # Ignoring the event code 2 must not drop the patients who died in their second month.
    codes = {class_key(row.cells[EVENT]) for own in rows.joined.label_rows.values() for row in own}
    of_times = (label for label in rows.source.ignore_labels if class_key(label) not in codes)
    times, left_out = read_numbers(rows.ignoring(of_times), LABEL, "time")
    cells, no_event = rows.cells(EVENT, "event")
    names = class_names(cells.values())
    meanings = _meanings(names, rows, {class_key(name): own for name, own in trained.items()})
    _refuse_one_sided({s: meanings[class_key(cell)] for s, cell in cells.items()}, times, rows)
    negative = {slide: f"time is negative ({time:g})" for slide, time in times.items() if time < 0}
    left_out = no_event | negative | left_out
    events = {s: meanings[class_key(cell)] for s, cell in cells.items() if s not in left_out}
    values = {slide: (times[slide], float(event)) for slide, event in events.items()}
    members = {name: meanings[key] for key, name in names.items()}
    return rows.cohort(["censored", "event"], events, left_out, values, members)


def _refuse_one_sided(events: Mapping[str, int], timed: Collection[str], rows: LabelRows) -> None:
    """As with the GDC's `days_to_death`. Without the others, survival would be far off."""
    totals = Counter(events.values())
    lacking = Counter(event for slide, event in events.items() if slide not in timed)
    for event, kind in enumerate(("censored slides", "slides with an event")):
        most = lacking[event] >= _FEW_TIMELESS and lacking[event] > totals[event] / 2
        if most and lacking[1 - event] < totals[1 - event] / 4:
            raise TableError(
                f"In {rows.column(LABEL)}, {lacking[event]:,} of the {totals[event]:,} {kind} have "
                "no time, so the rest would give a false picture. Give --time a column with the "
                "time of the event for those who had it, and of the last follow-up for the others."
            )


def _meanings(names: dict[str, str], rows: LabelRows, trained: dict[str, int]) -> dict[str, int]:
    """1 for each value that is an event, and 0 for each that is censored."""
    column = rows.column(EVENT)
    if rows.source.positive:
        events = positive_keys(names, rows.source.positive, column, may_be_all=True)
        refuse_unsure(names, events, column, "censored")
        return {key: int(key in events) for key in names}
    if {trained.get(key) for key in names} == {0, 1}:
        return {key: trained[key] for key in names}
    flags = _flags(rows.heading(EVENT))
    found = {key: _meaning(key, flags) for key in names}
    if any(own is None or own != trained.get(key, own) for key, own in found.items()):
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


def _flags(heading: str) -> dict[str, int]:
    """Those of 0, 1, no and yes whose meaning is plain under this heading."""
    words = words_of(heading)
    free_of = "free" in words and not heading.lower().endswith("event")
    if words & _EITHER_WAY or free_of or words == {"survival"}:
        return {}
    # "Overall survival: yes" may well mean that the patient lives.
    may_live = words & {"survival", "surv"} and not words & _EVENTS
    return _DIGITS if may_live else _DIGITS | _ANSWERS
