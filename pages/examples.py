"""The replies behind every number."""

from dataclasses import replace
from functools import partial

import streamlit as st

from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.ui.replies import cards
from reasonscope.ui.selection import selected
from reasonscope.vectors import UNSTEERED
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
FOLDED = ("variant", "sample", "against", "category", "first")

run = shell.start("Examples", "What the model wrote, with and without steering.")
shell.require(run, "replies", "sweep")

arms, item = generations.arms(run), selected("item")
vectors = {str(task): [*own.unique()] for task, own in arms.groupby("task", sort=False)["arm"]}
tasks, names, splits, strengths = st.columns([3, 4, 2, 2])
with controls.expander("filters", "More filters", any(map(selected, FOLDED)), type="compact"):
    more = st.container(horizontal=True)
with st.container(horizontal=True, vertical_alignment="bottom"):
    outcomes, search_box = st.container(width="content"), st.container(width=220)

task = controls.choose_task(run, vectors, within=tasks)
vector = controls.choose_vector(run, task, vectors[task], within=names)
# Every vector is at strength 0 in the unsteered replies.
own = arms[(arms["task"] == task) & arms["arm"].isin([vector, UNSTEERED])]
steered, item_split = own[own["arm"] == vector], generations.split_of(run, task, item)
clears = [*FOLDED, "item", "outcome"]
split = choose("split", "Split", steered["split"], default=item_split, within=splits, clears=clears)
steered, clears = steered[steered["split"] == split], ["strength", "sample", "against", "first"]
with more:
    variant = choose("variant", "Prompt", steered["variant"], describe=PROMPTS.get, clears=clears)
own = own[(own["split"] == split) & (own["variant"] == variant)]
tried = sorted(set(own["strength"]))
with strengths:
    usual = next(iter(own["strength"][own["chosen"]]), max(tried, key=abs))
    signed = partial(cell, spec="g")
    strength = choose("strength", "Strength", tried, default=usual, describe=signed, clears=clears)
with more:
    first = "Likelihood" if scores.by_likelihood(run, task) else "Greedy"
    samples = {k: f"Sample {k}" if k else first for k in own["sample"][own["strength"] == strength]}
    sample = choose("sample", "Decoding", samples, describe=samples.get, clears=clears[2:])
    arm = Arm(task, split, vector if strength else UNSTEERED, strength, variant, sample)
    rivals = generations.rivals(arms, arm)
    labels = {UNSTEERED: UNSTEERED} | {name: rival.label for name, rival in rivals.items()}
    rival = choose("against", "Compared with", labels, describe=labels.get, clears=["first"])
    against = rivals.get(rival)

    members = generations.categories(run, task, split)
    category = choose("category", "Category", ["All", *members])
    found = generations.find(run, arm, against=against)
    total = max(1, len(found))
    found = found.head(controls.number("first", "Only the first items", total, 1, total))
if category in members:
    found = found[found["item_id"].isin(members[category])]
possible = generations.outcomes(run, task, found)
with search_box:
    label = "Search prompts and replies"
    search = controls.text("search", label, icon=":material/search:", max_chars=200).strip()
if search:
    found = found.merge(generations.find(run, arm, search, against)[["item_id"]])
counts = {name: f"{name.capitalize()} ({found[name].sum():,})" for name in possible}
outcome = choose("outcome", "Outcome", counts, describe=counts.get, buttons=True, within=outcomes)

among = f" in {category}" * (category in members) + ", among the search's matches" * bool(search)
widgets.heading(
    generations.summary(run, arm, found, against) + among if len(found) else "No item matches",
    "A fixed reply scores higher than the one it is compared with, and a broken one lower. "
    "The highlighted text is the answer that was scored.",
)
listing = st.container()
shown = list(controls.paginate(found["item_id"][found[outcome]].tolist(), ITEMS_A_PAGE))
with listing:
    if not shown:
        widgets.notice("No reply matches. Try another outcome, or a shorter search.")
    if item and not generations.replies(run, [arm], [item])[item]:
        lacking = f"The item “{item}” is not here: {arm.label} has no {split} reply to it."
        widgets.notice(f"{lacking} These are the other items.", "warning")
    elif item and item not in shown:
        st.caption("The first item is your selection, shown whatever the filters.")
        shown.insert(0, item)
    every = [replace(arm, arm=vector, strength=s) if s else arm.baseline for s in tried]
    every += [against or arm, arm, replace(arm.baseline, variant="strong")]
    cards(run, arm, shown, every, against)
