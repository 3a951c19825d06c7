"""Tables as people read them, and as CSV in which text stays text."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

Formats = Mapping[str, str]  # column -> format spec, such as ".1%"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_PADDED = 40  # characters; one long cell does not widen every row of a text table


@dataclass(frozen=True)
class Figure:
    """A cell that people read as text, such as a change with its interval, and CSV as numbers."""

    text: str
    numbers: Mapping[str, Any]  # by what each adds to the column's name in a CSV file

    def __str__(self) -> str:
        return self.text


def heading(column: str) -> str:
    """A column's name as a reader should see it."""
    words = column if " " in column else column.replace("_", " ")  # a phrase may hold a name
    return words[0].upper() + words[1:] if re.match(r"\w\w", words) else words  # "p" stays small


def cell(value: Any, spec: str | None = None) -> str:
    """One value as text: a dash for a missing one, real minus signs, and no sign on zero."""
    if isinstance(value, str):
        return value
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.api.types.is_number(value):
        default = ".3f" if pd.api.types.is_float(value) else ""
        text = format(value, spec or default)
        return text.replace("-", "−") if re.search("[1-9]|inf", text) else text.lstrip("+-")
    return str(value)


def cells(data: pd.DataFrame, formats: Formats | None = None) -> list[list[str]]:
    """Returns each row of a table as texts, in the formats given by column."""
    specs = [(formats or {}).get(column) for column in data.columns]
    return [list(map(cell, row, specs)) for row in data.itertuples(index=False)]


def is_numeric(column: pd.Series) -> bool:
    """Returns whether a column holds numbers, which are aligned to the right."""
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def to_csv(data: pd.DataFrame) -> bytes:
    """Returns CSV in full precision. Text that would run as a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value

    columns = [_as_numbers(column) for _, column in data.items()]
    safe = pd.concat(columns or [data], axis=1).map(inert).rename(columns=inert)
    # The byte-order mark makes Excel read UTF-8; the quotes stop it splitting at semicolons.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode("utf-8-sig")


def _as_numbers(column: pd.Series) -> pd.DataFrame:
    """Returns a column of `Figure`s as one for each of their numbers, and any other as it is."""
    if not any(isinstance(value, Figure) for value in column):
        return column.to_frame()
    rows = [value.numbers if isinstance(value, Figure) else {"": value} for value in column]
    name = re.sub(r" [\[(][^\[(]*95% interval[\])]$", "", str(column.name))
    return pd.DataFrame(rows, index=column.index).add_prefix(name)


def to_text(data: pd.DataFrame, formats: Formats | None = None) -> str:
    """Returns a table in aligned columns, which is Markdown too."""
    rows = [[heading(column) for column in data.columns], *cells(data, formats)]
    rows = [[" ".join(text.split()).replace("|", r"\|") for text in row] for row in rows]
    widths = [min(_PADDED, max(map(len, column))) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    pads = [str.rjust if is_numeric(column) else str.ljust for _, column in data.items()]
    padded = (zip(pads, row, widths, strict=True) for row in rows)
    return "\n".join(f"| {' | '.join(pad(text, n) for pad, text, n in row)} |" for row in padded)
