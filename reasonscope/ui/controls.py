"""Widgets that show a selection of the URL, and write to it. Every label is plain text.

`key` is the URL's parameter. A change also clears the selections in `clears`, and those that
`selection.depending_on` gives. Other keywords go to Streamlit's widget. A control that cannot show
what the URL asks for is drawn empty, and raises `MissingError`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from reasonscope.evidence import interest
from reasonscope.store import Results
from reasonscope.ui import selection
from reasonscope.ui.selection import MissingError, select, selected
from reasonscope.views.markup import md

Option = TypeVar("Option")
Number = TypeVar("Number", int, float)
ByTask = Mapping[str, list[str]]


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
    clears: Iterable[str] = (),
    along: Mapping[str, object] | None = None,
    **style: Any,
) -> Option:
    """Shows a select box, or a row of buttons, and returns the choice. There must be an option.

    `describe` gives an option's label. The widget goes `within` a container, or into one of `width`
    pixels. The selections in `along` are written with the choice.
    """
    by_text = {str(option): option for option in options}
    chosen = _among(key, by_text, default)
    place = within or (st.container(width=width) if width else st)
    show = (
        partial(place.segmented_control, required=True, wrap=True) if buttons else place.selectbox
    )
    # A button's label is Markdown, and a select box's is plain text.
    labels = {text: (md if buttons else str)(describe(each)) for text, each in by_text.items()}
    bound = _bind(key, chosen, clears, along=along)
    show(md(label), list(by_text), format_func=labels.__getitem__, **bound, **style)
    if chosen is None:
        raise MissingError(key, str(selected(key)))
    return by_text[chosen]


def choose_trial(
    run: Results, vectors: ByTask, full: ByTask | None = None, clears: Iterable[str] = ()
) -> tuple[str, str, DeltaGenerator]:
    """Lets the reader choose a task and one of its vectors. Returns both, and a free column.

    If the page has something to show for only some of them, give those as `full` to open on one.
    """
    left, middle, rest = st.columns([2, 2, 3])
    task = choose_task(run, vectors, full, within=left)
    vector = choose_vector(run, task, vectors[task], full, within=middle, clears=clears)
    return task, vector, rest


def choose_task(run: Results, vectors: ByTask, full: ByTask | None = None, **style: Any) -> str:
    """Lets the reader choose a task: at first, the best for the vector that they asked for."""
    asked = selected("vector") or ""
    having = {task: [asked] for task, own in vectors.items() if asked in own}
    best = next(iter(interest.ordered(run, having or full or vectors)), None)
    return choose("task", "Task", vectors, default=best, **style)


def choose_vector(
    run: Results, task: str, vectors: list[str], full: ByTask | None = None, **style: Any
) -> str:
    """Lets the reader choose one of a task's vectors: at first, the one with the most to show."""
    best = interest.ordered(run, {task: (full or {}).get(task) or vectors})[task][0]
    # Another page may open on another task, so the task has to travel with its vector.
    return choose("vector", "Vector", vectors, default=best, along={"task": task}, **style)


def slider(
    key: str,
    label: str,
    stops: Iterable[Option],
    default: Option,
    *,
    describe: Callable[[Option], Any] = str,
    clears: Iterable[str] = (),
    **style: Any,
) -> Option:
    """Shows a slider over these stops, and returns the choice."""
    by_text = {str(stop): stop for stop in stops}
    if (chosen := _among(key, by_text, default)) is None:  # a slider cannot be empty
        return choose(key, label, by_text.values(), describe=describe, clears=clears)
    labels = {text: md(describe(stop)) for text, stop in by_text.items()}
    bound = _bind(key, chosen, clears)
    st.select_slider(md(label), list(by_text), format_func=labels.__getitem__, **bound, **style)
    return by_text[chosen]


def several(
    key: str,
    label: str,
    options: Iterable[str],
    default: Iterable[str] = (),
    *,
    clears: Iterable[str] = (),
    **style: Any,
) -> list[str]:
    """Shows a box for any number of options, and returns them. It names any that it leaves out."""
    options, default = list(options), list(default)
    asked = dict.fromkeys(filter(None, selection.selected_all(key) or default))
    chosen = [text for text in asked if text in options][: style.get("max_selections")]
    bound = _bind(key, chosen, clears, lambda texts: texts or ("" if default else None))
    st.multiselect(md(label), options, **bound, **style)
    for text in asked:
        if text not in chosen:
            why = "is one too many" if text in options else "is not here"
            st.warning(md(f"“{text}” {why}, so it is left out."), icon=":material/warning:")
    return chosen


