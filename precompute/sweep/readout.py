"""The forced readout: what would this reply answer, if it had to answer now?

Each arm's own reply is cut before its first stated answer, since a model would only copy that.
Then a cue is appended, and the whole options are scored with steering on.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from reasonscope.backend.analysis.likelihood import option_logprobs
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Tokens
from reasonscope.backend.steering import steering_edits
from reasonscope.evidence.answers import repetition
from reasonscope.evidence.stats import Array
from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of
from reasonscope.precompute.sweep.checks import starts_in_thought
from reasonscope.precompute.sweep.tokens import prompt_tokens, tokens_before
from reasonscope.precompute.sweep.variants import as_asked, conversation
from reasonscope.precompute.tasks.task import Item, Scorer, Task
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector

IMPOSSIBLE = -1e4  # stands in for a log-probability that overflowed

_UNREAD = """
SELECT task, variant, place // $size AS block, arm, item_id, reply_id, strength,
    text, tokens, thought_tokens, finish, answer, first_answer
FROM generations ANTI JOIN readouts USING (reply_id)
JOIN (SELECT unnest($items) AS item_id, unnest(range(len($items))) AS place) USING (item_id)
WHERE task = $task AND arm IN $arms AND sample = 0
ORDER BY variant, block, arm, place, strength
"""


@dataclass(frozen=True)
class Reading:
    """One vector's replies to some items of a task."""

    scorer: Scorer
    items: dict[str, Item]  # each with the prompt that was asked as its weak one
    references: dict[str, str]  # open questions: an unrelated item's reference, by item
    replies: pa.Table
    vector: Vector | None
    chat_template: dict[str, Any]
    steered_part: str
    thinking: bool  # the prompt opens a thought


def readout_parts(
    study: Study,
    results: Tables,
    task: Task,
    blocks: Sequence[Sequence[Item]],
    arms: Mapping[str, Vector | None],
) -> list[Part]:
    """For these arms' scored replies to these items, if they need a readout and have none yet."""
    items = {item.id: item for block in blocks for item in block}
    unread = results.arrow(
        _UNREAD,
        {"task": task.name, "arms": list(arms), "items": list(items), "size": len(blocks[0])},
    )
    references = unrelated_references(task)
    asking = study.chat_template, study.thinking.steer, starts_in_thought(card_of(study), study)
    as_shown = cache(lambda id, variant: _asked(items[id], variant))
    parts, start = [], 0
    # The replies stay in Arrow: as Python lists, their tokens would take ten times the memory.
    keys = zip(*unread.select(["variant", "block", "arm"]).to_pydict().values(), strict=True)
    for (variant, block, arm), count in Counter(keys).items():
        # A copy, since a slice would carry the whole table to another machine.
        replies, start = unread.slice(start, count).take(np.arange(count)), start + count
        vector, ids = arms[arm], dict.fromkeys(replies["item_id"].to_pylist())
        asked = {id: as_shown(id, variant) for id in ids}
        weighed = not (vector and vector.role == "control")  # the others only compete
        others = {id: references[id] for id in ids if weighed and id in references}
        reading = Reading(task.scorer, asked, others, replies, vector, *asking)
        label = str((task.name, variant, blocks[block][0].id))
        parts.append(Part(read_out, reading, study.model, count, packed=True, together=label))
    return parts


def read_out(readings: Sequence[Reading], worker: Worker) -> list[Output]:
    prompts: dict[tuple[str, str, str], Tokens] = {}  # shared by the arms
    prepared = [_prepare(worker.card, reading, prompts) for reading in readings]
    asked = [each for _, questions in prepared for each in questions]
    rows, options = [each.row for each in asked], [each.options for each in asked]
    scores = option_logprobs(worker.engine, rows, options) if rows else []
    for each, logprobs in zip(asked, scores, strict=True):
        spelt = exclusive(logprobs.numpy().astype(float), each.options).reshape(-1, each.n_options)
        each.readout["logprobs"] = np.logaddexp.reduce(spelt)
    return [{"readouts": readouts} for readouts, _ in prepared]


class _Question(NamedTuple):
    row: Row
    options: list[Tokens]  # all of them in one spelling, then in the next
    n_options: int
    readout: dict[str, Any]  # where their log-probabilities go


