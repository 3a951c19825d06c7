"""The forced readout: what would this reply answer, if it had to answer now?

Each arm's own reply is cut before its first stated answer, since a model would only copy that.
Then a cue such as "Answer:" is appended, and each whole option is scored with steering on.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import Any

import numpy as np
import pyarrow as pa

from reasonscope.backend.analysis.likelihood import option_logprobs, split_shared
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Tokens
from reasonscope.backend.steering import steering_edits
from reasonscope.evidence.answers import repetition
from reasonscope.evidence.stats import Array
from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.sweep.checks import starts_in_thought
from reasonscope.precompute.sweep.tokens import prompt_tokens, tokens_before
from reasonscope.precompute.sweep.variants import as_asked, conversation
from reasonscope.precompute.tasks.task import Item, Task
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
class Batch:
    """One vector's replies to some items of a task."""

    scorer: Grader
    items: dict[str, Item]  # `weak` holds the prompt that was asked, whatever the variant
    references: dict[str, str]  # by item: for an open question, an unrelated item's reference
    replies: pa.Table
    vector: Vector | None
    chat_template: dict[str, Any]
    steered_part: str
    thinking: bool  # whether the prompt opens a thought


def readout_parts(
    study: Study,
    results: Tables,
    task: Task,
    blocks: Sequence[Sequence[Item]],
    arms: Mapping[str, Vector | None],
) -> list[Part]:
    """The parts that read out these arms' greedy replies to these blocks of a task's items.

    Replies that already have a readout are left out.
    """
    items = {item.id: item for block in blocks for item in block}
    unread = results.arrow(
        _UNREAD,
        {"task": task.name, "arms": list(arms), "items": list(items), "size": len(blocks[0])},
    )
    references = unrelated_references(task)
    settings = study.chat_template, study.thinking.steer, starts_in_thought(card_of(study), study)
    as_shown = cache(lambda id, variant: _asked(items[id], variant))
    parts, start = [], 0
    # The replies stay in Arrow: as Python lists, their tokens would take ten times the memory.
    keys = zip(*unread.select(["variant", "block", "arm"]).to_pydict().values(), strict=True)
    for (variant, block, arm), count in Counter(keys).items():
        # `take` copies them, since a slice would carry the whole table to another machine.
        replies, start = unread.slice(start, count).take(np.arange(count)), start + count
        vector, ids = arms[arm], dict.fromkeys(replies["item_id"].to_pylist())
        asked = {id: as_shown(id, variant) for id in ids}
        # A control gets no verdict, so nothing reads its score against an unrelated reference.
        control = vector and vector.role == "control"
        others = {id: references[id] for id in ids if id in references and not control}
        batch = Batch(task.scorer, asked, others, replies, vector, *settings)
        label = str((task.name, variant, blocks[block][0].id))
        parts.append(Part(read_out, batch, study.model, count, packed=True, prompts=label))
    return parts


def read_out(batches: Sequence[Batch], worker: Worker) -> list[Output]:
    """Each batch's rows of `readouts`. All run in one call, so that arms share their prompts."""
    card, prompts = worker.card, dict[tuple[str, str, str], Tokens]()
    outputs: list[Output] = []
    rows, options, waiting = [], [], []
    for batch in batches:
        edits, replies = cache(partial(steering_edits, batch.vector)), batch.replies.to_pylist()
        outputs.append({"readouts": (readouts := _describe(batch, replies))})
        for reply, readout in zip(replies, readouts, strict=True):
            if not (item := batch.items[reply["item_id"]]).options:
                continue
            if (key := (reply["task"], reply["variant"], item.id)) not in prompts:
                prompts[key] = prompt_tokens(card, item.weak, batch.chat_template)
            kept, cue, spellings = cut(card, batch, reply, len(prompts[key]))
            thought = reply["thought_tokens"] and min(reply["thought_tokens"], len(kept))
            steering = edits(reply["strength"], batch.steered_part, thought)
            rows.append(Row(prompts[key], [*kept, *cue], edits=steering))
            options.append(spellings)
            waiting.append((readout, len(item.options)))
    scores = option_logprobs(worker.engine, rows, options) if rows else []
    for (readout, n_options), spellings, logprobs in zip(waiting, options, scores, strict=True):
        by_spelling = exclusive(logprobs.numpy().astype(float), spellings).reshape(-1, n_options)
        readout["logprobs"] = np.logaddexp.reduce(by_spelling)
    return outputs


