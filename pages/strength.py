"""Scores against steering strength. A point opens its generations."""

import streamlit as st

from reasonscope.ui import shell, widgets
from reasonscope.ui.replies import cards
from reasonscope.ui.selection import choose, choose_trial, go, select_once
from reasonscope.views import further_scores, generations, scores
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm

ITEMS_SHOWN = 3
SPLITS = {"test": "Test", "dev": "Dev, where the strength is chosen"}

run = shell.start("Strength", "How the score and the replies change as a vector is turned up.")
shell.require(run, "effects", "sweep")
swept = scores.swept(run)
if not swept:
    widgets.notice("No vector was tried at several strengths. Overview has this run's notes.")
    st.stop()

task, vector, beside = choose_trial(swept)
curves = {split: scores.curves(run, task, vector, split) for split in SPLITS}
own = {split: data[data["Vector"] == vector] for split, data in curves.items()}
sizes = {split: len(curve) for split, curve in own.items() if len(curve)}
with beside:
    fullest = max(sizes, key=sizes.__getitem__)
    split = choose("split", "Items", sizes, default=fullest, describe=SPLITS.get, buttons=True)
curve = own[split]

point = widgets.show(scores.by_strength(run, curves[split], task, vector, split))
if point is not None:
    select_once(vector=point["Vector"], strength=point["Strength"])

widgets.show(further_scores.by_strength(run, task, vector, split))

chosen = next(iter(curve["Strength"][curve["Chosen on dev"]]), None)
with st.container(horizontal=True, vertical_alignment="bottom"):
    labels = {strength: cell(strength, "g") for strength in curve["Strength"]}
    strength = choose(
        "strength", "Replies at strength", labels, default=chosen, describe=labels.get, buttons=True
    )
    if st.button("Open them all in Examples", icon=":material/forum:"):
        go("examples", task=task, vector=vector, strength=strength, split=split)
arm = Arm(task, split, vector, strength) if strength else Arm(task, split)
found = generations.find(run, arm)
widgets.heading(generations.summary(run, arm, found), "Fixed and broken items come first, in turn.")
cards(run, arm, generations.telling(found, ITEMS_SHOWN))

if scores.by_likelihood(run, task):
    widgets.show(scores.strengths(curve))
    st.stop()
table, chart = scores.answers_found(curve)
widgets.show(table)
with st.expander("Answers found and replies cut off, as a chart", on_change="rerun") as drawn:
    if drawn.open:
        widgets.show(chart)
