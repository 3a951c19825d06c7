"""What the reader has selected. It lives in the URL, and the shared part follows them around."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from reasonscope.views.markup import md

SHARED = ("run", "task", "vector", "item")
_OF_VECTOR = ("strength", "question", "preference", "head")
_DEPENDENT = {  # the selections that are cleared when this one changes
    "task": ("vector", "item", *_OF_VECTOR),
    "vector": _OF_VECTOR,
    "question": ("head",),
    "preference": ("head",),
}
_BOUND = {"search", "runs"}  # Streamlit keeps these for their widgets, and refuses to write them

Option = TypeVar("Option")


def carry(page: str) -> None:
    """Takes the shared selections from the URL, and puts back those that a page change dropped."""
    if "run" in st.query_params:  # so the menu has not emptied it, and Back can undo a selection
        _carried().clear()
    _carried().update({key: st.query_params[key] for key in SHARED if key in st.query_params})
    select(**_carried())
    if st.session_state.get("page") != page:
        st.session_state.update(page=page, clicked=None)


def selected(key: str) -> str | None:
    """Returns the text of a selection, or None if the reader has made none."""
    return st.query_params.get(key, _carried().get(key))


def select(**values: object) -> None:
    """Sets selections, or clears those given as None."""
    cleared = {key for key, value in values.items() if value is None}
    for key in cleared:
        _carried().pop(key, None)
    texts = {key: str(value) for key, value in values.items() if value is not None}
    _carried().update({key: text for key, text in texts.items() if key in SHARED})
    # Each write is an entry in the browser's history, so there is one at most.
    if cleared & set(st.query_params):
        kept = {key: text for key, text in st.query_params.items() if key not in cleared | _BOUND}
        st.query_params.from_dict(kept | texts)
    elif any(st.query_params.get(key) != text for key, text in texts.items()):
        st.query_params.update(texts)


def select_once(**values: object) -> None:
    """Selects what a chart's click names, but only once, as every later run reports it again.

    A page may use this for only one of its charts.
    """
    if st.session_state.get("clicked") != values:
        st.session_state["clicked"] = values
        select(**values)
        st.rerun()


def go(page: str, **values: object) -> None:
    """Opens another page with these selections."""
    texts = {key: str(value) for key, value in values.items()}
    if texts.get("task", selected("task")) != selected("task"):
        for key in _DEPENDENT["task"]:
            _carried().pop(key, None)
    st.switch_page(f"pages/{page}.py", query_params=_carried() | texts)


def choose(
    key: str,
    label: str,
    options: Iterable[Option],
    *,
    default: Option | None = None,
    describe: Callable[[Option], Any] = str,
    buttons: bool = False,
    within: DeltaGenerator | None = None,
    width: int | None = None,
) -> Option:
    """Shows a select box, or a row of buttons, for the selection `key`, and returns the choice.

    There must be an option. `describe` gives an option's label. The widget goes `within` a
    container, or into one of `width` pixels. A selection that is not among the options is kept for
    the pages that have it.
    """
    by_text = {str(option): option for option in options}
    fallback = str(default) if str(default) in by_text else next(iter(by_text))
    widget = f"choose-{key}"
    st.session_state[widget] = selected(key) if selected(key) in by_text else fallback

    def changed() -> None:
        select(**{key: st.session_state[widget]}, **dict.fromkeys(_DEPENDENT.get(key, ())))

    place = within or (st.container(width=width) if width else st)
    show = partial(place.segmented_control, required=True) if buttons else place.selectbox
    # A button's label is Markdown, and a select box's is plain text.
    labels = {text: (md if buttons else str)(describe(each)) for text, each in by_text.items()}
    show(md(label), list(by_text), format_func=labels.__getitem__, key=widget, on_change=changed)
    return by_text[st.session_state[widget]]


def choose_trial(
    vectors: Mapping[str, list[str]], default_task: str | None = None
) -> tuple[str, str, DeltaGenerator]:
    """Lets the reader choose a task and one of its vectors. Returns both, and a free column."""
    left, middle, rest = st.columns([2, 2, 3])
    task = choose("task", "Task", vectors, default=default_task, within=left)
    return task, choose("vector", "Vector", vectors[task], within=middle), rest


def send_to_live(
    messages: list[dict[str, str]], key: str, vector: str | None = None, strength: float = 0.0
) -> None:
    """Shows a button that opens Live on a conversation, with a vector and strength if given."""
    if st.button("Send to Live", key=f"live-{key}", icon=":material/bolt:", size="small"):
        st.session_state.update({"sent": messages, "sent-strength": {vector: strength}})
        go("live", **({"vector": vector} if vector else {}))


def _carried() -> dict[str, str]:
    return st.session_state.setdefault("selections", {})
