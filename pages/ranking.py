"""A task's vectors against each other and against simply prompting: overall, and by category."""

import streamlit as st

from reasonscope.ui import shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.views import categories, ranking

run = shell.start("Ranking", "Which vector does best, where, and does it beat simply prompting?")
ranked, columns = ranking.tasks(run), categories.columns(run)
if not ranked:
    widgets.notice(ranking.why_none(run))
    if not columns:
        st.stop()

task = choose("task", "Task", [*ranked, *columns], width=320)
if task in ranked:
    widgets.show_all(make(run, task) for make in (ranking.table, ranking.chart))
    with st.expander("The test of each two rows", on_change="rerun") as tests:
        if tests.open:
            widgets.show(ranking.pairs(run, task))

if task in columns:
    column = choose("by", "By", columns[task], width=320)
    changes = categories.overview(run, task, column)
    widgets.show(changes)
    vector = choose("vector", "Vector", changes.table["vector"], width=320)
    widgets.show(categories.of_vector(run, task, column, vector))
elif run.value("SELECT 1 FROM stages WHERE stage = 'categories'"):
    shell.require(run, "categories")
