"""Stored replies as forced rows, to run again under their arms with any taps."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import FROM_LAST_PROMPT_TOKEN, GENERATED, Row, Span
from reasonscope.backend.steering import part_of_reply, steering_edits
from reasonscope.precompute.sweep.option_tokens import Asked, as_question, likelihood_row
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.sweep.variants import as_asked, conversation
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.precompute.tasks.task import Conversation, Item
from reasonscope.store import Parameters, Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector

# A condition on `generations`: the greedy replies to the test items as they are listed.
TESTED = "split = 'test' AND variant = 'weak' AND sample = 0"


@dataclass(frozen=True)
class StoredReply:
    """A row of `generations` with all that it takes to replay it. It can be a part's input."""

    reply_id: int
    task: str
    item_id: str
    variant: str
    arm: str
    strength: float
    sample: int
    text: str
    tokens: list[int]
    thought_tokens: int | None
    finish: str
    score: float | None
    answer: str | None
    answer_span: list[int]  # the characters at which its answer starts and stops
    item: Item  # as it was asked, so with its options moved in the swapped variant
    messages: Conversation
    vector: Vector | None
    chat_template: dict[str, Any]
    steered_part: str
    pooled: Span  # the positions that the probes pooled, which taps read again
    asked: Asked | None  # on a likelihood task, the question whose options were scored

    @property
    def identity(self) -> dict[str, Any]:
        """The columns by which another table names this reply."""
        return {key: vars(self)[key] for key in ("reply_id", "task", "arm", "strength", "item_id")}

    def row(self, card: ModelCard) -> Row:
        """A row that forces this reply, under the steering that it was written with."""
        if self.asked:
            steering = self.vector, self.strength
            row = likelihood_row(card, self.asked, self.chat_template, self.tokens, *steering)
            return replace(row, read=FROM_LAST_PROMPT_TOKEN)
        edits = steering_edits(self.vector, self.strength, self.steered_part, self.thought_tokens)
        prompt = prompt_tokens(card, self.messages, self.chat_template)
        return Row(prompt, self.tokens, edits=edits, read=self.pooled)


def pooled_span(study: Study) -> Span:
    """The positions to pool. The whole prompt would only teach a probe which prompt it was."""
    return GENERATED if study.steer_from == "generated" else FROM_LAST_PROMPT_TOKEN


def stored_replies(
    study: Study, results: Tables, where: str, parameters: Parameters = ()
) -> list[StoredReply]:
    """The generations that meet a SQL condition, in the items' order, an item's arms together."""
    rows = results.rows(
        f"""SELECT reply_id, task, item_id, variant, arm, strength, sample, text, tokens,
            thought_tokens, finish, score, answer,
            [coalesce(answer_start, 0), coalesce(answer_stop, 0)] AS answer_span
        FROM (FROM generations WHERE {where}) JOIN items USING (task, item_id)
        ORDER BY task, position, variant, arm, strength, sample""",
        parameters,
    )
    tasks = {row["task"] for row in rows}
    items = {(task, item.id): item for task in tasks for item in read_task(results, task).items}
    vectors, span = results.vectors(), pooled_span(study)
    prefills = {name: t.prefill for name, t in study.tasks.items() if t.readout == "likelihood"}
    return [
        StoredReply(
            **row,
            item=as_asked(item := items[row["task"], row["item_id"]], row["variant"]),
            messages=conversation(item, row["variant"]) or [],
            vector=vectors.get(row["arm"]),
            chat_template=study.chat_template,
            steered_part=study.thinking.steer,
            pooled=part_of_reply(span, study.thinking.pool, row["thought_tokens"]) or Span(0, 0),
            asked=as_question(item, row["variant"], prefills[row["task"]])
            if row["task"] in prefills
            else None,
        )
        for row in rows
    ]


def by_item(replies: list[StoredReply]) -> list[list[StoredReply]]:
    """The result of `stored_replies`, as a list for each item."""
    return [list(own) for _, own in groupby(replies, lambda reply: (reply.task, reply.item_id))]


def task_vectors(results: Tables) -> list[Vector]:
    """The judged vectors that were made from a task: each task's own, then its refinement."""
    return [vector for vector in results.vectors(role="judged").values() if vector.task]
