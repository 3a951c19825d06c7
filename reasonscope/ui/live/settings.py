"""The controls of a set-up: its vectors and their weights, its strength, and its decoding."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from reasonscope.ui.live import address
from reasonscope.ui.live.address import View, bind
from reasonscope.views.formats import cell
from reasonscope.views.live import offers
from reasonscope.views.live.offers import Health
from reasonscope.views.live.setup import (
    MOST_SOURCES,
    MOST_STRENGTH,
    MOST_WEIGHT,
    Named,
    Setup,
    Source,
)
from reasonscope.views.markup import md

_STARTS = {
    "own": "As each vector says",
    "generated": "The reply's tokens",
    "last_prompt_token": "The last prompt token on",
    "prompt": "The whole prompt too",
}


def vectors(view: View, health: Health | None) -> None:
    """Shows the choice of a vector, of others to mix in, and of their weights."""
    setup, known = view.setup, _on_offer(view, health)
    keys = [source.key for source in setup.sources]
    first, others = next(iter(keys), None), keys[1:]
    labels = _distinct_labels(known)

    def lead(old: Setup, key: str) -> Setup:
        return address.led_by(old, known[key], view.run)

    def mix(old: Setup, keys: list[str]) -> Setup:
        had = {source.key: source for source in old.sources}
        chosen = [*old.sources[:1], *(had.get(key, known[key]) for key in keys)]
        return old.changed(sources=chosen if keys else [chosen[0].changed(weight=1)])

    left, right = st.columns(2)
    left.selectbox(
        "Vector",
        list(known),
        format_func=labels.__getitem__,
        placeholder="None yet: make one below",
        **bind("vector", first, lead),
    )
    right.multiselect(
        "Mix in",
        [key for key in known if key != first],
        format_func=labels.__getitem__,
        max_selections=MOST_SOURCES - 1,
        placeholder="Other vectors",
        disabled=not first,
        **bind("mix", others, mix),
    )
    if [source.weight for source in setup.sources] not in ([], [1]):
        with st.container(horizontal=True):
            for n, source in enumerate(setup.sources):
                bound = bind(f"weight-{n}", source.weight, _weigher(source.key))
                label = md(f"Weight of {labels[source.key]}")
                st.number_input(label, -MOST_WEIGHT, MOST_WEIGHT, step=0.25, width=220, **bound)


def _on_offer(view: View, health: Health | None) -> dict[str, Source]:
    """Returns the sources to choose among, by key, with any that this reader has made or opened."""
    made = st.session_state.setdefault("live-made", {}).setdefault(view.setup.model, {})
    own = {source.key: source.changed(weight=1) for source in view.setup.sources}
    made |= {key: source for key, source in own.items() if not isinstance(source, Named)}
    named = [Named(vector=name) for name in offers.offered(view.run, health)]
    return {source.key: source for source in named} | made | own


def _distinct_labels(known: dict[str, Source]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for n, (key, source) in enumerate(known.items(), 1):
        labels[key] = source.label + f" ({n})" * (source.label in labels.values())
    return labels


def _weigher(key: str) -> Callable[[Setup, float], Setup]:
    return lambda old, weight: old.changed(
        sources=[each.changed(weight=weight) if each.key == key else each for each in old.sources]
    )


def slider(setup: Setup, side: int) -> None:
    """Shows the strength. A stop that only the link asked for stays when the slider leaves it."""

    def move(old: Setup, strength: float) -> Setup:
        moved = old.changed(strength=strength)
        lost = old.strength not in moved.stops(side)
        return moved.changed(extra=old.strength) if lost else moved

    if len(stops := setup.stops(side)) > 1:
        label = f"Strength, from {signed(stops[0])} to {signed(stops[-1])}"
        st.select_slider(label, stops, format_func=signed, **bind("strength", setup.strength, move))


def signed(strength: float) -> str:
    """Returns a strength as a slider shows it."""
    return cell(strength, "+g") if strength else "0"


def system_message(setup: Setup) -> None:
    """Shows a button that opens the system message."""
    with st.popover("System message", icon=":material/edit_note:", size="small"):
        st.text_area(
            "System message",
            placeholder="Empty: the chat template's own, if it has one",
            width=420,
            **bind("system", setup.system, lambda old, text: old.changed(system=text)),
        )


def decoding(setup: Setup) -> None:
    """Shows a button that opens the slider's range and the settings of decoding."""
    now = setup.decoding

    def number(label: str, key: str, low: Any, high: Any, step: Any, **style: Any) -> None:
        def change(old: Setup, value: Any) -> Setup:
            # A seed of the reader's own replaces the noise of a recorded sample.
            fields = {"seed": value or 0, "noise_key": None} if key == "seed" else {key: value}
            return old.changed(decoding=old.decoding.changed(**fields))

        shown = None if key == "seed" and now.noise_key is not None else getattr(now, key)
        first: Any = None if "placeholder" in style else "min"  # None lets the box be emptied
        st.number_input(label, low, high, first, step, **style, **bind(key, shown, change))

    def widen(old: Setup, largest: float) -> Setup:
        strength = max(-largest, min(largest, old.strength))
        return old.changed(largest=largest, strength=strength, extra=strength)

    def start(old: Setup, key: str) -> Setup:
        return old.changed(steer_from=None if key == "own" else key)

    with st.popover("Settings", icon=":material/tune:", size="small"):
        left, right = st.columns(2)
        with left:
            number("Longest reply, in tokens", "max_tokens", 1, 2**20, 16)
            number("Temperature", "temperature", 0.0, 2.0, 0.1)
            number("Top-p", "top_p", 0.0, 1.0, 0.05, disabled=not now.temperature)
            recorded = "The recorded sample's"
            number("Seed", "seed", 0, None, 1, disabled=not now.temperature, placeholder=recorded)
        with right:
            bound = bind("largest", setup.largest, widen)
            st.number_input("Largest strength", 0.0, MOST_STRENGTH, step=0.1, format="%g", **bound)
            bound = bind("steer_from", setup.steer_from or "own", start)
            st.selectbox("Steer", list(_STARTS), format_func=_STARTS.__getitem__, **bound)
            number("Longest thought", "thinking_budget", 1, 2**20, 64, placeholder="No limit")
            if arguments := now.chat_template_kwargs:
                listed = ", ".join(f"{key} = {value}" for key, value in arguments.items())
                st.caption(md(f"The chat template is given {listed}."))
