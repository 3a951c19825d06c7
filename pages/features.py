"""The SAE features that steering moves, how the tasks share them, and a Neuronpedia look-up."""

from typing import Any

import streamlit as st

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.ui import shell, widgets
from reasonscope.ui.features import details, feature_table, fetch_button, look_up
from reasonscope.ui.selection import choose, select_once
from reasonscope.views import features


@shell.panel
def show_deltas(run: Results, sae: dict[str, Any], comparisons: dict[str, dict[str, str]]) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        task = choose("task", "Task", comparisons, width=260)
        changes = {new: f"{new.capitalize()} minus {old}" for new, old in comparisons[task].items()}
        setting = choose("change", "Change", changes, describe=changes.get, buttons=True)
    deltas = features.deltas(run, sae, task, setting)
    listed = deltas.table["Feature"].tolist()
    known = features.meanings(run, sae["name"], listed)
    bar = widgets.show(features.as_bars(deltas, known))
    fetch_button(known, listed, "deltas")
    if bar is not None:
        select_once(feature=bar["Feature"])
    feature = choose("feature", "Feature", listed, width=260)
    details(known, feature, "deltas")
    if near := features.neighbours(run, task, feature):
        feature_table(run, sae["name"], near)


@shell.panel
def show_coactivation(run: Results, sae: dict[str, Any]) -> None:
    if (cell := widgets.show(features.coactivation(run))) is not None:
        feature_table(run, sae["name"], features.shared(run, *cell[["Setting", "Compared with"]]))
    if features.between_tasks(run):
        beside = widgets.choose_published(run.run["model"], [published.LLAMA])
        widgets.show(features.between_tasks(run, bool(beside)))


run = shell.start_without_run("Features", "Which SAE features does steering move?")
sae = features.sae_of(run, "features") if run else None
if run is not None:
    if shell.require(run, "top_features", "features", stop=False) and sae:
        if comparisons := features.comparisons(run):
            show_deltas(run, sae, comparisons)
        show_coactivation(run, sae)
    widgets.show(features.fit(run, "features"))
with st.expander("Look up any Neuronpedia feature", expanded=sae is None, icon=":material/search:"):
    look_up()
