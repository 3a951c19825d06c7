"""Untrusted text as Markdown or HTML that displays it and does nothing else."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import pandas as pd

from reasonscope.views import formats

# Readable on light and dark alike, so that nothing has to know the theme.
GREY = "#8a919c"
BLUE = "#2f7fd8"  # positive values and magnitudes
ORANGE = "#e07b1a"  # negative values
GREEN, RED = "#14a07e", "#d64545"

STYLE = """
[data-testid=stCaptionContainer] { opacity: .78 }
/* It would list a chart's fields under their internal names; the CSV has the real ones. */
[data-testid=stElementToolbarButton]:has([aria-label^="Show data"]) { display: none }
.st-key-lead h3 { font-size: 1.45rem; line-height: 1.3 }
.st-key-verdicts .stHorizontalBlock:has(> div > .stCheckbox) { padding-top: .5rem;
  border-top: 1px solid #8a919c33; flex-wrap: wrap; row-gap: .2rem }
.st-key-verdicts .stMarkdownBadge { margin-right: .3rem }
/* Where room is short, buttons go under a line of text and do not squeeze it. */
.stHorizontalBlock:has(> div > .stDownloadButton) { flex-wrap: wrap; row-gap: 0 }
.stHorizontalBlock:has(> div > .stDownloadButton) > :has(.stMarkdown),
.st-key-verdicts .stHorizontalBlock:has(> div > .stCheckbox) > :has(.stMarkdown) {
  flex: 1 1 clamp(0px, (32rem - 100%) * 999, 100%) }
.stHorizontalBlock > :has(> .stHtml > .rs-item) { min-width: min(100%, 14rem) }
@media (max-width: 1280px) {
  .rs-table.rs-table table { font-size: .87rem }
  [data-testid=stMainBlockContainer] { padding-inline: clamp(1rem, 2.5vw, 2rem) }
}
@media (max-width: 640px) {
  [data-testid=stMainBlockContainer] { padding-top: 3.5rem !important }
  .st-key-lead h3 { font-size: 1.25rem }
}
.rs-terms { font-size: .82rem; line-height: 1.45; opacity: .8; margin: 0; padding-left: .6rem;
  border-left: 2px solid #8a919c66 }
.rs-terms summary { cursor: pointer }
.rs-terms div { margin-top: .3rem }
.rs-terms dfn { font-style: normal; font-weight: 650 }
.rs-label { font-size: .85rem; font-weight: 600; opacity: .75; margin-bottom: .25rem;
  overflow-wrap: anywhere }
.rs-text { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.55; max-height: 26rem;
  overflow-y: auto; padding: .55rem .75rem; border-radius: 6px; background: #8a919c17 }
.rs-text:empty::before { content: "(empty)"; opacity: .55; font-style: italic }
.rs-text mark { color: inherit; background: #e8c22e55; border-bottom: 2px solid #c9a000 }
.rs-text span { border-radius: 2px; padding: .08em 0 }
.rs-text span:hover { outline: 1px solid currentColor }
.rs-text .rs-span { border-bottom: 2px solid currentColor; font-weight: 600 }
.rs-grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(max(30%, 16rem), 1fr));
  gap: .8rem 1rem }
.rs-grid + .rs-grid { margin-top: .8rem }
.rs-tags { display: flex; flex-wrap: wrap; gap: .3rem; margin-top: .3rem; font-size: .87rem;
  overflow-wrap: anywhere }
.rs-tags span { padding: 0 .35rem; border-radius: 4px }
.rs-item { overflow-wrap: anywhere }
/* A scroll bar that is always drawn shows that there are more columns. */
.rs-table { overflow: auto; scrollbar-width: auto; scrollbar-color: auto }
.rs-table::-webkit-scrollbar { width: 6px; height: 6px }
.rs-table::-webkit-scrollbar-thumb { background: #8a919c99; border-radius: 3px }
.rs-long { max-height: 34rem }
.rs-table table { width: 100%; border-collapse: collapse; font-size: .93rem;
  font-variant-numeric: tabular-nums }
.rs-table th, .rs-table td { padding: .35rem .45rem; text-align: left; vertical-align: top;
  overflow-wrap: break-word; max-width: 32rem; border-bottom: 1px solid #8a919c33 }
.rs-table th { font-weight: 600; vertical-align: bottom; border-bottom: 1.5px solid #8a919c99 }
.rs-table .rs-number { text-align: right }
.rs-table .rs-number + :not(.rs-number) { padding-left: 1.1rem }
.rs-table td.rs-short { white-space: nowrap }
.rs-table td.rs-long-cell { min-width: 8rem }
"""

# Streamlit finds links, emoji and arrows after it has undone backslash escapes.
# An invisible joiner breaks those patterns, and only those, so that a copied command still runs.
_PATTERN_START = re.compile(
    r":(?=//|[\w+/-]+:)|@(?=\S+\.[a-zA-Z])|(?i:www)(?=\.)|(?<!\S)[-<>~](?=[->=]>?(?!\S))"
)
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
LONG_TABLE = 30  # rows; a longer one scrolls
_SHORT_CELL = 22  # characters; such a cell, as an interval, is never broken
_WORD_JOINER = "\u2060"


def md(text: object) -> str:
    """One line of Markdown that reads as `text`: no image, link, formula or formatting."""
    line = _PATTERN_START.sub(rf"\g<0>{_WORD_JOINER}", " ".join(str(text).split()))
    return _PUNCTUATION.sub(r"\\\g<0>", line)


def marked(text: str, marks: Iterable[tuple[int, int]] = (), label: str | None = None) -> str:
    """A block of text with character spans highlighted. Spans may overlap."""
    parts, done = [], 0
    for start, stop in sorted(marks):
        start, stop = max(start, done), min(stop, len(text))
        if start < stop:
            parts += [escape(text[done:start]), f"<mark>{escape(text[start:stop])}</mark>"]
            done = stop
    return _block("".join(parts) + escape(text[done:]), label)


def tags(colours: Mapping[str, str | None]) -> str:
    """A line of short texts, each on a tint of its colour if it has one."""
    spans = (
        f'<span style="background:{colour + "38" if colour else "none"}">{escape(text)}</span>'
        for text, colour in colours.items()
    )
    return f'<div class="rs-tags">{"".join(spans)}</div>'


def grid(blocks: Iterable[str]) -> str:
    """Blocks made here, side by side and at most three to a row."""
    return f'<div class="rs-grid">{"".join(f"<div>{block}</div>" for block in blocks)}</div>'


def shaded(
    tokens: Sequence[str],
    values: Sequence[float],
    limit: float | None = None,
    label: str | None = None,
    span: tuple[int, int] | None = None,
    centre: float = 0.0,
) -> str:
    """Tokens on blue above `centre` and orange below, deepest at `limit` from it.

    Those in `span` are underlined.
    """
    sizes = (pd.Series(values, dtype=float) - centre).abs().fillna(0)
    depths = (sizes / (limit or sizes.max() or 1)).clip(upper=1)
    parts = []
    for i, (token, value, depth) in enumerate(zip(tokens, values, depths, strict=True)):
        # Never so deep that the page's own text colour stops being readable on it.
        colour = f"{ORANGE if value < centre else BLUE}{round(depth * 165):02x}"
        hover = escape(f"{token!r}: {formats.cell(value, '+.3f')}")
        kind = ' class="rs-span"' if span and span[0] <= i < span[1] else ""
        text = escape(token).replace("\n", "↵\n")
        parts.append(f'<span{kind} style="background:{colour}" title="{hover}">{text}</span>')
    return _block("".join(parts), label)


def table(data: pd.DataFrame, specs: formats.Formats | None = None) -> str:
    """Returns a table as HTML, in the formats given by column."""
    numeric = [formats.is_numeric(column) for _, column in data.items()]

    def row(tag: str, texts: Iterable[str]) -> str:
        cells = []
        for text, is_number in zip(texts, numeric, strict=True):
            size = "rs-short" if len(text) <= _SHORT_CELL else "rs-long-cell"
            kind = "rs-number " * is_number + size
            html = escape(text) if size == "rs-short" else escape(text).replace("/", "/<wbr/>")
            cells.append(f'<{tag} class="{kind}">{html}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    head = row("th", map(formats.heading, data.columns))
    body = "".join(row("td", texts) for texts in formats.cells(data, specs))
    kind = "rs-table" + " rs-long" * (len(data) > LONG_TABLE)
    return f'<div class="{kind}"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _block(html: str, label: str | None) -> str:
    above = f'<div class="rs-label">{escape(label)}</div>' if label else ""
    return f'{above}<div class="rs-text">{html}</div>'