def _prepare(
    card: ModelCard, reading: Reading, prompts: dict[tuple[str, str, str], Tokens]
) -> tuple[list[dict[str, Any]], list[_Question]]:
    """Rows of `readouts`, and what to ask the model for those that have options."""
    edits = cache(partial(steering_edits, reading.vector))
    readouts, questions = [], []
    for reply in reading.replies.to_pylist():
        readouts.append(_describe(reading, reply))
        if (item := reading.items[reply["item_id"]]).options:
            if (asked := (reply["task"], reply["variant"], item.id)) not in prompts:
                prompts[asked] = prompt_tokens(card, item.weak, reading.chat_template)
            tokens, thought = prompts[asked], reply["thought_tokens"]
            kept, cue, options = cut(card, reading, reply, len(tokens))
            thought = None if thought is None else min(thought, len(kept))
            steering = edits(reply["strength"], reading.steered_part, thought)
            row = Row(tokens, [*kept, *cue], edits=steering)
            questions.append(_Question(row, options, len(item.options), readouts[-1]))
    return readouts, questions


def cut(
    card: ModelCard, reading: Reading, reply: dict[str, Any], prompt_length: int
) -> tuple[Tokens, Tokens, list[Tokens]]:
    """The reply's own tokens before its first answer, the cue's, and each spelling's."""
    kept = reply["tokens"]
    if (first := reply["first_answer"]) is not None:
        kept = tokens_before(card, kept, first)
    lead_in = reading.scorer.lead_in(card.decode(kept), reading.thinking)
    cue, options = _cued(card, lead_in, _spellings(reading.items[reply["item_id"]]))
    room = card.context - prompt_length - len(cue) - max(map(len, options))
    return kept[: max(room, 0)], cue, options


def _spellings(item: Item) -> tuple[str, ...]:
    """Where the question writes "(A)", a model may well answer "(A" and not "A"."""
    bare = tuple(option.strip("()") for option in item.options)
    if item.texts and f"({bare[0]})" in item.weak[-1]["content"]:
        return (*bare, *(f"({label}" for label in bare))
    return item.options


@lru_cache(maxsize=1024)
def _cued(card: ModelCard, lead_in: str, options: tuple[str, ...]) -> tuple[Tokens, list[Tokens]]:
    """An option is encoded after its cue, as the model would write it."""
    whole = [card.encode(f"{lead_in} {option}") for option in options]
    limit = min(map(len, whole)) - 1
    cue = whole[0][: next((n for n in range(limit) if len({t[n] for t in whole}) > 1), limit)]
    return cue, [tokens[len(cue) :] for tokens in whole]


def exclusive(logprobs: Array, options: Sequence[Tokens]) -> Array:
    """The probability of "1" includes that of "10"; take it out, or "10" could never win."""
    logprobs = np.nan_to_num(logprobs, nan=IMPOSSIBLE, neginf=IMPOSSIBLE)
    for short in sorted(range(len(options)), key=lambda i: -len(options[i])):
        stem = options[short]
        longer = [i for i, o in enumerate(options) if len(o) > len(stem) and o[: len(stem)] == stem]
        if longer:
            share = np.exp(logprobs[longer] - logprobs[short]).sum()
            logprobs[short] += np.log(max(1 - share, 1e-7))
    return logprobs


def _describe(reading: Reading, reply: dict[str, Any]) -> dict[str, Any]:
    item = reading.items[reply["item_id"]]
    place = item.options.index if item.options else lambda answer: 0
    row = {
        "reply_id": reply["reply_id"],
        "gold_option": place(item.gold),
        "stated_option": None if reply["answer"] is None else place(reply["answer"]),
        "logprobs": [],
        "repetition": repetition(reply["tokens"]),
        "unrelated_score": None,
    }
    if item.id in reading.references:
        other = item.model_copy(update={"gold": reading.references[item.id], "aliases": ()})
        cut_off = reply["finish"] == "length"
        grade = reading.scorer.grade(reply["text"], other, reading.thinking, cut_off)
        row["unrelated_score"] = grade.score
    return row


def _asked(item: Item, variant: str) -> Item:
    update = {"weak": conversation(item, variant), "swapped": None, "crossed": None}
    return as_asked(item, variant).model_copy(update=update)


def unrelated_references(task: Task) -> dict[str, str]:
    """For each open test question, the reference of one item of the next group."""
    golds = {item.group: item.gold for item in task.split("test")}
    if task.behaviour or task.scorer.kind == "choice" or len(golds) < 2:
        return {}
    references = list(golds.values())
    following = dict(zip(golds, references[1:] + references[:1], strict=True))
    extra = zip((item.id for item in task.split("extra")), cycle(references))
    return {item.id: following[item.group] for item in task.split("test")} | dict(extra)
