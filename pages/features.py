"""The SAE features that steering moves, how the tasks share them, and a Neuronpedia look-up."""

from typing import Any

import streamlit as st

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.ui import shell, widgets
from reasonscope.ui.features import details, feature_table, fetch_button, look_up
from reasonscope.ui.runs import has_rows
from reasonscope.ui.selection import choose, choose_trial, select_once
from reasonscope.views import features, spans


@shell.panel
def show_deltas(run: Results) -> None:
    task, vector, _ = choose_trial(spans.vectors(run))
    if not (sae := features.sae_for_vector(run, task, vector)):
        widgets.notice(features.why_none(run, task, vector))
        return
    deltas = features.deltas(run, sae, task, vector)
    listed = deltas.table["Feature"].tolist()
    known = features.meanings(run, sae["name"], listed)
    bar = widgets.show(features.as_bars(deltas, known))
    fetch_button(known, listed, "deltas")
    if bar is not None:
        select_once(feature=bar["Feature"])
    feature = choose("feature", "Feature", listed, width=260)
    details(known, feature, "deltas")
    if near := features.neighbours(run, task, vector, feature):
        feature_table(run, sae["name"], near)


@shell.panel
def show_coactivation(run: Results, sae: dict[str, Any]) -> None:
    if (cell := widgets.show(features.coactivation(run))) is not None:
        feature_table(run, sae["name"], features.shared(run, *cell[["Setting", "Compared with"]]))
    if features.between_tasks(run):
        beside = widgets.choose_published(run.run["model"], [published.LLAMA])
        widgets.show(features.between_tasks(run, bool(beside)))


run = shell.start_without_run("Features", "Which SAE features does steering move?")
if run is not None:
    if shell.require(run, "judged_arms", "features", stop=False):
        show_deltas(run)
    if has_rows(run, "top_features") and (sae := features.sae_of(run, "features")):
        show_coactivation(run, sae)
    widgets.show(features.fit(run, "features"))
empty = run is None or not has_rows(run, "saes")
with st.expander("Look up any Neuronpedia feature", expanded=empty, icon=":material/search:"):
    look_up()
