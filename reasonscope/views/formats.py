"""Tables as people read them, and as CSV and LaTeX in which text stays text."""

import csv
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd

Formats = Mapping[str, str]  # column -> format spec, such as ".1%"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_PADDED = 40  # characters; one long cell does not widen every row of a text table
_NARROW = 12  # characters in a line of a narrow table's cell, unless one word is longer
_FIT = r"""% Needs \usepackage{booktabs,graphicx}.
\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\small\setlength{\tabcolsep}{3pt}%
"""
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

    safe = data.map(inert).rename(columns=inert)
    # The byte-order mark makes Excel read UTF-8; the quotes stop it splitting at semicolons.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode("utf-8-sig")


def to_text(data: pd.DataFrame, formats: Formats | None = None) -> str:
    """Returns a table in aligned columns, which is Markdown too."""
    rows = [[heading(column) for column in data.columns], *cells(data, formats)]
    rows = [[" ".join(text.split()).replace("|", r"\|") for text in row] for row in rows]
    widths = [min(_PADDED, max(map(len, column))) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    pads = [str.rjust if is_numeric(column) else str.ljust for _, column in data.items()]
    padded = (zip(pads, row, widths, strict=True) for row in rows)
    return "\n".join(f"| {' | '.join(pad(text, n) for pad, text, n in row)} |" for row in padded)


def to_latex(data: pd.DataFrame, formats: Formats | None = None, narrow: bool = False) -> str:
    """A booktabs `tabular`, with the values as the page shows them.

    If `narrow`, long cells take several lines, and a table that is still too wide is scaled down.
    """
    align = "".join("r" if is_numeric(column) else "l" for _, column in data.items())

    def entry(text: str, side: str) -> str:
        whole = " ".join(text.split())
        lines = [line.translate(_LATEX) for line in (_wrapped(whole) if narrow else [whole])]
        stacked = r"\\".join(lines)
        if len(lines) > 1:
            return rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}"
        return stacked

    def line(row: list[str]) -> str:
        return " & ".join(map(entry, row, align)) + r" \\"

    table = "\n".join(
        [
            rf"\begin{{tabular}}{{{align}}}",
            r"\toprule",
            line([heading(column) for column in data.columns]),
            r"\midrule",
            *map(line, cells(data, formats)),
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )
    return f"{_FIT}{table}}}\n" if narrow else f"{table}\n"


def _wrapped(text: str) -> list[str]:
    """Returns a cell's lines. An interval stays whole, under its figure."""
    words, bracket, interval = text.partition(" [")
    lines = textwrap.wrap(words, _NARROW, break_long_words=False)
    return [*lines, f"[{interval}"] if bracket else lines
