"""Scores against steering strength. A point opens its generations."""

import streamlit as st

from reasonscope.ui import generation_widgets, shell, widgets
from reasonscope.views import charts, generations, score_tables, wording
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm

ITEMS_SHOWN = 3
SPLITS = {"test": "Test", "dev": "Dev, where the strength is chosen"}

run = shell.start("Strength", "How the score and the replies change as a vector is turned up.")
shell.require(run, "effects", "sweep")
swept = score_tables.swept(run)
if not swept:
    widgets.notice("No vector was tried at several strengths. Overview has this run's notes.")
    st.stop()

task, vector, beside = shell.choose_trial(swept)
curves = {split: score_tables.curves(run, task, vector, split) for split in SPLITS}
own = {split: data[data["Vector"] == vector] for split, data in curves.items()}
with beside:
    splits = [split for split in SPLITS if len(own[split])]
    fullest = max(splits, key=lambda split: len(own[split]))
    split = shell.choose(
        "split", "Items", splits, default=fullest, describe=SPLITS.__getitem__, buttons=True
    )
family, curve = curves[split], own[split]

measure = score_tables.score_name(run, task)
floor = run.value("SELECT floor FROM tasks WHERE task = ?", [task])
family = family.rename(columns={"Score": measure})
point = widgets.figure(
    charts.curve(
        family,
        "Strength",
        measure,
        "Score from",
        "Score to",
        colour="Vector",
        baseline=next(iter(curve["Score"][curve["Strength"] == 0]), None),
        ring="Chosen on dev",
        y_format=".0%",
        pick=True,
    ),
    family,
    title=score_tables.curve_title(curve, measure, split),
    how="Bands are 95% intervals, the dashed line is unsteered, and the ring marks the strength "
    "chosen on dev. Click a point to read its replies.",
    name="strength",
    note=f"{run.run['model']}, {wording.extent(curve['Items'], ',')} {split} items, greedy "
    "decoding. A reply without an answer scores 0."
    + (f" A reply with no content scores {floor:.0%}." if floor else ""),
)
if point is not None:
    shell.select_once(vector=point["Vector"], strength=point["Strength"])

chosen = next(iter(curve["Strength"][curve["Chosen on dev"]]), None)
with st.container(horizontal=True, vertical_alignment="bottom"):
    strength = shell.choose(
        "strength",
        "Replies at strength",
        curve["Strength"],
        default=chosen,
        describe=lambda value: cell(value, "g"),
        buttons=True,
    )
    if st.button("Open them all in Examples", icon=":material/forum:"):
        shell.go("examples", task=task, vector=vector, strength=strength, split=split)
arm = Arm(task, split, vector, strength) if strength else Arm(task, split)
found = generations.find(run, arm)
widgets.heading(generations.summary(arm, found), "Fixed and broken items come first, in turn.")
generation_widgets.cards(run, arm, generations.telling(found, ITEMS_SHOWN))

widgets.table(
    score_tables.by_strength(curve),
    title=score_tables.health_title(curve),
    how="A score that moves with the last two columns may reflect format, not reasoning.",
    name="strengths",
    note="What is added is the raw coefficient times the stored weights. For an extracted vector, "
    "its length is the strength times the median residual norm.",
    formats=score_tables.FORMATS,
)
with st.expander("Answers found and replies cut off, as a chart", on_change="rerun") as drawn:
    if drawn.open:
        health = score_tables.reply_health(curve)
        axes = "Strength", "Share of replies"
        widgets.figure(
            charts.curve(health, *axes, colour="Replies", y_format=".0%", y_domain=(0, 1)),
            health,
            title=score_tables.health_title(curve),
            how="A reply is cut off when it hits the token limit.",
            name="replies",
        )
