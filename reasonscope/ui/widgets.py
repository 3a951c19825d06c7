"""The one way to show an exhibit and untrusted text. Every text argument is plain text."""

import base64
import secrets
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

import pandas as pd
import streamlit as st

from reasonscope.processes import listening
from reasonscope.study import published
from reasonscope.ui import selection, terms
from reasonscope.views import charts, markup, svg
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell, to_csv
from reasonscope.views.formats import heading as column_heading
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


def show(exhibit: Exhibit | None) -> pd.Series | None:
    """Shows an exhibit, if there is one, with its downloads. Returns the row that was clicked."""
    if exhibit is None:
        return None
    data, note, chart, rows = exhibit.table, exhibit.note, exhibit.draw(), []
    downloads: dict[str, Callable[[], str | bytes]]
    downloads = {"csv": partial(to_csv, data), "tex": exhibit.latex}
    with st.container(border=True):
        _heading(exhibit.title, exhibit.how)
        if chart is not None:
            spec = charts.to_spec(chart)
            downloads = {"svg": partial(svg.draw_apart, spec), "csv": downloads["csv"]}
            rows = _chart(exhibit, spec)
        elif exhibit.pick:
            rows = _selectable_table(exhibit)
        else:
            st.html(markup.table(data.head(_ROWS_SHOWN), exhibit.formats))
            if len(data) > _ROWS_SHOWN:
                note += f" The first {_ROWS_SHOWN} of {len(data):,} rows; downloads have them all."
            elif len(data) > markup.LONG_TABLE:
                note += f" Scroll for all {len(data)} rows."
        terms.explain(*exhibit.words, place=exhibit.name)
        _footer(note, exhibit.name, downloads)
    return data.iloc[rows[0]] if rows else None


def show_all(exhibits: Iterable[Exhibit | None]) -> None:
    """Shows each of these exhibits, one under another."""
    for exhibit in exhibits:
        show(exhibit)


def _chart(exhibit: Exhibit, spec: dict[str, Any]) -> list[int]:
    draw = partial(st.vega_lite_chart, spec=spec, alt=exhibit.title)
    if "params" not in spec:  # its only parameter would be the selection
        draw()
        return []
    event: Any = draw(key=_key(exhibit), on_select="rerun")
    return [point["row"] for point in event["selection"][charts.PICK.name]]


def _selectable_table(exhibit: Exhibit) -> list[int]:
    data = exhibit.table
    cells = {column_heading(c): partial(cell, spec=exhibit.formats.get(c)) for c in data.columns}
    return st.dataframe(
        data.rename(columns=column_heading).reset_index(drop=True).style.format(cells),
        height="content" if len(data) <= markup.LONG_TABLE else "auto",
        hide_index=True,
        alt=exhibit.title,
        key=_key(exhibit),
        on_select="rerun",
        selection_mode="single-row",
    )["selection"]["rows"]


def text(body: str, label: str | None = None, marks: Iterable[tuple[int, int]] = ()) -> None:
    """Shows a prompt or reply, with character spans such as the answer highlighted."""
    st.html(markup.marked(body, marks, label))


def choose_published(model: str | None, among: list[str]) -> str | None:
    """Returns the model whose published figures the reader wants, if any: at first, the run's."""
    options, own = ["None", *among], published.model_of(model)
    chosen = selection.choose("published", "Published figures", options, default=own, width=260)
    return chosen if chosen in among else None


def _key(exhibit: Exhibit) -> str:
    """A selection is a row's position, so it must not outlive the data."""
    return f"{exhibit.name}-{zlib.crc32(exhibit.table.to_json(orient='values').encode())}"


def _footer(note: str, name: str, downloads: dict[str, Callable[[], str | bytes]]) -> None:
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.caption(md(note), width="stretch")
        for suffix, make in downloads.items():
            label, file = "LaTeX" if suffix == "tex" else suffix.upper(), f"{name}.{suffix}"
            if listening.token():
                _private_download(label, make, file, _MIME[suffix])
            else:
                # `make` is called on the click, so a page never waits for it.
                st.download_button(
                    label, make, file, _MIME[suffix], key=file, on_click="ignore", **_BUTTON
                )


@st.fragment
def _private_download(label: str, make: Callable[[], str | bytes], file: str, mime: str) -> None:
    """Sends a file through the session that gave the token.

    Streamlit's own button would put it at an address that answers anyone who knows it.
    """
    if st.button(label, key=file, **_BUTTON):
        content = make()
        encoded = base64.b64encode(content.encode() if isinstance(content, str) else content)
        # The random comment makes each click's script new, so that the browser runs it again.
        script = _SAVE.format(encoded.decode(), mime, quote(file), secrets.token_hex(4))
        st.html(script, unsafe_allow_javascript=True)
