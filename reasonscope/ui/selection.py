"""What the reader has selected. Only the URL holds it, so a link, a reload and Back agree."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.views.markup import md

TRAVELLING = ("run", "task", "vector")  # what the menu carries from page to page
OPEN = "open-"  # starts the key of an expander
_LAYOUT = ("run", "view", "published")  # with the expanders, what no task gives a meaning to
_OF_VECTOR = (
    *("strength", "split", "variant", "sample", "against", "first"),
    *("head", "question", "preference", "feature", "phrase"),
)
# Streamlit follows the browser's history, so this opens a page as Forward does.
_NAVIGATE = """<script>
    history.pushState({{}}, "", {})
    dispatchEvent(new PopStateEvent("popstate"))
</script>"""

Query = dict[str, list[str]]


class MissingError(UserError):
    """The URL asks for something that is not here."""

    def __init__(self, kind: str, asked: str, remedy: str = "Choose one that is.") -> None:
        super().__init__(f"The {kind} “{asked}” is not here. {remedy}")


def selected(key: str) -> str | None:
    """Returns the text of a selection, or None if the reader has made none."""
    return st.query_params.get(key)


def selected_all(key: str) -> list[str]:
    """Returns the texts of a selection of several things."""
    return st.query_params.get_all(key)


def means(text: str, value: object) -> bool:
    """Whether a URL's text stands for this value. Numbers match by size: 0.30 is 0.3."""
    if isinstance(value, str):
        return text == value
    try:
        return math.isclose(float(text), float(str(value)))
    except ValueError:
        return text == str(value)


def select(**values: object) -> None:
    """Sets selections, and clears those given as None, in one entry of the browser's history.

    Call it from a callback, so that the page is drawn from the new URL.
    """
    before = _current()
    if (after := _query(before | values)) != before:
        st.query_params.from_dict(after)


def depending_on(key: str) -> dict[str, None]:
    """Returns what else to `select` when this selection changes: None for all that rests on it."""
    stale: Iterable[str] = _OF_VECTOR if key == "vector" else ()
    if key == "run":
        stale = st.query_params
    elif key == "task":
        stale = [k for k in st.query_params if k not in _LAYOUT and not k.startswith(OPEN)]
    return {each: None for each in (*stale, "page") if each != key}


def link(page: str, label: str, icon: str | None = None, **values: object) -> None:
    """Shows a link to a page. It carries the run and these selections, and nothing else."""
    query = _query({"run": selected("run")} | values)
    st.page_link(f"pages/{page}.py", label=md(label), icon=icon, query_params=query)


def go(page: str, **values: object) -> None:
    """Opens a page as its `link` would, for a click on something that cannot be a link.

    `st.switch_page` would first write the new selections over this page's, and so break Back.
    """
    query = _query({"run": selected("run")} | values)
    st.session_state["going"] = f"{page}?{urlencode(query, doseq=True)}"
    st.rerun()


def depart() -> None:
    """Sends the browser to the page that `go` asked for, if it did."""
    slot = st.empty()  # always there, so that the page's elements keep their places
    if address := st.session_state.pop("going", None):
        slot.html(_NAVIGATE.format(json.dumps(address)), unsafe_allow_javascript=True)


def keep() -> None:
    """Makes the menu's link to this page lead back to it as it is now, until the run changes."""
    st.session_state.setdefault("kept", {})[st.session_state["page"]] = _current()


def menu_query(page: str) -> Query:
    """Returns what the menu's link to a page carries."""
    kept = st.session_state.get("kept", {}).get(page)
    if kept and page == st.session_state["page"]:
        return _current()
    if kept and kept.get("run", []) == selected_all("run"):
        return kept
    return _query({key: selected(key) for key in TRAVELLING})


def _current() -> Query:
    return {key: selected_all(key) for key in st.query_params}


def _query(values: Mapping[str, Any]) -> Query:
    return {
        key: [str(each) for each in (value if isinstance(value, list) else [value])]
        for key, value in values.items()
        if value is not None and not (isinstance(value, list) and not value)
    }
