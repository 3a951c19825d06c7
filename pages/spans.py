"""The words that a vector makes likelier. A phrase opens the replies that it wins."""

import streamlit as st

from reasonscope.evidence.phrases import LONGEST
from reasonscope.ui import shell, widgets
from reasonscope.views import charts, generations, spans
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm

REPLIES_SHOWN = 6

run = shell.start("Spans", "Which words a vector makes likelier in the replies that it steers.")
shell.require(run, "spans")
task, vector, _ = shell.choose_trial(spans.vectors(run))

phrases, title, clicked = spans.phrases(run, task, vector), spans.sentence(run, task, vector), None
if phrases.empty:
    widgets.notice(f"{title}.")
else:
    clicked = widgets.figure(
        charts.intervals(phrases, "Phrase", "Share of replies", value_format=".0%", pick=True),
        phrases,
        title=title,
        how=f"A reply's phrase is the run of at most {LONGEST} tokens whose log-probability "
        "steering raised most. Click a bar for its replies.",
        name="phrases",
        note=f"{run.run['model']}, greedy test replies at the strength chosen on dev.",
    )

phrase = None if clicked is None else clicked["Phrase"]
replies = spans.replies(run, task, vector, phrase, REPLIES_SHOWN)
limit = max(abs(shift) for reply in replies for shift in reply["shifts"])
arm = Arm(task, "test", vector, replies[0]["strength"])
items = generations.items(run, arm, [reply["item_id"] for reply in replies])
widgets.heading(
    f"Replies in which “{phrase}” gains most" if phrase else "The replies with the largest gains",
    f"{spans.HOW} The deepest colour is {limit:.2g} nats.",
)
for reply in replies:
    messages = items[reply["item_id"]]["messages"]
    left, right = st.container(border=True).columns(2)
    with left:
        widgets.text(messages[-1]["content"], f"Item {reply['item_id']}")
    with right:
        label = f"{arm.label}: the span gains {cell(reply['total'], '.2f')}"
        span = (reply["start"], reply["stop"]) if reply["phrase"] else None
        widgets.tokens(reply["pieces"], reply["shifts"], limit, label, span)
        shell.send_to_live(messages, reply["item_id"], vector, arm.strength)
