"""Which cells are labels, which classes they make, and which class is the positive one."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore.tables.csv_files import unescape
from featstore.tables.missing import is_missing
from featstore.text import normalise, some

MAX_CLASSES = 100

# Labels that say the answer is not known. They are classes, but never part of "the rest".
_UNSURE = re.compile(
    r"equivocal|indetermin|undetermin|inconclusive|uncertain|unclear|ambiguous|borderline|pending"
    r"|discrepan|fail|insufficient|inadequate|invalid|untested|unclassif|^n/?d$|^tbd$|\?"
    r"|^not[ _](done|tested|performed|assess|determined|known|evaluable)"
)
_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"))
# pandas writes 1.0 in a column that has gaps, and NumPy writes 1.000e+00.
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0+|(?:[.,]0+)?[eE]\+?0+)")


@lru_cache(maxsize=2**14)
def class_key(label: str) -> str:
    """The form in which labels are compared. It is empty for a missing label."""
    key = _plain(normalise(unescape(label))).removesuffix(".")
    return "" if is_missing(key) else key


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """Each class's key with its commonest spelling, in natural order: 2 comes before 10."""
    counts = Counter(map(_plain, labels))
    names: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        names.setdefault(class_key(label), label)
    order = sorted(names, key=lambda key: (re.sub(r"\d+", lambda n: n[0].zfill(20), key), key))
    return {key: names[key] for key in order}


def order_classes(names: dict[str, str], positive: Sequence[str], column: str) -> dict[str, str]:
    """`names` in the order of a model's outputs: of two classes, the positive one is last."""
    listed = some(map(repr, names.values()), 12)
    if len(names) < 2:
        raise TableError(
            f"In {column}, every matched slide has the label {listed}. "
            "Training needs two classes or more: check --target and --ignore-label."
        )
    if len(names) > MAX_CLASSES:
        raise TableError(
            f"In {column}, the slides have {len(names):,} different labels ({listed}), and the "
            f"limit is {MAX_CLASSES}. Give --target a column of classes, not of ids or measures."
        )
    if len(names) > 2:
        return names
    last = min(positive_keys(names, positive, column)) if positive else usual_positive(names)
    if last is None:
        raise SettingsError(
            f"The classes in {column} are {listed}. Say which is the positive one with --positive."
        )
    return {key: names[key] for key in sorted(names, key=lambda key: key == last)}


def named_keys(names: Collection[str], positive: Iterable[str]) -> list[str]:
    """The keys that `--positive` names. A value is a list only if it is no label itself."""
    keys: list[str] = []
    for text in positive:
        keys += map(class_key, [text] if class_key(text) in names else text.split(","))
    return keys


def positive_keys(
    names: dict[str, str], positive: Sequence[str], column: str, *, may_be_all: bool = False
) -> set[str]:
    keys, listed = set(named_keys(names, positive)), some(map(repr, names.values()), 12)
    if wrong := [text for text in positive if set(named_keys(names, [text])) - names.keys()]:
        raise SettingsError(f"--positive {wrong[0]!r} is not a label in {column}: {listed}.")
    if keys == names.keys() and not may_be_all:
        raise SettingsError(f"--positive names every label in {column}: {listed}. Leave one out.")
    return keys


def refuse_unsure(names: dict[str, str], keys: set[str], column: str, rest: str) -> None:
    """`rest` is what the labels outside the positive `keys` would be taken for."""
    if unsure := [name for key, name in names.items() if key not in keys and _UNSURE.search(key)]:
        raise SettingsError(
            f"In {column}, --positive would count {some(map(repr, unsure))} as {rest}. "
            f"Leave those slides out with --ignore-label, or relabel them if they are {rest}."
        )


def against_the_rest(
    names: dict[str, str], keys: set[str], column: str
) -> tuple[list[str], dict[str, int]]:
    """The names of two classes, and each label's place among them."""
    refuse_unsure(names, keys, column, "negative")
    members = {name: int(key in keys) for key, name in names.items()}
    rest, chosen = ([name for name, side in members.items() if side == own] for own in (0, 1))
    positive = " or ".join(chosen)
    others = f"not {positive}" if len(chosen) == 1 else f"neither {' nor '.join(chosen)}"
    return [rest[0] if len(rest) == 1 else others, positive], members


def model_classes(
    names: dict[str, str],
    classes: Sequence[str],
    members: Mapping[str, int],
    positive: Sequence[str],
    column: str,
) -> dict[str, int]:
    """Each label's place among a trained model's classes. Labels that it lacks are absent."""
    places = {class_key(name): place for place, name in enumerate(classes)}
    places |= {class_key(name): place for name, place in members.items()}
    if len(classes) == 2:
        chosen = set(named_keys({*names, *places}, positive))
        if any(places.get(key) == 0 for key in chosen):
            raise SettingsError(
                f"The model's positive class is {classes[1]!r}, not {some(map(repr, positive))}. "
                "Drop --positive."
            )
        # Another lab's words for the same two classes. "Yes" alone does not say yes to what.
        if not positive and usual_positive(places) == class_key(classes[1]):
            chosen = {usual_positive(names) or ""} if names.keys().isdisjoint(places) else set()
        # With --positive, some of the labels may also be the model's own, in the same place.
        agreed = all(places.get(key, key in chosen) == (key in chosen) for key in names)
        # A third label beside the model's own two is not taken for one of them.
        clear = len(names) == 2 or members or names.keys().isdisjoint(places)
        if chosen and chosen < names.keys() and agreed and clear:
            return {key: int(key in chosen) for key in names}
    if names.keys().isdisjoint(places):
        advice = "name its positive label with --positive" if len(classes) == 2 else "rename them"
        raise TableError(
            f"The model's classes are {some(map(repr, classes), 12)}, but the labels in {column} "
            f"are {some(map(repr, names.values()), 12)}. Check --target, or {advice}."
        )
    return places


def _plain(label: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(label.strip())
    return whole[1] if whole else " ".join(label.split())


def usual_positive(keys: Collection[str]) -> str | None:
    """Of a pair such as no and yes."""
    return next((pair[1] for pair in _PAIRS if set(pair) == set(keys)), None)
