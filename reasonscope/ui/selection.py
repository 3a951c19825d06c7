"""What the reader has selected. It lives in the URL, and the shared part follows them around."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from reasonscope.views.markup import md

SHARED = ("run", "task", "vector", "item")
_OF_VECTOR = ("strength", "question", "preference", "head")
_DEPENDENT = {  # cleared with it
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
    """`select` for a chart's click, which every later run reports again. One chart a page."""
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
    describe: Callable[[Option], str] = str,
    buttons: bool = False,
) -> Option:
    """A select box, or a row of buttons, for the selection `key`. There must be an option.

    A selection that is not among the options is kept for the pages that have it.
    """
    by_text = {str(option): option for option in options}
    fallback = str(default) if str(default) in by_text else next(iter(by_text))
    widget = f"choose-{key}"
    st.session_state[widget] = selected(key) if selected(key) in by_text else fallback

    def changed() -> None:
        select(**{key: st.session_state[widget]}, **dict.fromkeys(_DEPENDENT.get(key, ())))

    if buttons:
        st.segmented_control(
            md(label),
            list(by_text),
            format_func=lambda text: md(describe(by_text[text])),
            required=True,
            key=widget,
            on_change=changed,
        )
    else:
        st.selectbox(
            md(label),
            list(by_text),
            format_func=lambda text: describe(by_text[text]),
            key=widget,
            on_change=changed,
        )
    return by_text[st.session_state[widget]]


def choose_trial(
    vectors: Mapping[str, list[str]], default_task: str | None = None
) -> tuple[str, str, DeltaGenerator]:
    """A task, one of its vectors, and the room that is left in their row."""
    left, middle, rest = st.columns([2, 2, 3])
    with left:
        task = choose("task", "Task", vectors, default=default_task)
    with middle:
        return task, choose("vector", "Vector", vectors[task]), rest


@dataclass(frozen=True)
class Sent:
    messages: list[dict[str, str]]
    vector: str | None
    strength: float | None


def send_to_live(
    prompt: str | list[dict[str, str]],
    key: str,
    vector: str | None = None,
    strength: float | None = None,
) -> None:
    """A button that opens Live on a user message or a whole conversation."""
    if st.button("Send to Live", key=f"live-{key}", icon=":material/bolt:", size="small"):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        st.session_state["sent"] = Sent(messages, vector, strength)
        go("live", **({"vector": vector} if vector else {}))


def sent_to_live() -> Sent | None:
    """What a button has just sent. It is handed over once."""
    return st.session_state.pop("sent", None)


def _carried() -> dict[str, str]:
    return st.session_state.setdefault("selections", {})
