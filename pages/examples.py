"""The replies behind every number."""

from dataclasses import replace
from functools import partial
from typing import Any

import streamlit as st

from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.ui.replies import cards
from reasonscope.ui.selection import selected
from reasonscope.views import generations, scores
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm

ITEMS_A_PAGE = 5
PROMPTS = {
    "weak": "Weak (evaluation)",
    "strong": "Strong",
    "swapped": "Options swapped",
    "crossed": "Another question",
}

run = shell.start("Examples", "What the model wrote, with and without steering.")
shell.require(run, "replies", "sweep")

arms, columns = generations.arms(run), iter(st.columns([3, 4, 2, 3, 2, 2]))


def narrow(key: str, label: str, column: str | None = None, **style: Any) -> Any:
    """Lets the reader choose among a column's values, and keeps only the arms with that value."""
    global arms
    values = arms[column or key]
    chosen = choose(key, label, values, within=next(columns), **style)
    arms = arms[values == chosen]
    return chosen


task, vector, item = narrow("task", "Task"), narrow("vector", "Vector", "arm"), selected("item")
item_split = generations.split_of(run, task, item)
split = narrow("split", "Split", default=item_split)
variant = narrow("variant", "Prompt", describe=PROMPTS.get)
strengths = sorted({0.0, *arms["strength"]})
chosen = next(iter(arms["strength"][arms["chosen"]]), None)
strength = narrow("strength", "Strength", default=chosen, describe=partial(cell, spec="g"))
first = "Likelihood" if scores.by_likelihood(run, task) else "Greedy"
sample = narrow("sample", "Decoding", describe=lambda k: f"Sample {k}" if k else first)
arm = Arm(task, split, vector, strength, variant, sample)

outcomes, search_box = st.columns([5, 3])
with search_box:
    label = "Search the prompts and replies"
    search = controls.text("search", label, icon=":material/search:", max_chars=200)
found = generations.find(run, arm, search.strip())
if members := generations.categories(run, task, split):
    category = choose("category", "Category", ["All", *members], width=320)
    found = found[found["item_id"].isin(members.get(category, found["item_id"]))]
possible = generations.outcomes(run, task, found)
counts = {name: f"{name.capitalize()} ({found[name].sum():,})" for name in possible}
outcome = choose("outcome", "Outcome", counts, describe=counts.get, buttons=True, within=outcomes)
matches = found["item_id"][found[outcome]]

widgets.heading(
    generations.summary(run, arm, found) + ", among the search's matches" * bool(search.strip())
    if len(found)
    else "No item matches the search",
    "Fixed and broken replies score higher and lower than the unsteered one beside them. "
    "The highlighted text is the answer that was scored.",
)
listing = st.container()
shown = list(controls.paginate(matches.tolist(), ITEMS_A_PAGE))
with listing:
    if not shown:
        widgets.notice("No reply matches. Try another outcome, or a shorter search.")
    if item and item_split == split and item not in shown:
        st.caption("The first item is your selection, shown whatever the filters.")
        shown.insert(0, item)
    every = [replace(arm, strength=s) if s else arm.baseline for s in strengths]
    cards(run, arm, shown, [*every, arm, replace(arm.baseline, variant="strong")])
