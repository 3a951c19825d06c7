"""A task's vectors against each other and against simply prompting: overall, and by category."""

import streamlit as st

from reasonscope.evidence import interest
from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.ui.selection import go, selected
from reasonscope.views import categories, ranking, spans

run = shell.start("Ranking", "Which vector does best, where, and does it beat simply prompting?")
ranked, columns = ranking.tasks(run), categories.columns(run)
if not ranked:
    widgets.notice(ranking.why_none(run))
    if not columns:
        st.stop()

judged = spans.vectors(run)
task = controls.choose_task(run, {t: judged.get(t, []) for t in [*ranked, *columns]}, width=320)
if task in ranked:
    widgets.show(ranking.table(run, task))
    with controls.expander("tests", "As a chart, and the test of each two rows") as is_open:
        if is_open:
            widgets.show_all([ranking.chart(run, task), ranking.pairs(run, task)])

if task in columns:
    column = choose("by", "By", columns[task], width=320)
    changes = categories.overview(run, task, column)
    widgets.show(changes, lambda cell: go("examples", **categories.replies_of(run, cell)))
    with controls.expander("categories", "One row's figures in each category") as is_open:
        if is_open:
            # A row may be the strong prompt, which must not travel to other pages as a vector.
            names = changes.table["vector"]
            best, asked = interest.ordered(run, {task: names})[task][0], selected("vector")
            usual = asked if asked in set(names) else best
            name = choose("row", "Row", names, default=usual, width=320)
            widgets.show(categories.of_vector(run, task, column, name))
elif run.value("SELECT 1 FROM stages WHERE stage = 'categories'"):
    shell.require(run, "categories")
