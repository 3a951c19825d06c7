"""A table as LaTeX that needs no package, fits the text of an `article`, and runs no command.

TeX wraps no cell of a `tabular` and breaks none across pages, so both are done here, from the
widths of Computer Modern's letters.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate

import pandas as pd

from reasonscope.views.formats import Formats, cells, heading, is_numeric

_WIDTH, _LINES = 343, 44  # of an article's text, in points; and the lines that a page surely holds
_GAP = 6  # points between columns, in small type
_EM = {8: 8.5, 7: 8.0}  # by size in points; small type is drawn wider than it is high
_LONGEST_WORD = 9  # ems; a longer one is broken
_LONGEST_CELL = 300  # characters, which fit a page in the narrowest column
_MAY_BREAK = "\u00ad"  # a soft hyphen
_WIDTHS = {  # in ems, rounded up; any other character counts as wide
    char: width
    for width, chars in {
        0.28: "il.,:;!'[]|‘’′`",
        0.34: " jf-" + _MAY_BREAK,
        0.4: "rstI()_",
        0.45: "cez",
        0.5: "ago0123456789/*$–“”\\{}?^~",
        0.56: 'bdhknpquvxyJS"',
        0.8: "wABCDEFGHKLNOPQRTUVXYZ+−=<>&±×@",
        0.84: "m%#",
    }.items()
    for char in chars
}
_WIDE = 1.05
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_SYMBOLS = {
    **{char: "\\" + char for char in "#%&_"},
    **{char: "{" + char + "}" for char in "[*"},  # after \\ they would be its arguments
    **{char: f"${char}$" for char in "<>|"},
    **{chr(ord("α") + n): f"$\\{name}$" for n, name in enumerate(_GREEK.split())},
    **dict(zip("‘’“”–—", ["{`}", "{'}", "{``}", "{''}", "{--}", "{---}"], strict=True)),
    **{"π": r"$\pi$", "ρ": r"$\rho$", "σ": r"$\sigma$", "τ": r"$\tau$", "Δ": r"$\Delta$"},
    **{"$": r"$\$$", "{": r"$\{$", "}": r"$\}$", "\\": r"$\backslash$", '"': r'\texttt{"}'},
    **{"^": r"\^{}", "~": r"\~{}", "`": "{`}", "…": r"\dots{}", "·": r"$\cdot$"},
    **{"−": "$-$", "±": r"$\pm$", "×": r"$\times$", "′": "$'$", "★": r"$\star$"},
    **{"≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "→": r"$\rightarrow$"},
    **{"↵": r"$\hookleftarrow$", "␣": r"$\sqcup$", "°": r"$^\circ$", "ß": r"\ss{}"},
    **{"ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "œ": r"\oe{}", "ł": r"\l{}", "ı": r"\i{}"},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True)
)
_START = r"""% Needs no package. booktabs gives finer rules, and graphicx fits any width.
\begingroup
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}
\providecommand{\bottomrule}{\hline}\providecommand{\resizebox}[3]{#3}"""
_FIT = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def table(data: pd.DataFrame, formats: Formats | None = None) -> str:
    """Returns a table with the values as the page shows them.

    Long cells take several lines. What is still too wide or too long continues in a further
    `tabular`, which repeats the headings and the columns that name a row.
    """
    texts = [[heading(column) for column in data.columns], *cells(data, formats)]
    columns = [[_printable(text) for text in column] for column in zip(*texts, strict=True)]
    sides = ["r" if is_numeric(column) else "l" for _, column in data.items()]
    least = [max(_width(word) for text in column for word in _words(text)) for column in columns]
    size = next((size for size in _EM if _spare(least, size) >= 0), max(_EM))
    parts = [
        _START,
        rf"\fontsize{{{size}}}{{{size + 2}}}\selectfont\setlength{{\tabcolsep}}{{{_GAP // 2}pt}}",
    ]
    for panel in _panels(least, sides, size):
        own = [columns[n] for n in panel]
        widths = _shared([least[n] for n in panel], [max(map(_width, c)) for c in own], size)
        wrapped = (
            [_lines(text, width) for text in c] for c, width in zip(own, widths, strict=True)
        )
        head, *rows = zip(*wrapped, strict=True)
        parts += [_tabular(head, page, [sides[n] for n in panel]) for page in _pages(head, rows)]
    return "\n".join([*parts, r"\endgroup", ""])


def _printable(text: str) -> str:
    """Returns one line in which a character that pdfLaTeX lacks is written as its code point."""

    def known(char: str) -> str:
        if char in _SYMBOLS or " " <= char <= "~" or _accented(char):
            return char
        plain = unicodedata.normalize("NFKC", char).replace("\u2010", "-")
        return plain if plain.isascii() and plain.isprintable() else f"<U+{ord(char):04X}>"

    line = "".join(map(known, unicodedata.normalize("NFC", " ".join(text.split()))))
    line = line.replace("omplementary", f"omple{_MAY_BREAK}mentary")  # or Table 1 is too wide
    return line if len(line) <= _LONGEST_CELL else line[:_LONGEST_CELL] + "…"


def _accented(char: str) -> str | None:
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return None


def _escaped(line: str) -> str:
    text = "".join(_SYMBOLS.get(char) or _accented(char) or char for char in line)
    return text if "--" not in line else text.replace("--", "-{}-").replace("--", "-{}-")


def _width(text: str) -> float:
    # TeX leaves more room after punctuation.
    return sum(_WIDTHS.get(char, _WIDE) for char in text.rstrip()) + 0.12 * len(
        re.findall("[.:?!] ", text)
    )


def _words(text: str) -> Iterator[str]:
    """Yields the pieces between which a line may break. An interval stays whole."""
    for word in re.findall(r"\[[-−+–\d.,% ]+\] ?|[^ /\xad]*[ /\xad]+|[^ /\xad]+", text) or [""]:
        while _width(word) > _LONGEST_WORD:
            widths = accumulate(_WIDTHS.get(char, _WIDE) for char in word)
            fits = sum(width <= _LONGEST_WORD - 0.2 for width in widths)
            yield word[:fits]
            word = word[fits:]
        yield word


def _lines(text: str, width: float) -> list[str]:
    lines = [""]
    for word in _words(text):
        if lines[-1] and _width(lines[-1] + word) > width + 1e-6:
            lines.append("")
        lines[-1] += word
    return [re.sub(f"{_MAY_BREAK}$", "-", line).replace(_MAY_BREAK, "").strip() for line in lines]


def _spare(widths: Sequence[float], size: int) -> float:
    """Returns the ems that columns of these widths leave of the text's width."""
    return (_WIDTH - _GAP * (len(widths) - 1)) / _EM[size] - sum(widths)


def _shared(least: list[float], whole: list[float], size: int) -> list[float]:
    """Returns each column's width. Spare room goes first to those that need little of it."""
    widths = list(least)
    for done, n in enumerate(sorted(range(len(least)), key=lambda n: whole[n] - least[n])):
        widths[n] = min(whole[n], least[n] + _spare(widths, size) / (len(least) - done))
    return widths


def _panels(least: list[float], sides: list[str], size: int) -> list[list[int]]:
    """Returns the columns of each `tabular` across. One or two name the rows in all of them."""
    naming = list(range(2 if sides[1:2] == ["l"] else 1))[: len(least)]
    panels = [list(naming)]
    for n in range(len(naming), len(least)):
        if _spare([least[each] for each in [*panels[-1], n]], size) < 0:
            panels.append(list(naming))
        panels[-1].append(n)
    return panels if least else []


Row = Sequence[list[str]]  # each cell's lines


def _pages(head: Row, rows: Sequence[Row]) -> list[list[Row]]:
    pages: list[list[Row]] = [[]]
    for row in rows:
        if pages[-1] and sum(max(map(len, each)) for each in [head, *pages[-1], row]) > _LINES:
            pages.append([])
        pages[-1].append(row)
    return pages


def _tabular(head: Row, rows: list[Row], sides: list[str]) -> str:
    def entry(lines: list[str], side: str) -> str:
        text = r"\\".join(map(_escaped, lines))
        return (
            rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text
        )

    first, *body = (" & ".join(map(entry, row, sides)) + r" \\" for row in [head, *rows])
    start = rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}"
    end = r"\end{tabular}}\par\medskip"
    return "\n".join([_FIT, start, r"\toprule", first, r"\midrule", *body, r"\bottomrule", end])
