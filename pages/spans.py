"""The words that a vector makes likelier. A phrase opens the replies that it wins."""

import streamlit as st

from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.replies import send_to_live
from reasonscope.views import generations, markup, spans
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm

REPLIES_SHOWN = 6

run = shell.start("Spans", "Which words a vector makes likelier in the replies that it steers.")
shell.require(run, "judged_arms", "spans")
task, vector, _ = controls.choose_trial(run, spans.vectors(run))
if reason := spans.why_none(run, task, vector):
    widgets.notice(reason)
    st.stop()

phrases, phrase = spans.phrases(run, task, vector), None
if phrases.table.empty:
    widgets.notice(f"{phrases.title}.")
elif (clicked := widgets.pick(phrases, phrase="Phrase")) is not None:
    phrase = clicked["Phrase"]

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
        st.html(markup.shaded(reply["pieces"], reply["shifts"], limit, label, span))
        send_to_live(arm, reply["item_id"])
