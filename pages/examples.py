"""The replies behind every number."""

import math
from dataclasses import replace

import streamlit as st

from reasonscope.ui import generation_widgets, shell, widgets
from reasonscope.views import generations
from reasonscope.views.formats import cell
from reasonscope.views.generations import OUTCOMES, Arm

ITEMS_A_PAGE = 5
PROMPTS = {
    "weak": "Weak (evaluation)",
    "strong": "Strong",
    "swapped": "Options swapped",
    "crossed": "Another question",
}

run = shell.start("Examples", "What the model wrote, with and without steering.")
shell.require(run, "replies", "sweep")

arms = generations.arms(run)
filters = st.columns([3, 4, 2, 3, 2, 2])
with filters[0]:
    task = shell.choose("task", "Task", arms["task"])
arms = arms[arms["task"] == task]
with filters[1]:
    vector = shell.choose("vector", "Vector", arms["arm"])
arms = arms[arms["arm"] == vector]
item = shell.selected("item")
item_split = generations.split_of(run, task, item)
with filters[2]:
    split = shell.choose("split", "Split", arms["split"], default=item_split)
arms = arms[arms["split"] == split]
with filters[3]:
    variant = shell.choose("variant", "Prompt", arms["variant"], describe=PROMPTS.__getitem__)
arms = arms[arms["variant"] == variant]
strengths = sorted({0.0, *arms["strength"]})
with filters[4]:
    chosen = next(iter(arms["strength"][arms["chosen"]]), None)
    strength = shell.choose(
        "strength", "Strength", arms["strength"], default=chosen, describe=lambda s: cell(s, "g")
    )
with filters[5]:
    samples = arms["sample"][arms["strength"] == strength]
    sample = shell.choose(
        "sample", "Decoding", samples, describe=lambda k: f"Sample {k}" if k else "Greedy"
    )
arm = Arm(task, split, vector, strength, variant, sample)

outcomes, search_box = st.columns([5, 3])
search = search_box.text_input(
    "Search the prompts and replies",
    key="search",
    bind="query-params",
    icon=":material/search:",
    max_chars=200,
)
found = generations.find(run, arm, search.strip())
with outcomes:
    outcome = shell.choose(
        "outcome",
        "Outcome",
        OUTCOMES,
        describe=lambda name: f"{name.capitalize()} ({found[name].sum():,})",
        buttons=True,
    )
matches = found["item_id"][found[outcome]]

widgets.heading(
    generations.summary(arm, found) + ", among the search's matches" * bool(search.strip())
    if len(found)
    else "No item matches the search",
    "Fixed and broken replies score higher and lower than the unsteered one beside them. "
    "The highlighted text is the answer that was scored.",
)
listing = st.container()
pages = math.ceil(len(matches) / ITEMS_A_PAGE)
page = st.pagination(pages, key=f"page-{arm}-{outcome}-{search}") if pages > 1 else 1
shown = matches.iloc[(page - 1) * ITEMS_A_PAGE : page * ITEMS_A_PAGE].tolist()
with listing:
    if not shown:
        widgets.notice("No reply matches. Try another outcome, or a shorter search.")
    if item and item_split == split and item not in shown:
        st.caption("The first item is your selection, shown whatever the filters.")
        shown.insert(0, item)
    every = [replace(arm, strength=s) if s else arm.baseline for s in strengths]
    generation_widgets.cards(
        run, arm, shown, [*every, arm, replace(arm.baseline, variant="strong")]
    )
