"""What each part of the refinement adds, and whether the vectors carry over to other tasks."""

import streamlit as st

from reasonscope.study import published
from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.replies import open_replies
from reasonscope.views import features, refinement

run = shell.start("Refinement", "Do the tasks' vectors gain from being refined together?")
beside = bool(widgets.choose_published(run.run["model"], [published.LLAMA]))
if len(run.study["tasks"]) < 2:
    widgets.notice("Refinement and transfer take two or more tasks. Add one to the study file.")
    st.stop()

refined = shell.require(run, "refinements", "refine", stop=False)
tested = refined and shell.require(run, "ablations", stop=False)
if tested and (ablations := refinement.ablations(run)):
    widgets.show(ablations, open_replies)
    if beside:
        widgets.show(refinement.table_two(ablations))
if transfer := refinement.transfer(run):
    widgets.show(transfer, open_replies)
    widgets.show_all(refinement.unseen(run, transfer, beside))
elif missing := run.missing("transfer"):
    widgets.notice(missing)

if refined:
    with controls.expander("weights", "How the weights of the two losses were chosen") as is_open:
        if is_open:
            widgets.show(refinement.weights(run))
    label = "Where each variant points, and how much the weights matter"
    with controls.expander("variants", label) as is_open, shell.plain_errors():
        if is_open:
            own = {task: [task] for task in refinement.tasks(run)}
            task = controls.choose_task(run, own, width=260)
            widgets.show(refinement.geometry(run, task))
            for exhibit in refinement.sensitivity(run, task, beside):
                widgets.show(exhibit, open_replies if exhibit.chart else None)
if subspaces := refinement.subspaces(run):
    with controls.expander("subspaces", "The tasks' subspaces") as is_open:
        if is_open:
            widgets.show_all([subspaces, features.fit(run, "subspace")])