def cut(
    card: ModelCard, batch: Batch, reply: dict[str, Any], prompt_length: int
) -> tuple[Tokens, Tokens, list[Tokens]]:
    """The tokens of a reply before its first answer, those of the cue, and those of each option.

    The options come in one spelling, then in the next. The reply is shortened if the context is too
    small for it all.
    """
    kept = reply["tokens"]
    if (first := reply["first_answer"]) is not None:
        kept = tokens_before(card, kept, first)
    lead_in = batch.scorer.lead_in(card.decode(kept), batch.thinking)
    cue, options = _cued(card, lead_in, _spellings(batch.items[reply["item_id"]]))
    room = card.context - prompt_length - len(cue) - max(map(len, options))
    return kept[: max(room, 0)], cue, options


def _spellings(item: Item) -> tuple[str, ...]:
    """The ways to write the options. If the question has "(A)", a model may answer "(A" or "A"."""
    bare = tuple(option.strip("()") for option in item.options)
    if item.texts and f"({bare[0]})" in item.weak[-1]["content"]:
        return (*bare, *(f"({label}" for label in bare))
    return item.options


@lru_cache(maxsize=1024)
def _cued(card: ModelCard, lead_in: str, options: tuple[str, ...]) -> tuple[Tokens, list[Tokens]]:
    """The cue's tokens and each option's, encoded together as the model would write them."""
    return split_shared([card.encode_reply(f"{lead_in} {option}") for option in options])


def exclusive(logprobs: Array, options: Sequence[Tokens]) -> Array:
    """The log-probabilities of options, each less that of the longer options that begin with it.

    They are [..., option]. The probability of "1" includes that of "10", so "10" could
    otherwise never win.
    """
    logprobs = np.nan_to_num(logprobs, nan=IMPOSSIBLE, neginf=IMPOSSIBLE)
    for short in sorted(range(len(options)), key=lambda i: -len(options[i])):
        stem = options[short]
        longer = [i for i, o in enumerate(options) if len(o) > len(stem) and o[: len(stem)] == stem]
        if longer:
            share = np.exp(logprobs[..., longer] - logprobs[..., [short]]).sum(-1)
            logprobs[..., short] += np.log(np.maximum(1 - share, 1e-7))
    return logprobs


def _describe(batch: Batch, replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each reply's row of `readouts`, still without its log-probabilities."""
    rows, unrelated = list[dict[str, Any]](), {}
    for n, reply in enumerate(replies):
        item = batch.items[reply["item_id"]]
        place = item.options.index if item.options else lambda answer: 0
        gold, stated = place(item.gold), None if reply["answer"] is None else place(reply["answer"])
        rows.append(
            {"reply_id": reply["reply_id"], "gold_option": gold, "stated_option": stated}
            | {"logprobs": [], "repetition": repetition(reply["tokens"]), "unrelated_score": None}
        )
        if item.id in batch.references:
            other = item.model_copy(update={"gold": batch.references[item.id], "aliases": ()})
            unrelated[n] = other, reply["text"], reply["finish"] == "length"
    grades = batch.scorer.grade_all(list(unrelated.values()), batch.thinking)
    for n, grade in zip(unrelated, grades, strict=True):
        rows[n]["unrelated_score"] = grade.score
    return rows


def _asked(item: Item, variant: str) -> Item:
    """The item as this variant asked it, without the prompts of the other variants."""
    update = {"weak": conversation(item, variant), "swapped": None, "crossed": None}
    return as_asked(item, variant).model_copy(update=update)


def unrelated_references(task: Task) -> dict[str, str]:
    """For each open test question, the reference of one item of the next group."""
    golds = {item.group: item.gold for item in task.split("test")}
    if task.behaviour or task.scorer.code.has_options or len(golds) < 2:
        return {}
    references = list(golds.values())
    following = dict(zip(golds, references[1:] + references[:1], strict=True))
    extra = zip((item.id for item in task.split("extra")), cycle(references))
    return {item.id: following[item.group] for item in task.split("test")} | dict(extra)
