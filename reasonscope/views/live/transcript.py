"""A conversation as HTML: each message, and under it the unsteered and the steered reply."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from reasonscope.clients.live_client import Json, StreamedReply
from reasonscope.clients.live_conversation import Conversation, Turns, beginnings
from reasonscope.evidence.phrases import describe
from reasonscope.views import markup
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.live.sent import Sent
from reasonscope.views.live.setup import Setup
from reasonscope.views.markup import GREEN, ORANGE
from reasonscope.views.wording import counted

Marks = list[tuple[int, int]]

PROJECTION, EFFECT, DIFFERENCES = "projection", "effect", "differences"
ROUTES = {PROJECTION: "/v1/projections", EFFECT: "/v1/shifts"}
_SHARED_WORDS = 3  # fewer in a row are a coincidence
_FULLY_MATCHED_WORDS = 300


class Scale(NamedTuple):
    """The projection that has no colour, and the distance from it that has the deepest."""

    centre: float
    limit: float


def readings(setup: Setup, shade: str) -> list[tuple[str, Turns, float]]:
    """Returns what `Conversation.inspect` must be asked for a shading, the latest turn first."""
    sides = {PROJECTION: [setup.strength, 0.0], EFFECT: [setup.strength] * bool(setup.strength)}
    return [
        (ROUTES[shade], turns, strength)
        for turns in reversed(beginnings(setup.turns))
        for strength in dict.fromkeys(sides.get(shade, []))
    ]


def scale(conversation: Conversation, setup: Setup) -> Scale | None:
    """Returns one scale for all the projections on show. Its centre ignores the steered side.

    The residual stream has an offset along most directions, so 0 would tint every token alike.
    """
    plain, every = list[float](), list[float]()
    for path, turns, strength in readings(setup, PROJECTION):
        if found := conversation.inspected(path, turns, strength):
            shown = [found["messages"][-1], (found["reply_start"], None)]
            values = [value for span in shown for value in found["projections"][slice(*span)]]
            every += values
            plain += [] if strength else values
    if not plain:
        return None
    centre = float(np.median(plain))
    # A base model's first token is an outlier, which would leave the others pale.
    return Scale(centre, float(np.quantile(np.abs(np.array(every) - centre), 0.97)))


def legend(setup: Setup, shade: str, found: Scale | None) -> str:
    """Returns how to read a shading."""
    if shade == DIFFERENCES:
        return "Highlights mark where the two replies differ."
    if shade == EFFECT:
        return (
            "Steering made the blue tokens likelier and the orange ones less likely. The phrase "
            "that it favoured most is underlined."
        )
    typical = f" ({cell(found.centre, '+.3g')})" if found else ""
    return (
        f"Each token is shaded by its projection on {setup.label}: how far its activations reach "
        f"along that direction, read without steering. Blue is above the unsteered median{typical} "
        "and orange is below. Point at a token for its value."
    )


def turns_html(
    conversation: Conversation, setup: Setup, shade: str, sent: Sent | None, busy: bool
) -> list[str]:
    """Returns a block for each turn. A shading that has not been read yet is left out."""
    colours = scale(conversation, setup) if shade == PROJECTION else None
    sides, blocks = list(dict.fromkeys([0.0, setup.strength])), []
    for turns in beginnings(setup.turns):
        read = {s: conversation.inspected(ROUTES.get(shade, ""), turns, s) for s in sides}
        replies = [conversation.reply(turns, strength) for strength in sides]
        marks = differences(replies[0].text, replies[-1].text) if shade == DIFFERENCES else ([], [])
        cells = []
        for strength, reply, marked in zip(sides, replies, marks, strict=False):
            label, tags = setup.label_at(strength), dict[str, str | None]()
            text = reply.text + "…" * (not reply.finish and (busy or not reply.text))
            html = _shaded_reply(read[strength], colours, label) or markup.marked(
                text, marked, label
            )
            if setup.options and len(turns) == 1:
                start = ", after a given start" * bool(setup.prefill)
                tags[f"The likeliest of {counted(len(setup.options), 'option')}{start}"] = None
            if reply.finish == "length":
                tags["Cut off at the token limit"] = None
            elif not (reply.finish or busy):
                tags["Stopped" if conversation.stopped else "Not finished"] = ORANGE
            recorded = sent.expected(setup, strength) if sent and len(turns) == 1 else None
            below = ""
            if recorded is not None and reply.finish:
                if reply.ties:
                    tags[f"The recorded reply, kept through {counted(reply.ties, 'tie')}"] = None
                elif _same(reply, recorded, setup):
                    tags["Same as the recorded reply"] = GREEN
                else:
                    tags["Differs from the recorded reply"] = ORANGE
                    below = markup.marked(
                        recorded, differences(reply.text, recorded)[1], "Recorded"
                    )
            cells.append(html + markup.tags(tags) + below)
        messages = [
            *(setup.opening if len(turns) == 1 else ()),
            {"role": "user", "content": turns[-1]},
        ]
        blocks.append(messages_html(messages, read[setup.strength], colours) + markup.grid(cells))
    return blocks


def sent_note(
    conversation: Conversation, setup: Setup, sent: Sent | None, health: Json | None
) -> str:
    """Returns a sentence on whether the replies to a sent item are the recorded ones."""
    if not (sent and health):
        return ""
    if sent.expected(setup, 0.0) is None and sent.expected(setup, setup.strength) is None:
        return f"{sent.title} has no recorded reply under this set-up." * (
            setup.turns[:1] == sent.setup.turns
        )
    note = f"{sent.title} is asked as its study asked it."
    shown = [
        (reply, recorded)
        for strength in (0.0, setup.strength)
        if (reply := conversation.reply(setup.turns[:1], strength)).finish
        and (recorded := sent.expected(setup, strength)) is not None
    ]
    if any(reply.ties is not None for reply, _ in shown):
        note += " The backend checked the record against the model, and did not write it again."
    if any(reply.ties for reply, _ in shown):
        note += (
            " In a tie, the recorded token was behind the best by no more than rounding explains, "
            "and was kept. A reply that is written afresh may go the other way."
        )
    if not all(_same(*each, setup) for each in shown):
        note += (
            f" Where this backend ({health['dtype']} on {health['device']}) parts from the record "
            "by more than a tie, it wrote a reply of its own."
        )
    return note


def _same(reply: StreamedReply, recorded: str, setup: Setup) -> bool:
    """Whether a reply is the recorded one. A chosen option may follow a space, as a word does."""
    return reply.text.strip() == recorded.strip() if setup.options else reply.text == recorded


def messages_html(
    messages: Sequence[dict[str, str]], found: Json | None = None, colours: Scale | None = None
) -> str:
    """Returns the last messages of a prompt, shaded if its projections have been `found`."""
    spans = found["messages"][-len(messages) :] if found and colours else [None] * len(messages)
    html = ""
    for message, span in zip(messages, spans, strict=True):
        label = message["role"].capitalize()
        block = markup.marked(message["content"], label=label)
        if span and found and colours:
            block = _projected(found, slice(*span), colours, label)
        html += markup.grid([block])
    return html


def recorded_html(sent: Sent, strength: float) -> str:
    """Returns a sent prompt with the study's own replies, unsteered and at a strength."""
    setup, sides = sent.setup, [s for s in dict.fromkeys([0.0, strength]) if s in sent.recorded]
    texts = [sent.recorded[each] for each in sides]
    marks = differences(texts[0], texts[-1]) if texts else ([], [])
    cells = [
        markup.marked(text, marked, f"{setup.label_at(each)} (recorded)")
        for each, text, marked in zip(sides, texts, marks, strict=False)
    ]
    asked = [*setup.opening, {"role": "user", "content": setup.turns[0]}]
    return messages_html(asked) + markup.grid(cells)


