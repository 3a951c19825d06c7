"""The one way to show an exhibit and untrusted text. Every text argument is plain text."""

import base64
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

import pandas as pd
import streamlit as st

from reasonscope.processes import listening
from reasonscope.study import published
from reasonscope.ui import controls, selection, terms
from reasonscope.ui.clicks import Clicks, row_with
from reasonscope.views import charts, markup, svg
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import to_csv
from reasonscope.views.markup import md

_MIME = {"svg": "image/svg+xml", "csv": "text/csv", "tex": "text/x-tex"}
_ROWS_SHOWN = 300
_BUTTON: dict[str, Any] = {"type": "tertiary", "icon": ":material/download:", "size": "small"}
_SAVE = """<script>{{
    const bytes = Uint8Array.from(atob("{}"), letter => letter.charCodeAt(0))
    const href = URL.createObjectURL(new Blob([bytes], {{type: "{}"}}))
    Object.assign(document.createElement("a"), {{href, download: decodeURIComponent("{}")}}).click()
    setTimeout(() => URL.revokeObjectURL(href), 60000)  // {}
}}</script>"""


def heading(title: str, how: str = "") -> None:
    """Shows a finding, and under it a line on how to read what follows."""
    _heading(title, how)
    terms.explain(title, how, place=how or title)


def _heading(title: str, how: str) -> None:
    with st.container(gap=None):
        st.subheader(md(title), anchor=False)
        if how:
            st.caption(md(how))


def notice(message: str, kind: Literal["info", "warning", "error"] = "info") -> None:
    """Shows a message in a coloured box."""
    getattr(st, kind)(md(message), icon=f":material/{kind}:")


def points(lines: Iterable[str]) -> None:
    """Shows a list of sentences."""
    listed = list(lines)
    st.markdown("\n".join(f"- {md(line)}" for line in listed))
    terms.explain(*listed)


def show(
    exhibit: Exhibit | None,
    on_click: Callable[[pd.Series], object] | None = None,
    picked: Mapping[str, object] | None = None,
    on_clear: Callable[[], object] | None = None,
) -> None:
    """Shows an exhibit, if there is one, with its downloads.

    A click on one of its rows calls `on_click` with that row, once, before the page is drawn again.
    The first row with the values in `picked` is marked, and unmarking it calls `on_clear`.
    """
    if exhibit is None:
        return
    clicks = on_click and Clicks(exhibit, on_click, row_with(exhibit, picked or {}), on_clear)
    data, note, chart = exhibit.table, exhibit.note, exhibit.draw()
    downloads: dict[str, Callable[[], str | bytes]]
    downloads = {"csv": partial(to_csv, data), "tex": exhibit.latex}
    with st.container(border=True):
        _heading(exhibit.title, exhibit.how)
        if chart is not None:
            spec = charts.to_spec(chart)
            downloads = {"svg": partial(svg.draw_apart, spec), "csv": downloads["csv"]}
            if clicks:
                clicks.chart(spec)
            else:
                st.vega_lite_chart(spec=spec, alt=exhibit.title)
        elif clicks:
            clicks.table()
        else:
            st.html(markup.table(data.head(_ROWS_SHOWN), exhibit.formats))
            if len(data) > _ROWS_SHOWN:
                note += f" The first {_ROWS_SHOWN} of {len(data):,} rows; downloads have them all."
            elif len(data) > markup.LONG_TABLE:
                note += f" Scroll for all {len(data)} rows."
        terms.explain(*exhibit.words, place=exhibit.name)
        _footer(note, exhibit.name, downloads)


def pick(exhibit: Exhibit, **columns: str) -> pd.Series | None:
    """Shows an exhibit whose clicked row stays selected, and returns that row if there is one.

    Each keyword is a key of the URL, and names the column whose value it holds.
    """

    def keep(row: pd.Series | None = None) -> None:
        values = {key: None if row is None else row[column] for key, column in columns.items()}
        selection.select(page=None, **values)

    asked = {column: text for key, column in columns.items() if (text := selection.selected(key))}
    show(exhibit, keep, asked, on_clear=keep)
    row = row_with(exhibit, asked)
    if asked and row is None:
        kind, named = " and ".join(columns), ", ".join(asked.values())
        raise selection.MissingError(kind, named, "Click one that is.")
    return None if row is None else exhibit.table.iloc[row]


def show_all(exhibits: Iterable[Exhibit | None]) -> None:
    """Shows each of these exhibits, one under another."""
    for exhibit in exhibits:
        show(exhibit)


def text(body: str, label: str | None = None, marks: Iterable[tuple[int, int]] = ()) -> None:
    """Shows a prompt or reply, with character spans such as the answer highlighted."""
    st.html(markup.marked(body, marks, label))


def choose_published(model: str | None, among: list[str]) -> str | None:
    """Returns the model whose published figures the reader wants, if any: at first, the run's."""
    options, own = ["None", *among], published.model_of(model)
    chosen = controls.choose("published", "Published figures", options, default=own, width=260)
    return chosen if chosen in among else None


def download(label: str, make: Callable[[], str | bytes], file: str, mime: str) -> None:
    """Shows a button that saves a file. `make` is called on the click, so no page waits for it."""
    if listening.token():
        _private_download(label, make, file, mime)
    else:
        st.download_button(md(label), make, file, mime, key=file, on_click="ignore", **_BUTTON)


def _footer(note: str, name: str, downloads: dict[str, Callable[[], str | bytes]]) -> None:
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.caption(md(note), width="stretch")
        for suffix, make in downloads.items():
            label, file = "LaTeX" if suffix == "tex" else suffix.upper(), f"{name}.{suffix}"
            download(label, make, file, _MIME[suffix])


@st.fragment
def _private_download(label: str, make: Callable[[], str | bytes], file: str, mime: str) -> None:
    """Sends a file through the session that gave the token.

    Streamlit's own button would put it at an address that answers anyone who knows it.
    """
    if st.button(md(label), key=file, **_BUTTON):
        content = make()
        encoded = base64.b64encode(content.encode() if isinstance(content, str) else content)
        # The random comment makes each click's script new, so that the browser runs it again.
        script = _SAVE.format(encoded.decode(), mime, quote(file), secrets.token_hex(4))
        st.html(script, unsafe_allow_javascript=True)
