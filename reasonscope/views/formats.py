"""Tables as people read them, and as CSV and LaTeX in which text stays text."""

import csv
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

Formats = Mapping[str, str]  # column -> format spec, such as ".1%"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_LATEX = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {char: "{" + char + "}" for char in "[*"}  # after \\ they would be its arguments
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
        "–": "--",
        "±": r"$\pm$",
        "×": r"$\times$",
    }
)


def heading(column: str) -> str:
    """A column's name as a reader should see it."""
    words = column.replace("_", " ")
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

    safe = data.map(inert).rename(columns=inert)
    # The byte-order mark makes Excel read UTF-8; the quotes stop it splitting at semicolons.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode("utf-8-sig")


def to_latex(data: pd.DataFrame, formats: Formats | None = None) -> str:
    """A booktabs `tabular`, with the values as the page shows them."""

    def line(row: list[str]) -> str:
        return " & ".join(" ".join(text.split()).translate(_LATEX) for text in row) + r" \\"

    align = "".join("r" if is_numeric(column) else "l" for _, column in data.items())
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{align}}}",
            r"\toprule",
            line([heading(column) for column in data.columns]),
            r"\midrule",
            *map(line, cells(data, formats)),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )
