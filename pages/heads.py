"""Which attention heads carry a vector's effect. A cell opens its items."""

import pandas as pd
import streamlit as st

from reasonscope.evidence import head_grids
from reasonscope.ui import generation_widgets, shell, widgets
from reasonscope.views import charts, heads, refinement_tables, spans
from reasonscope.views.generations import Arm
from reasonscope.views.markup import md

run = shell.start("Heads", "Which attention heads carry a vector's effect to the answer.")
shell.require(run, "patched_replies", "heads")
patched = spans.vectors(run, "patched_replies")
task, vector, rest = shell.choose_trial(patched)

about = {
    v: head_grids.about(run, task, v) for v in head_grids.compared(task, vector, patched[task])
}
for name in [name for name in about if not about[name]["gridded"]]:
    widgets.notice(heads.unpatched(about.pop(name), name), "warning")
if not about:
    st.stop()
vector = vector if vector in about else next(iter(about))

own, preferences = head_grids.questions(run, task, vector)
question, other, reason = own, None, heads.no_preference(run, own)
if preferences:
    reason, (left, right) = heads.raised(run, task, vector), rest.columns([3, 2])
    topics = ["Preference", heads.topic(own)] if reason else [heads.topic(own), "Preference"]
    with left:
        topic = shell.choose("question", "Question", topics, buttons=True)
    other = preferences[0]
    if topic == "Preference":
        named = {str(each.preference): each for each in preferences}
        with right:
            chosen = shell.choose("preference", "For", named, describe=heads.option)
        question, other = named[chosen], own

grids = {name: head_grids.grid(run, question, name) for name in about}
grids = {name: grid for name, grid in grids.items() if len(grid)}  # one may lack a rare option
refined = head_grids.refined_of(task)
difference = head_grids.grid(run, question, refined, task) if len(grids) == 2 else None
limit = pd.concat([*grids.values(), difference])["Effect"].abs().max()
measure, spec = about[vector]["measure"], heads.number_format(limit)
# A click on the other vector's grid must not switch to the question that its verdict raises.
asked = {"question": heads.topic(question), "preference": question.preference}


def heatmap(grid: pd.DataFrame, name: str, of: str, value: str, signed: bool, **words: str) -> None:
    grid = grid.rename(columns={"Effect": value})
    chart = charts.heatmap(
        grid,
        "Head",
        "Layer",
        value,
        signed=signed,
        limit=limit,
        star="Stands out",
        value_format=spec,
        pick=True,
    )
    clicked = widgets.figure(chart, grid, name=name, **words)
    head = None if clicked is None else head_grids.name(clicked["Layer"], clicked["Head"])
    # Each chart goes on reporting its last click, so only a change counts.
    before, st.session_state[f"last-{name}"] = st.session_state.get(f"last-{name}"), head
    if head and head != before:
        shell.select(head=head, vector=of, view=None, **asked)
        st.rerun()


if other:
    also = heads.finding(other, head_grids.grid(run, other, vector))
    reason += f" Under {heads.topic(other)}, for {vector}: {also}."
st.markdown(md(reason.strip()))
st.caption(md(f"{heads.how(question)} ★: it stands out. Click a cell for its items."))
for n, (column, (name, grid)) in enumerate(zip(st.columns(len(grids)), grids.items(), strict=True)):
    with column:
        heatmap(
            grid,
            f"heads-{n}",
            name,
            "Effect of undoing",
            question.signed,
            title=heads.role(name, task) + heads.finding(question, grid),
            how=f"{Arm(task, 'test', name, about[name]['strength']).label}. "
            + heads.mixed(run, question, name),
            note=f"{heads.removal(run, question, name)} {heads.figures(grid, question.signed)} "
            f"{about[name]['steered']:,} of "
            f"{about[name]['items']:,} answered replies have a steered position before the answer.",
        )


def one_head() -> None:
    ranked = head_grids.ranked(grids[vector])
    starred = set(ranked.index[ranked["Stands out"]])
    with st.container(width=260):
        head = shell.choose(
            "head", "Head", ranked.index, describe=lambda head: head + " ★" * (head in starred)
        )
    mean = ranked.loc[head]
    items = head_grids.items(run, question, vector, int(mean["Layer"]), int(mean["Head"]))
    picked = widgets.table(
        items,
        title=f"Under {vector}, {head} has a mean effect of {heads.estimate(mean, spec)}",
        how=f"Its effect on {heads.subject(question)}, item by item. Select a row to read that "
        "item's replies.",
        name="head-items",
        note=heads.rounding(run, measure),
        formats=dict.fromkeys(items.columns[1:4], spec),
        pick=True,
    )
    carried = items[items["Item"] == shell.selected("item")]
    item = ((carried if len(carried) else items).iloc[0] if picked is None else picked)["Item"]
    if picked is not None:
        shell.select(task=task, item=item)
    generation_widgets.cards(run, Arm(task, "test", vector, about[vector]["strength"]), [item])


def refinement() -> None:
    left, right = st.columns(2)
    with left:
        heatmap(
            difference,
            "heads-difference",
            vector,
            "Refined − naive",
            True,
            title=heads.difference_title(difference, spec),
            how="Refined minus naive, item by item, on the same colour scale. "
            + refinement_tables.confound(run, task),
            note=heads.certainty(difference),
        )
    with right:
        widgets.table(
            head_grids.turnover(*grids.values()),
            title=heads.turnover_title(*grids.values()),
            how="Heads are ranked by the size of their mean effect. With few items, the ranks are "
            "uncertain too.",
            name="heads-turnover",
            formats=dict.fromkeys(["Naive", "Refined"], spec),
        )


def all_heads() -> None:
    controls = head_grids.controls(run, question, list(grids))
    widgets.figure(
        charts.intervals(
            controls, "Control", "Effect", "From", "To", colour="Vector", value_format=".3~r"
        ),
        controls,
        title=heads.controls_title(controls, vector),
        how="Where the two are close, the vector acts through attention. The rest goes straight "
        "through the residual stream and the MLPs at the answer's position.",
        name="heads-controls",
        note=f"{run.run['model']}, {measure} in {heads.subject(question)}, 95% intervals.",
    )


@shell.panel
def below() -> None:
    views = {"One head": one_head, "All heads at once": all_heads}
    if difference is not None and len(difference):
        views["Refined against naive"] = refinement
    views[shell.choose("view", "Show", views, buttons=True)]()


below()
