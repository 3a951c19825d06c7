"""The one way to show a figure, a table and untrusted text. Every text argument is plain text."""

import base64
import secrets
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

import pandas as pd
import streamlit as st

from reasonscope.processes import listening
from reasonscope.study import published
from reasonscope.ui import selection
from reasonscope.views import charts, markup, svg
from reasonscope.views.formats import Formats, cell, to_csv, to_latex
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
    """A finding, and under it a line on how to read what follows."""
    with st.container(gap=None):
        st.subheader(md(title), anchor=False)
        if how:
            st.caption(md(how))


def notice(message: str, kind: Literal["info", "warning", "error"] = "info") -> None:
    getattr(st, kind)(md(message), icon=f":material/{kind}:")


def points(lines: Iterable[str]) -> None:
    st.markdown("\n".join(f"- {md(line)}" for line in lines))


def figure(
    chart: charts.Chart, data: pd.DataFrame, *, title: str, how: str, name: str, note: str = ""
) -> pd.Series | None:
    """Shows a chart with downloads, and returns the clicked row of `data` if it has `pick`.

    `name` is the downloads' file name, and must be unique on the page.
    """
    spec = charts.to_spec(chart)
    with st.container(border=True):
        heading(title, how)
        if any(param["name"] == charts.PICK.name for param in spec.get("params", [])):
            key = _key(name, data)
            event = st.vega_lite_chart(spec=spec, alt=title, key=key, on_select="rerun")
            rows = [point["row"] for point in event["selection"][charts.PICK.name]]
        else:
            st.vega_lite_chart(spec=spec, alt=title)
            rows = []
        _footer(
            note, name, svg=lambda: svg.draw_apart(charts.to_spec(chart)), csv=lambda: to_csv(data)
        )
    return data.iloc[rows[0]] if rows else None


def table(
    data: pd.DataFrame,
    *,
    title: str,
    how: str,
    name: str,
    note: str = "",
    formats: Formats | None = None,
    pick: bool = False,
) -> pd.Series | None:
    """Shows a table with downloads. With `pick`, a row can be selected and is returned."""
    rows = []
    with st.container(border=True):
        heading(title, how)
        if pick:
            specs = {column_heading(c): (formats or {}).get(c) for c in data.columns}
            shown = data.rename(columns=column_heading).reset_index(drop=True)
            rows = st.dataframe(
                shown.style.format({c: partial(cell, spec=spec) for c, spec in specs.items()}),
                height="content" if len(data) <= markup.LONG_TABLE else "auto",
                hide_index=True,
                alt=title,
                key=_key(name, data),
                on_select="rerun",
                selection_mode="single-row",
            )["selection"]["rows"]
        else:
            st.html(markup.table(data.head(_ROWS_SHOWN), formats))
            if len(data) > _ROWS_SHOWN:
                note += f" The first {_ROWS_SHOWN} of {len(data):,} rows; downloads have them all."
            elif len(data) > markup.LONG_TABLE:
                note += f" Scroll for all {len(data)} rows."
        _footer(note, name, csv=lambda: to_csv(data), tex=lambda: to_latex(data, formats))
    return data.iloc[rows[0]] if rows else None


def text(body: str, label: str | None = None, marks: Iterable[tuple[int, int]] = ()) -> None:
    """A prompt or reply, with character spans such as the extracted answer highlighted."""
    st.html(markup.marked(body, marks, label))


def tokens(
    pieces: Sequence[str],
    values: Sequence[float],
    limit: float | None = None,
    label: str | None = None,
    span: tuple[int, int] | None = None,
) -> None:
    """Tokens shaded by value. Give texts that are compared the same `limit`."""
    st.html(markup.shaded(pieces, values, limit, label, span))


def choose_published(model: str | None, among: list[str]) -> str | None:
    """Whose published figures to show, if any. At first, those of the run's own model."""
    with st.container(width=260):
        chosen = selection.choose(
            "published", "Published figures", ["None", *among], default=published.model_of(model)
        )
    return chosen if chosen in among else None


def _key(name: str, data: pd.DataFrame) -> str:
    """A selection is a row's position, so it must not outlive the data."""
    return f"{name}-{zlib.crc32(data.to_json(orient='values').encode())}"


def _footer(note: str, name: str, **downloads: Callable[[], str | bytes]) -> None:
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
