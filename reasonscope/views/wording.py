"""How a sentence writes an interval, a range and a count."""

from collections.abc import Sequence

import pandas as pd

from reasonscope.views.formats import Figure, cell


def estimate(value: float | None, low: float | None, high: float | None, spec: str) -> str:
    """Returns a figure as text, with the ends of its interval in brackets."""
    return "{} [{}, {}]".format(*(cell(x, spec) for x in (value, low, high)))


def figure(
    value: float | None, low: float | None, high: float | None, spec: str, text: str | None = None
) -> Figure:
    """Returns a cell that reads as `estimate`, or as `text`, and keeps its three numbers."""
    numbers = {"": value, " from": low, " to": high}
    return Figure(text or estimate(value, low, high, spec), numbers)


def in_points(value: float, low: float, high: float, spec: str = "+.1f") -> Figure | None:
    """Returns a share and its interval as a cell in percentage points, or None if there is none."""
    return None if pd.isna(value) else figure(100 * value, 100 * low, 100 * high, spec)


def bracketed(table: pd.DataFrame, columns: tuple[str, str, str], spec: str) -> pd.DataFrame:
    """Returns the table with three columns, a figure and its interval, as one column."""
    cells = [figure(value, low, high, spec) for value, low, high in table[list(columns)].to_numpy()]
    return table.assign(**{columns[0]: cells}).drop(columns=list(columns[1:]))


def joined(parts: Sequence[str], word: str = "and") -> str:
    """Returns a list in words, as in "a, b and c"."""
    return f" {word} ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def extent(values: pd.Series, spec: str) -> str:
    """Returns "least to greatest", or one figure if the two read the same."""
    return " to ".join(dict.fromkeys(cell(end, spec) for end in (values.min(), values.max())))


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, in the plural where that is needed."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def clear_moves(low: pd.Series, high: pd.Series, up: str = "rose", down: str = "fell") -> str:
    """Returns counts of the intervals above and below zero, in words, or nothing without any."""
    counts = {up: (low > 0).sum(), down: (high < 0).sum()}
    return " and ".join(f"{count} clearly {way}" for way, count in counts.items() if count)
