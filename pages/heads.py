"""Which attention heads carry a vector's effect. A cell opens its items."""

import pandas as pd
import streamlit as st

from reasonscope import charts, generation_widgets, heads, refinement_tables, shell, spans, widgets
from reasonscope.generations import Arm

run = shell.start("Heads", "Which attention heads carry a vector's effect to the answer.")
shell.require(run, "patched_replies", "heads")
patched = spans.vectors(run, "patched_replies")
task, vector, _ = shell.choose_trial(patched)

about = {name: heads.about(run, task, name) for name in heads.compared(task, vector, patched[task])}
grids = {name: heads.grid(run, task, name) for name in about}
for name in [name for name, grid in grids.items() if grid.empty]:
    widgets.notice(heads.unpatched(about[name], name), "warning")
    del grids[name]
if not grids:
    st.stop()
difference = heads.grid(run, task, heads.refined_of(task), task) if len(grids) == 2 else None
limit = pd.concat([*grids.values(), difference])["Effect"].abs().max()
measure, spec = about[vector]["measure"], heads.number_format(limit)
signed = measure == heads.LOGITS


def heatmap(grid: pd.DataFrame, name: str, of: str, value: str, signed: bool, **words: str) -> None:
    grid = grid.rename(columns={"Effect": value})
    chart = charts.heatmap(
        grid, "Head", "Layer", value, signed=signed, limit=limit, value_format=spec, pick=True
    )
    clicked = widgets.figure(chart, grid, name=name, **words)
    head = None if clicked is None else heads.name(clicked["Layer"], clicked["Head"])
    # Each chart goes on reporting its last click, so only a change counts.
    before, st.session_state[f"last-{name}"] = st.session_state.get(f"last-{name}"), head
    if head and head != before:
        shell.select(head=head, vector=of, view=None)
        st.rerun()


st.caption(f"{heads.HOW[measure]} Click a cell for its items.")
for n, (column, (name, grid)) in enumerate(zip(st.columns(len(grids)), grids.items(), strict=True)):
    with column:
        heatmap(
            grid,
            f"heads-{n}",
            name,
            "Effect of undoing",
            signed,
            title=heads.role(name, task) + heads.concentration(grid, signed),
            how=Arm(task, "test", name, about[name]["strength"]).label,
            note=f"{about[name]['steered']:,} of {about[name]['items']:,} answered replies have a "
            f"steered position before the answer. {heads.certainty(grid, signed)}",
        )

vector = vector if vector in grids else next(iter(grids))


def one_head() -> None:
    ranked = heads.top(grids[vector], None)
    with st.container(width=260):
        head = shell.choose("head", "Head, largest effect first", ranked.index)
    mean = ranked.loc[head]
    items = heads.items(run, task, vector, int(mean["Layer"]), int(mean["Head"]))
    picked = widgets.table(
        items,
        title=f"Under {vector}, {head} has a mean effect of {heads.estimate(mean, spec)}",
        how="Its effect on each item. Select a row to read that item's replies.",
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
        naive, refined = grids.values()
        widgets.table(
            heads.turnover(naive, refined),
            title=heads.turnover_title(naive, refined, signed),
            how="Heads are ranked by the size of their mean effect. With few items, the ranks are "
            "uncertain too.",
            name="heads-turnover",
            formats=dict.fromkeys(["Naive", "Refined"], spec),
        )


def all_heads() -> None:
    controls = heads.controls(run, task, list(grids))
    widgets.figure(
        charts.intervals(
            controls, "Control", "Effect", "From", "To", colour="Vector", value_format=".3~r"
        ),
        controls,
        title=heads.controls_title(controls),
        how="Where the two are close, the vector acts through attention. The rest goes straight "
        "through the residual stream and the MLPs at the answer's position.",
        name="heads-controls",
        note=f"{run.run['model']}, {measure}, 95% intervals.",
    )


@shell.panel
def below() -> None:
    views = {"One head": one_head, "All heads at once": all_heads}
    if difference is not None and len(difference):
        views["Refined against naive"] = refinement
    views[shell.choose("view", "Show", views, buttons=True)]()


below()
