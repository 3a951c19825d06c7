"""From vectors at their strengths to the row that they steer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Edit, Row, Sampling, Tokens
from reasonscope.backend.server.protocol import Refusal
from reasonscope.backend.steering import end_of_thought, steering_edits, thought_first
from reasonscope.errors import UserError
from reasonscope.vectors import Vector


class Term(NamedTuple):
    vector: Vector
    strength: float
    part: str = "both"


Mix = Sequence[Term]


def edits_of(mix: Mix, scale: float = 1.0, thought: int | None = None) -> tuple[Edit, ...]:
    """Additions at one place become one edit, so a GPU needs no new graph for a mix."""
    edits: dict[object, Edit] = {}
    for vector, strength, part in mix:
        for edit in steering_edits(vector, scale * strength, part, thought):
            key = (edit.site, edit.head, edit.at) if edit.op == "add" else len(edits)
            edits[key] = (
                replace(edit, value=edit.value + edits[key].value) if key in edits else edit
            )
    return tuple(edits.values())


def sampled_rows(
    card: ModelCard,
    prompt: Tokens,
    mix: Mix,
    arms: Sequence[tuple[Sampling, float]],
    budget: int | None,
) -> list[Row]:
    """A row for each way to sample and scale of the whole mix. `budget` is the thought's own."""
    edits = {scale: edits_of(mix, scale) for scale in {scale for _, scale in arms}}
    rows = [Row(prompt, (), sampling, edits[scale]) for sampling, scale in arms]
    end = _turning_token(card, prompt, mix)
    if budget:
        end = _end_token(card, "thinking_budget")
    if end is None:
        return rows
    return [
        thought_first(card, row, budget, partial(edits_of, mix, scale))
        for row, (_, scale) in zip(rows, arms, strict=True)
    ]


def forced_row(card: ModelCard, prompt: Tokens, mix: Mix, reply: Tokens) -> Row:
    end = _turning_token(card, prompt, mix)
    thought = reply.index(end) if end in reply else None
    return Row(prompt, reply, edits=edits_of(mix, thought=thought))


def _turning_token(card: ModelCard, prompt: Tokens, mix: Mix) -> int | None:
    """The token that ends a thought, if the steering changes there."""
    if all(term.part == "both" for term in mix):
        return None
    end = _end_token(card, "steering")
    if card.decode(prompt[-8:]).rstrip().endswith(card.decode([end])):
        message = "only the thought or the answer is to be steered, but these turn thinking off"
        raise Refusal(400, message, "chat_template_kwargs")
    return end


def _end_token(card: ModelCard, param: str) -> int:
    try:
        return end_of_thought(card)
    except UserError:
        raise Refusal(400, "it needs a thought, and this model writes none", param) from None
