"""The run's own replies at each strength, for when no backend can write new ones."""

import streamlit as st

from reasonscope.store import Results
from reasonscope.ui import controls, widgets
from reasonscope.ui.live.settings import signed
from reasonscope.ui.selection import MissingError, selected
from reasonscope.views import scores
from reasonscope.views.live import sent, transcript
from reasonscope.views.live.sent import Sent
from reasonscope.views.live.setup import Named, Setup

_HOW = "These were written when the study ran. Nothing here is live. Highlights mark differences."


def show(run: Results, setup: Setup, arrived: Sent | None) -> None:
    """Shows what was sent to Live or, failing that, lets the reader choose among swept items."""
    if arrived:
        if (name := selected("vector")) and not run.vectors(name=name):
            raise MissingError("vector", name, "Send the item again.")
        widgets.heading(f"{arrived.title}, as recorded", _HOW)
        return _replies(arrived, setup.strength)
    if not (swept := scores.swept(run)):
        return widgets.notice("This run has no recorded sweep to show instead.")
    widgets.heading("Recorded sweeps", f"{_HOW} The items that gain most come first.")
    task, vector, beside = controls.choose_trial(run, swept, clears=["recorded"])
    chosen = run.value("SELECT strength FROM choices WHERE task = ? AND arm = ?", [task, vector])
    items = sent.swept_items(run, task, vector, chosen)
    item = controls.choose("recorded", "Item", items, within=beside)
    base = setup.changed(sources=[Named(vector=vector)])
    _replies(sent.item(run, base, task, item, "weak", 0), chosen)


def _replies(shown: Sent, usual: float | None) -> None:
    stops, label = sorted({0.0, *shown.recorded}), "Recorded strength"
    if len(stops) > 1:
        default = usual if usual in stops else stops[-1]
        strength = controls.slider("strength", label, stops, default, describe=signed)
    else:
        strength = controls.choose("strength", label, stops, describe=signed, width=200)
    st.html(transcript.recorded_html(shown, strength))
