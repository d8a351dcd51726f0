"""Cells that stand for no value."""

from featstore.text import normalise

# How spreadsheets, R, pandas and the TCGA exports write a missing value. "None" and "-" are not
# here: they are grades and test results.
_MISSING = {
    *("", "na", "n/a", "n.a", "<na>", "nan", "null", "?", "--", "missing", "unknown"),
    *("not available", "not applicable", "not evaluated", "not reported"),
    *("#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
}


def is_missing(cell: str) -> bool:
    return normalise(cell).removesuffix(".").strip("[]") in _MISSING
