"""How a sentence writes an interval, a range and a count."""

import pandas as pd

from reasonscope.views.formats import cell


def estimate(value: float | None, low: float | None, high: float | None, spec: str) -> str:
    return "{} [{}, {}]".format(*(cell(x, spec) for x in (value, low, high)))


def extent(values: pd.Series, spec: str) -> str:
    """From the least to the greatest, or one figure if they read the same."""
    return " to ".join(dict.fromkeys(cell(end, spec) for end in (values.min(), values.max())))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def clear_moves(low: pd.Series, high: pd.Series, up: str = "rose", down: str = "fell") -> str:
    """Counts the changes whose intervals leave out zero. Empty if there is none."""
    counts = {up: (low > 0).sum(), down: (high < 0).sum()}
    return " and ".join(f"{count} clearly {way}" for way, count in counts.items() if count)
