"""Scores against steering strength. A point opens its generations."""

import pandas as pd
import streamlit as st

from reasonscope.ui import controls, selection, shell, widgets
from reasonscope.ui.controls import choose, choose_trial
from reasonscope.ui.replies import cards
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

task, vector, beside = choose_trial(run, swept)
curves = {split: scores.curves(run, task, vector, split) for split in SPLITS}
own = {split: data[data["Vector"] == vector] for split, data in curves.items()}
sizes = {split: len(curve) for split, curve in own.items() if len(curve)}
with beside:
    fullest = max(sizes, key=sizes.__getitem__)
    style = {"describe": SPLITS.get, "buttons": True, "clears": ["strength"]}
    split = choose("split", "Items", sizes, default=fullest, **style)
curve = own[split]


def open_point(point: pd.Series) -> None:
    # Every curve passes through the unsteered point, so that one is no choice of vector.
    clicked = point["Vector"] if point["Strength"] else vector
    selection.select(task=task, vector=clicked, split=split, strength=point["Strength"])


chosen = next(iter(curve["Strength"][curve["Chosen on dev"]]), None)
marked = {"Vector": vector, "Strength": selection.selected("strength")}
widgets.show(scores.by_strength(run, curves[split], task, vector, split), open_point, marked)
widgets.show(further_scores.by_strength(run, task, vector, split))

with st.container(horizontal=True, vertical_alignment="bottom"):
    labels = {strength: cell(strength, "g") for strength in curve["Strength"]}
    strength = choose(
        "strength", "Replies at strength", labels, default=chosen, describe=labels.get, buttons=True
    )
    shown = {"task": task, "vector": vector, "strength": strength, "split": split}
    selection.link("examples", "Open them all in Examples", ":material/forum:", **shown)
arm = Arm(task, split, vector, strength) if strength else Arm(task, split)
found = generations.find(run, arm)
widgets.heading(generations.summary(run, arm, found), "Fixed and broken items come first, in turn.")
cards(run, arm, generations.telling(found, ITEMS_SHOWN))

with controls.expander("figures", "The figures at every strength") as is_open:
    if is_open and scores.by_likelihood(run, task):
        widgets.show(scores.strengths(curve))
    elif is_open:
        widgets.show_all(scores.answers_found(curve))
