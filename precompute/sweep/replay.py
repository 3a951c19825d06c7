"""Stored replies as forced rows, to run again under their arms with any taps."""

from dataclasses import dataclass
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Tokens
from reasonscope.backend.steering import steering_edits
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.sweep.variants import as_asked, conversation
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.precompute.tasks.task import Conversation, Item
from reasonscope.store import Parameters, Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector


@dataclass(frozen=True)
class Stored:
    """A row of `generations` with all that it takes to replay it. Fit for a part's inputs."""

    reply_id: int
    model: str
    task: str
    item_id: str
    split: str
    variant: str
    arm: str
    strength: float
    sample: int
    decoding: str
    text: str
    tokens: list[int]
    thought_tokens: int | None
    finish: str
    answer: str | None
    score: float
    answer_start: int | None
    answer_stop: int | None
    first_answer: int | None
    item: Item  # as it was asked: the swapped one for that variant
    messages: Conversation
    vector: Vector | None
    chat_template: dict[str, Any]
    steered_part: str

    def row(self, card: ModelCard, steered: bool = True, tokens: Tokens | None = None) -> Row:
        """`tokens` takes the place of the reply."""
        vector = self.vector if steered else None
        return Row(
            prompt_tokens(card, self.messages, self.chat_template),
            self.tokens if tokens is None else tokens,
            edits=steering_edits(vector, self.strength, self.steered_part, self.thought_tokens),
        )


def stored_replies(
    study: Study, results: Tables, where: str, parameters: Parameters = ()
) -> list[Stored]:
    """The generations that meet a SQL condition, in the items' order, an item's arms together."""
    rows = results.rows(
        f"""SELECT g.* FROM (FROM generations WHERE {where}) g JOIN items i USING (task, item_id)
        ORDER BY task, i.position, variant, arm, strength, sample""",
        parameters,
    )
    tasks = {row["task"] for row in rows}
    items = {(task, item.id): item for task in tasks for item in read_task(results, task).items}
    vectors = results.vectors()
    return [
        Stored(
            **row,
            item=as_asked(item := items[row["task"], row["item_id"]], row["variant"]),
            messages=conversation(item, row["variant"]) or [],
            vector=vectors.get(row["arm"]),
            chat_template=study.chat_template,
            steered_part=study.thinking.steer,
        )
        for row in rows
    ]
