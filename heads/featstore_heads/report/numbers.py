"""Figures as a reader sees them."""


def number(value: float | None) -> str:
    """Three decimals, or four significant digits from 10 up."""
    if value is None:
        return "–"
    text = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return (f"{round(value, 3) + 0.0:.3f}" if abs(value) < 10 else text).replace("-", "−")


def quantity(value: float | None) -> str:
    """In the user's own unit, which may be any size."""
    return number(value) if value is None or abs(value) >= 10 else f"{value:.3g}".replace("-", "−")


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p)


def shortened(text: str, most: int) -> str:
    """A name that must fit in a plot. XML has no way to write control characters."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"
