"""The SAE features that steering moves, how the tasks share them, and a Neuronpedia look-up."""

from typing import Any

import streamlit as st

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.ui import shell, widgets
from reasonscope.ui.controls import choose, choose_trial
from reasonscope.ui.features import details, feature_table, fetch_button, look_up
from reasonscope.ui.runs import has_rows
from reasonscope.ui.selection import select
from reasonscope.views import features, spans


@shell.panel
def show_deltas(run: Results) -> None:
    task, vector, _ = choose_trial(run, spans.vectors(run))
    if not (sae := features.sae_for_vector(run, task, vector)):
        widgets.notice(features.why_none(run, task, vector))
        return
    deltas = features.deltas(run, sae, task, vector)
    listed = deltas.table["Feature"].tolist()
    known = features.meanings(run, sae["name"], listed)
    widgets.show(features.as_bars(deltas, known), lambda bar: select(feature=bar["Feature"]))
    fetch_button(known, listed, "deltas")
    feature = choose("feature", "Feature", listed, width=260)
    details(known, feature, "deltas")
    if near := features.neighbours(run, task, vector, feature):
        feature_table(run, sae["name"], near)


@shell.panel
def show_coactivation(run: Results, sae: dict[str, Any]) -> None:
    grid = features.coactivation(run)
    if grid and (cell := widgets.pick(grid, setting="Setting", beside="Compared with")) is not None:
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
