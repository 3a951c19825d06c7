"""Live's set-up in the URL.

A link from another page names a vector, a feature, an item or a puzzle. Once the reader changes
anything, the whole set-up is in `setup`, with its first vector and its strength beside that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.evidence.interest import best_first
from reasonscope.store import Results
from reasonscope.ui.selection import MissingError, select, selected
from reasonscope.views.live import offers, sent, sources
from reasonscope.views.live.offers import Health
from reasonscope.views.live.sent import Sent
from reasonscope.views.live.setup import Feature, Named, Setup, Source

SENT = dict.fromkeys(("item", "variant", "sample", "format", "set", "puzzle"))  # clears those keys

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class View:
    """What the URL asks for. `run` is None unless the chosen run is of the set-up's model."""

    setup: Setup
    run: Results | None
    sent: Sent | None


def read(run: Results | None, health: Health | None) -> View:
    """Returns what the URL asks for, or raises an error that names what is not here."""
    run = run if run and run.run["model"] else None
    setup = offers.blank(run, health)
    name = selected("vector") or next(iter(offers.offered(run, health)), None)
    if sae := selected("sae"):
        setup = led_by(setup, Feature.checked(sae=sae, feature=_number("feature", int)), run)
    elif name:
        setup = led_by(setup, Named.checked(vector=name), run)
    arrived = _sent(run, setup, name)
    setup = arrived.setup if arrived else setup
    if packed := selected("setup"):
        setup = Setup.unpacked(packed)
        run = run if run and run.run["model"] == setup.model else None
        if selected("vector") not in (None, _first_name(setup)):
            setup = led_by(setup, Named.checked(vector=name), run)
    if selected("strength") and setup.sources:
        setup = setup.changed(strength=_number("strength", float))
        if not packed:
            setup = setup.changed(extra=setup.strength)
    st.session_state["live-setup"] = setup
    return View(setup, run, arrived)


def led_by(setup: Setup, source: Source, run: Results | None) -> Setup:
    """Returns the set-up with this source first, and a slider to suit it."""
    return offers.led_by(setup, source, sources.at_hand(source, run), run)


def update(change: Callable[[Setup], Setup], **also: object) -> bool:
    """Writes a changed set-up to the URL, with other selections. Returns whether it was valid.

    Several callbacks may run before the page is drawn again, so each builds on the last.
    """
    try:
        setup = change(st.session_state["live-setup"])
        query = {"setup": setup.packed(), "vector": _first_name(setup), "strength": setup.strength}
    except UserError as error:
        st.session_state["live-refused"] = str(error)
        return False
    st.session_state["live-setup"] = setup
    select(**query | {"sae": None, "feature": None} | also)
    return True


def bind(key: str, shown: object, change: Callable[[Setup, Any], Setup]) -> dict[str, Any]:
    """Returns a widget's keywords, so that it shows this value and `change` applies a new one."""
    widget = f"live-{key}"
    st.session_state[widget] = shown
    return {
        "key": widget,
        "on_change": lambda: update(lambda setup: change(setup, st.session_state[widget])),
    }


def refusal() -> str | None:
    """Returns, once, why the reader's last change was not made."""
    return st.session_state.pop("live-refused", None)


def _first_name(setup: Setup) -> str | None:
    return next((each.vector for each in setup.sources[:1] if isinstance(each, Named)), None)


def _sent(run: Results | None, base: Setup, vector: str | None) -> Sent | None:
    item, puzzle = selected("item"), selected("puzzle")
    if not (item or puzzle):
        return None
    if run is None:
        raise MissingError("item" if item else "puzzle", item or str(puzzle), "Choose its run.")
    if not item:
        format, condition = selected("format") or "english", selected("set") or ""
        return sent.puzzle(run, base, format, condition, _number("puzzle", int))
    task = selected("task") or next((t for t, name in best_first(run) if name == vector), "")
    sample = _number("sample", int) if selected("sample") else 0
    return sent.item(run, base, task, item, selected("variant") or "weak", sample)


def _number(key: str, kind: type[Number]) -> Number:
    try:
        number = kind(selected(key) or "")
    except ValueError:
        number = None
    if number is None or not abs(number) < 2**31:
        raise MissingError(key, selected(key) or "", "The link must give a number.")
    return number
