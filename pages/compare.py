"""Runs beside each other."""

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.ui import generation_widgets, shell, widgets
from reasonscope.ui.runs import EXAMPLE, offered_runs, open_run
from reasonscope.views import charts, comparison

MOST_RUNS = 6  # as many as have colours

shell.start_without_run("Compare", "Whether a result holds across models, layers and seeds.")
offered = offered_runs()
own = [name for name in offered if name != EXAMPLE]
names = st.multiselect(
    "Runs to compare",
    offered,
    default=(own if len(own) > 1 else list(offered))[:MOST_RUNS],
    max_selections=MOST_RUNS,
    key="runs",
    bind="query-params",
)
runs = {}
for name in names:
    try:
        if isinstance(opened := open_run(offered[name]), UserError):
            raise UserError(str(opened))
        if opened:
            comparison.check(opened)
            runs[name] = opened
    except UserError as error:
        widgets.notice(str(error), "warning")
if len(runs) < 2:
    widgets.notice(
        "A comparison needs two runs with results. Change the model, layer or seed in a study, run "
        "it into another folder, and open both with: reasonscope dashboard FOLDER FOLDER"
    )
if not runs:
    st.stop()

verdicts = comparison.verdicts(runs)
if len(verdicts):
    widgets.table(
        verdicts,
        title=comparison.verdicts_title(verdicts),
        how="Each run judges its own vector on its own test items. A dash: no verdict there.",
        name="verdicts",
    )

generation_widgets.changes(comparison.changes(runs), colour="Run")

directions = comparison.directions(runs)
if len(directions):
    widgets.figure(
        charts.intervals(directions, "Vector", "Cosine", domain=(-1, 1))
        if len(runs) == 2
        else charts.heatmap(directions, "Runs", "Vector", "Cosine", limit=1),
        directions,
        title=comparison.directions_title(directions),
        how="The cosine between vectors of one name in two runs of one model. Near 1, the same "
        "direction was found again.",
        name="directions",
    )

widgets.table(
    comparison.settings(runs),
    title=comparison.settings_title(runs),
    how="A difference can be put down to a setting only if no other setting differs.",
    name="runs",
)