def _shaded_reply(found: Json | None, colours: Scale | None, label: str) -> str | None:
    if found and "shifts" in found:
        span = describe(found["pieces"], found["shifts"])
        ends = (span["start"], span["stop"]) if span["phrase"] else None
        return markup.shaded(found["pieces"], found["shifts"], label=label, span=ends)
    if found and colours:
        return _projected(found, slice(found["reply_start"], None), colours, label)
    return None


def _projected(found: Json, span: slice, colours: Scale, label: str) -> str:
    pieces, values = found["pieces"][span], found["projections"][span]
    return markup.shaded(pieces, values, colours.limit, label, centre=colours.centre)


def differences(a: str, b: str) -> tuple[Marks, Marks]:
    """Returns, for each text, the character spans that the other lacks."""
    words = [list(re.finditer(r"[\w']+|\S", text)) for text in (a, b)]
    in_a, in_b = ([word[0] for word in each] for each in words)
    # Matching every common word would take minutes on a long reply that repeats itself.
    matcher = SequenceMatcher(None, in_a, in_b, autojunk=len(in_b) > _FULLY_MATCHED_WORDS)
    marks: tuple[Marks, Marks] = ([], [])
    done = (0, 0)
    for i, j, size in matcher.get_matching_blocks():
        at_an_end = (i, j) == (0, 0) or (i + size, j + size) == (len(in_a), len(in_b))
        if size >= _SHARED_WORDS or at_an_end:
            for side, start, stop in zip((0, 1), done, (i, j), strict=True):
                if start < stop:
                    marks[side].append((words[side][start].start(), words[side][stop - 1].end()))
            done = (i + size, j + size)
    return marks


def moved_features(found: dict[str, Any]) -> Exhibit:
    """Returns the features that the backend's `/v1/features` reports, with each one's change."""
    frame = pd.DataFrame(found["features"]).rename(columns=str.capitalize)
    frame["Change"] = frame["Steered"] - frame["Unsteered"]
    top = frame.to_dict("records")[0]
    return Exhibit(
        "moved-features",
        f"Steering moved feature {top['Feature']} most, by {cell(top['Change'], '+.2f')}",
        f"Mean SAE activations at layer {found['layer']} over the last steered reply, read with "
        "and without the vector.",
        frame,
        formats={"Change": "+.3f"},
    )
