"""Which attention heads carry a vector's effect. A cell opens its items."""

import pandas as pd
import streamlit as st

from reasonscope.evidence import head_grids
from reasonscope.ui import shell, terms, widgets
from reasonscope.ui.controls import choose, choose_trial
from reasonscope.ui.replies import cards
from reasonscope.ui.selection import select, selected
from reasonscope.views import heads, spans
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.generations import Arm
from reasonscope.views.markup import md

ONE_HEAD = "One head"

run = shell.start("Heads", "Which attention heads carry a vector's effect to the answer.")
shell.require(run, "judged_arms", "heads")
patched = spans.vectors(run, "patched_replies")
task, vector, rest = choose_trial(run, spans.vectors(run), patched, clears=["item"])
if vector not in patched.get(task, ()):
    widgets.notice(heads.why_none(run, task, vector))
    st.stop()

compared = heads.compared(run, task, vector, patched[task])
about = {name: head_grids.about(run, task, name) for name in compared}
for name in [name for name in about if not about[name]["gridded"]]:
    widgets.notice(heads.unpatched(about.pop(name), name), "warning")
if vector not in about:
    st.stop()

own, preferences = head_grids.questions(run, task, vector)
question, other, reason = own, None, heads.no_preference(run, own)
if preferences:
    reason, row = heads.raised(run, task, vector), rest.container(horizontal=True)
    topics = ["Preference", heads.topic(own)] if reason else [heads.topic(own), "Preference"]
    topic = choose("question", "Question", topics, buttons=True, within=row, clears=["head"])
    other = preferences[0]
    if topic == "Preference":
        named = {str(each.preference): each for each in preferences}
        chosen = choose(
            "preference", "For", named, describe=heads.option, within=row, clears=["head"]
        )
        question, other = named[chosen], own

shown = heads.Grids(run, question, list(about))
# A click on the other vector's grid must not switch to the question that its verdict raises.
asked = {"question": heads.topic(question), "preference": question.preference}


def show_grid(exhibit: Exhibit, of: str) -> None:
    """Shows a grid whose cells open a head of the vector `of`."""

    def open_head(cell: pd.Series) -> None:
        head = head_grids.name(int(cell["Layer"]), int(cell["Head"]))
        select(task=task, vector=of, head=head, view=None, item=None, **asked)

    cells, head = head_grids.ranked(shown.grids[of]), selected("head")
    # A click on the marked cell does nothing, so it is marked only while its items are on show.
    is_open = of == vector and head in cells.index and selected("view") in (None, ONE_HEAD)
    widgets.show(exhibit, open_head, dict(cells.loc[head, ["Layer", "Head"]]) if is_open else None)


if reason:
    st.markdown(md(reason))
st.caption(md(f"{heads.how(question)} ★: it stands out. Click a cell for its items."))
terms.explain(reason, heads.how(question))
for column, name in zip(st.columns(len(shown.grids)), shown.grids, strict=True):
    with column:
        show_grid(shown.of(name), name)
if other:
    also = heads.finding(other, head_grids.grid(run, other, vector))
    st.markdown(md(f"The other question, {heads.topic(other)}, finds for {vector}: {also}."))


def one_head() -> None:
    ranked = head_grids.ranked(shown.grids[vector])
    labels = {head: head + " ★" * starred for head, starred in ranked["Stands out"].items()}
    head = choose("head", "Head", labels, describe=labels.get, width=260)
    exhibit = shown.one_head(vector, ranked.loc[head])
    picked = widgets.pick(exhibit, item="Item")
    item = (exhibit.table.iloc[0] if picked is None else picked)["Item"]
    cards(run, Arm(task, "test", vector, about[vector]["strength"]), [item])


def refinement() -> None:
    left, right = st.columns(2)
    with left:
        show_grid(shown.refined_minus_naive(), vector)
    with right:
        widgets.show(shown.turnover())


views = {ONE_HEAD: one_head, "All heads at once": lambda: widgets.show(shown.all_heads(vector))}
if len(shown.difference):
    views["Refined against naive"] = refinement
views[choose("view", "Show", views, buttons=True)]()
