"""Text as people type it, and as messages give it."""

import re
import unicodedata
from collections.abc import Iterable

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")  # they come with pasted text
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

Names = str | Iterable[str]


def listed(names: Names) -> list[str]:
    """From a list, or from text with commas."""
    parts = (part.strip() for part in names.split(",")) if isinstance(names, str) else names
    return list(dict.fromkeys(filter(None, parts)))


def normalise(text: str) -> str:
    """Text without what people do not mean: letter case, extra spaces, how letters are encoded."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    return " ".join(text.split()).casefold()


def printable(text: str) -> str:
    """Text for a terminal or a page. Control characters but tabs and newlines show as escapes."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items for a message, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


def capitalised(text: str) -> str:
    """For the start of a sentence. `str.capitalize` would turn AUC into Auc."""
    return text[:1].upper() + text[1:]
