"""Which cells are labels, which classes they make, and which class is the positive one."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from featstore.errors import SettingsError
from featstore.tables.columns import TableError
from featstore.tables.csv_files import unescape
from featstore.tables.missing import is_missing
from featstore.text import normalise, some

MAX_CLASSES = 100

_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"))
# pandas writes 1.0 in a column that has gaps, and NumPy writes 1.000e+00.
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0+|(?:[.,]0+)?[eE]\+?0+)")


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


def order_classes(names: dict[str, str], positive: str | None, column: str) -> dict[str, str]:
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
    if positive is not None and class_key(positive) not in names:
        raise SettingsError(f"--positive {positive!r} is not a label in {column}: {listed}.")
    if len(names) > 2:
        if positive is not None:
            raise SettingsError(
                f"--positive picks one of two classes, but {column} has {len(names)}: {listed}. "
                "Leave classes out with --ignore-label, or drop --positive to train on them all."
            )
        return names
    last = _positive_key(names, positive)
    if last is None:
        raise SettingsError(
            f"The classes in {column} are {listed}. Say which is the positive one with --positive."
        )
    return {key: names[key] for key in sorted(names, key=lambda key: key == last)}


def model_classes(
    names: dict[str, str], classes: Sequence[str], positive: str | None, column: str
) -> dict[str, int]:
    """Each label's place among a trained model's classes. Labels that it lacks are absent."""
    places = {class_key(name): place for place, name in enumerate(classes)}
    if len(classes) == 2:
        last = _positive_key(names, positive)
        if positive is not None and places.get(class_key(positive)) == 0:
            raise SettingsError(
                f"The model's positive class is {classes[1]!r}, not {positive!r}. Drop --positive."
            )
        # Another lab's words for the same two classes. "Yes" alone does not say yes to what.
        told = positive is not None or _positive_key(places, None) == class_key(classes[1])
        # With --positive, one of the two may also be the model's own word, in the same place.
        agreed = all(places.get(key, key == last) == (key == last) for key in names)
        renamed = agreed if positive is not None else names.keys().isdisjoint(places)
        if told and len(names) == 2 and last in names and renamed:
            return {key: int(key == last) for key in names}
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


def _positive_key(keys: Collection[str], positive: str | None) -> str | None:
    if positive is not None:
        return class_key(positive)
    return next((pair[1] for pair in _PAIRS if set(pair) == set(keys)), None)
