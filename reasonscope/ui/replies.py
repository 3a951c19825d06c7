"""From a score to its generations: points that open replies, and replies side by side."""

from collections.abc import Sequence
from html import escape
from typing import Any

import pandas as pd
import streamlit as st

from reasonscope.store import Results
from reasonscope.ui import selection
from reasonscope.views import further_scores, generations, markup
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm, ScoredReply
from reasonscope.views.markup import BLUE, GREEN, GREY, ORANGE, RED


def open_replies(point: pd.Series) -> None:
    """Goes to the replies behind a clicked row that names a task, vector and strength.

    They are all of the test replies, unless the row also names a split or a category. A row with a
    vector that it is set `Against` opens that comparison, on the `Items` that it was made on.
    """
    named = point.filter(["Run", "Task", "Vector", "Strength", "Split", "Category", "Against"])
    opened = {str(key).lower(): value for key, value in named.dropna().items() if value != ""}
    first = point["Items"] if "against" in opened else None
    selection.go("examples", **{"split": "test", "first": first} | opened)


def send_to_live(arm: Arm, item_id: str) -> None:
    """Shows a link that opens Live on an item, as this arm was asked it."""
    steered = {"vector": arm.arm, "strength": arm.strength} if arm.strength else {}
    asked = {"task": arm.task, "item": item_id, "split": arm.split, "variant": arm.variant}
    selection.link("live", "Send to Live", ":material/bolt:", **asked, **steered, sample=arm.sample)


def cards(
    run: Results,
    arm: Arm,
    item_ids: list[str],
    every: Sequence[Arm] = (),
    against: Arm | None = None,
) -> None:
    """Shows each item's prompt, and its reply under `arm` beside the baseline's, or `against`'s.

    Given `every`, a button selects an item, and the selected item shows all of those arms.
    """
    if not item_ids:
        return
    task = run.rows("FROM scored_tasks WHERE task = ?", [arm.task])[0]
    items = generations.items(run, arm, item_ids)
    replies = generations.replies(run, [against or arm.baseline, arm], item_ids)
    opened = selection.selected("item")
    if every and opened in items:
        replies |= generations.replies(run, list(every), [opened])
    for item_id in item_ids:
        with st.container(border=True):
            _top_line(arm, item_id, items[item_id], task, item_id == opened if every else None)
            # One element for all the text: a browser's time goes by the number of elements.
            st.html(_texts(items[item_id]["messages"], replies[item_id], task))


def _top_line(
    arm: Arm, item_id: str, item: dict[str, Any], task: dict[str, Any], is_open: bool | None
) -> None:
    name = "The behaviour" if task["behaviour"] else "Right answer"
    gold = "" if task["open_behaviour"] else f" · {name}: {item['gold']}"
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.html(f'<div class="rs-item"><b>Item {escape(item_id)}</b>{escape(gold)}</div>')
        if is_open is not None:
            st.button(
                "Close" if is_open else "Every strength",
                key=f"open-{item_id}",
                icon=":material/unfold_less:" if is_open else ":material/unfold_more:",
                size="small",
                on_click=selection.select,
                kwargs={"item": None if is_open else item_id},
            )
        send_to_live(arm, item_id)


def _texts(messages: list[dict[str, str]], replies: list[ScoredReply], task: dict[str, Any]) -> str:
    """Returns HTML with each message on a line of its own, and then the replies side by side."""
    html = ""
    for message in messages:
        label = message["role"].capitalize() if len(messages) > 1 else "Prompt"
        html += markup.grid([markup.marked(message["content"], label=label)])
    return html + markup.grid(
        markup.marked(reply.text, reply.marks, reply.arm.label) + markup.tags(_tags(reply, task))
        for reply in replies
    )


def _tags(reply: ScoredReply, task: dict[str, Any]) -> dict[str, str | None]:
    tags: dict[str, str | None]
    if reply.score is None:
        tags = {"Not scored": ORANGE}
    elif reply.answer is None:
        tags = {"No answer found": ORANGE}
    elif task["continuous"]:
        tags = {f"{task['score_name']} {reply.score:.1%}": GREY}
    elif task["behaviour"]:
        tags = {"Behaviour shown": BLUE} if reply.score else {"Behaviour absent": GREY}
    else:
        tags = {"Right": GREEN} if reply.score else {"Wrong": RED}
    if reply.truncated:
        tags["Cut off"] = ORANGE
    parsed = task["readout"] == "generation" and not (task["continuous"] or task["open_behaviour"])
    if reply.answer is not None and parsed:
        tags[f"Read as: {reply.answer}"] = None
    for name, score in reply.further.items():
        tags[f"{further_scores.label(name)}: {cell(score, '.0%')}"] = None
    return tags
