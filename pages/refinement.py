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

if shell.require(run, "refinements", "refine", stop=False):
    widgets.show(refinement.weights(run))
    if shell.require(run, "ablations", stop=False) and (ablations := refinement.ablations(run)):
        widgets.show(ablations, open_replies)
        if beside:
            widgets.show(refinement.table_two(ablations))
    task = controls.choose("task", "Task", refinement.tasks(run), width=260)
    widgets.show_all([refinement.geometry(run, task), *refinement.sensitivity(run, task, beside)])
if transfer := refinement.transfer(run):
    widgets.show(transfer, open_replies)
    widgets.show_all(refinement.unseen(run, transfer, beside))
elif missing := run.missing("transfer"):
    widgets.notice(missing)
widgets.show_all([refinement.subspaces(run), features.fit(run, "subspace")])
