"""The words that a vector makes likelier. A phrase opens the replies that it wins."""

import streamlit as st

from reasonscope.ui import controls, selection, shell, widgets
from reasonscope.ui.replies import send_to_live
from reasonscope.views import generations, markup, spans
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm

REPLIES_A_PAGE = 6

run = shell.start("Spans", "Which words a vector makes likelier in the replies that it steers.")
shell.require(run, "judged_arms", "spans")
full = spans.wordy(run) or spans.vectors(run, "spans")  # a bare “Yes.” has no phrases to compare
task, vector, _ = controls.choose_trial(run, spans.vectors(run), full)
if reason := spans.why_none(run, task, vector):
    widgets.notice(reason)
    st.stop()

phrases, phrase = spans.phrases(run, task, vector), None
if phrases.table.empty:
    widgets.notice(f"{phrases.title}.")
elif (clicked := widgets.pick(phrases, phrase="Phrase")) is not None:
    phrase = clicked["Phrase"]

listing, ids = st.container(), spans.items(run, task, vector, phrase)
shown = list(controls.paginate(ids, REPLIES_A_PAGE))
replies = spans.replies(run, task, vector, shown)
limit = max(abs(shift) for reply in replies for shift in reply["shifts"])
arm = Arm(task, "test", vector, replies[0]["strength"])
items = generations.items(run, arm, shown)
with listing:
    count = f"{len(ids):,} {'reply' if len(ids) == 1 else 'replies'}"
    widgets.heading(
        f"“{phrase}” gains most in {count}" if phrase else f"{count}, the largest gains first",
        f"{spans.HOW} The deepest colour is {limit:.2g} nats.",
    )
    if phrase:
        every = {"phrase": None, "page": None}
        st.button("Show every reply", on_click=selection.select, kwargs=every, size="small")
    for reply in replies:
        left, right = st.container(border=True).columns(2)
        item = reply["item_id"]
        with left:
            widgets.text(items[item]["messages"][-1]["content"], f"Item {item}")
        with right:
            label = f"{arm.label}: the span gains {cell(reply['total'], '.2f')}"
            span = (reply["start"], reply["stop"]) if reply["phrase"] else None
            st.html(markup.shaded(reply["pieces"], reply["shifts"], limit, label, span))
            send_to_live(arm, item)