def text(
    key: str,
    label: str,
    default: str = "",
    *,
    area: bool = False,
    clears: Iterable[str] = (),
    **style: Any,
) -> str:
    """Shows a box for a line of text or, with `area`, for several. Returns the text."""
    value = st.query_params.get(key, default)
    bound = _bind(key, value, clears, lambda typed: typed if typed or default else None)
    (st.text_area if area else st.text_input)(md(label), **bound, **style)
    return value


def number(
    key: str,
    label: str,
    default: Number,
    low: Number,
    high: Number,
    step: Number | None = None,
    *,
    clears: Iterable[str] = (),
    **style: Any,
) -> Number:
    """Shows a box for a number from `low` to `high`, a whole one if `default` is. Returns it."""
    asked = st.query_params.get(key, str(default))
    try:
        value = type(default)(asked)
    except ValueError:
        value = None
    if value is not None and not low <= value <= high:
        value = None
    st.number_input(md(label), low, high, step=step, **_bind(key, value, clears), **style)
    if value is None:
        kind = "a whole number" if isinstance(default, int) else "a number"
        raise MissingError(key, asked, f"“{label}” takes {kind} from {low:,} to {high:,}.")
    return value


def toggle(
    key: str, label: str, default: bool = False, *, clears: Iterable[str] = (), **style: Any
) -> bool:
    """Shows a switch, and returns whether it is on."""
    on = _is_on(key, default)
    st.toggle(md(label), **_bind(key, on, clears, partial(_switched, default)), **style)
    return on


def paginate(items: Sequence[Option], size: int) -> Sequence[Option]:
    """Shows page numbers, if the items need several pages. Returns the chosen page's items."""
    pages = range(1, max(1, math.ceil(len(items) / size)) + 1)
    if (page := _among("page", {str(each): each for each in pages}, 1)) is None:
        st.button("Go to the first page", on_click=select, kwargs={"page": None})
        raise MissingError("page", str(selected("page")), f"The last is page {len(pages):,}.")
    if len(pages) > 1:
        widget = f"choose-page-{page}"  # Streamlit logs a warning if this one's state is set

        def turned() -> None:
            select(page=st.session_state[widget])

        st.pagination(len(pages), default=int(page), key=widget, on_change=turned)
    return items[(int(page) - 1) * size : int(page) * size]


@contextmanager
def expander(key: str, label: str, default: bool = False, **style: Any) -> Iterator[bool]:
    """Folds away what is drawn inside. Gives whether it is open, so that work can be skipped."""
    key = selection.OPEN + key
    is_open = _is_on(key, default)
    flip = partial(select, **{key: _switched(default, not is_open)})
    # The browser keeps an expander's own state, so each state of the URL gets a new one.
    with st.expander(md(label), is_open, key=f"{key}-{is_open}", on_change=flip, **style):
        yield is_open


@contextmanager
def tabs(key: str, labels: Iterable[str], default: str | None = None) -> Iterator[str]:
    """Shows tabs, and gives the open one's label. What is drawn inside goes into that tab."""
    plain = {md(label): label for label in labels}
    if (chosen := _among(key, {label: label for label in plain.values()}, default)) is None:
        choose(key, key.capitalize(), plain.values(), buttons=True)  # tabs cannot all be closed
    assert chosen is not None
    widget = f"choose-{key}-{chosen}"  # as for an expander

    def changed() -> None:
        select(**{key: plain[st.session_state[widget]]}, **selection.depending_on(key))

    shown = st.tabs(list(plain), default=md(chosen), key=widget, on_change=changed)
    with shown[list(plain).index(md(chosen))]:
        yield chosen


def _among(key: str, by_text: Mapping[str, object], default: object) -> str | None:
    """Returns the text of the option that the URL names, or of the default if it names none."""
    if not (asked := selected(key)):
        return str(default) if str(default) in by_text else next(iter(by_text))
    return next((text for text, each in by_text.items() if selection.means(asked, each)), None)


def _bind(
    key: str,
    shown: object,
    clears: Iterable[str] = (),
    write: Callable[[Any], object] = lambda value: value,
    along: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Returns a widget's keywords, so that it shows this value and a change goes to the URL."""
    widget = f"choose-{key}"
    st.session_state[widget] = shown

    def changed() -> None:
        cleared = selection.depending_on(key) | dict.fromkeys(clears)
        select(**cleared | dict(along or {}) | {key: write(st.session_state[widget])})
        if key in selection.TRAVELLING:  # a fragment's own rerun would leave the menu behind
            st.rerun()

    return {"key": widget, "on_change": changed}


def _is_on(key: str, default: bool) -> bool:
    return default if (asked := selected(key)) is None else asked.lower() in ("1", "true")


def _switched(default: bool, on: bool) -> int | None:
    return None if on == default else int(on)
