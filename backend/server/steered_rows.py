"""From a request's vectors and strengths to the rows that they steer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Edit, Row, Sampling, Tokens
from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.steering import (
    end_of_thought,
    steering_edits,
    thought_first,
    thought_markers,
)
from reasonscope.vectors import Vector


class ScaledVector(NamedTuple):
    """A vector at a strength, and the part of a thinking model's reply that it steers."""

    vector: Vector
    strength: float
    part: str = "both"


def edits_of(
    vectors: Sequence[ScaledVector], scale: float = 1.0, thought: int | None = None
) -> tuple[Edit, ...]:
    """The edits of all the vectors, with each strength multiplied by `scale`.

    `thought` is the thought's length in tokens, once it has ended. Additions at one place are
    summed into one edit, so that combining vectors needs no new CUDA graph.
    """
    edits: dict[object, Edit] = {}
    for vector, strength, part in vectors:
        for edit in steering_edits(vector, scale * strength, part, thought):
            key = (edit.site, edit.head, edit.at) if edit.op == "add" else len(edits)
            if key in edits:
                edit = replace(edit, value=edit.value + edits[key].value)
            edits[key] = edit
    return tuple(edits.values())


def sampled_rows(
    card: ModelCard,
    prompt: Tokens,
    vectors: Sequence[ScaledVector],
    arms: Sequence[tuple[Sampling, float]],
    budget: int | None,
) -> list[Row]:
    """A row for each arm, which is a way to sample and a scale for all the vectors.

    `budget` is the most tokens of a thought, if it has a limit of its own.
    """
    edits = {scale: edits_of(vectors, scale) for scale in {scale for _, scale in arms}}
    rows = [Row(prompt, (), sampling, edits[scale]) for sampling, scale in arms]
    if _split_token(card, prompt, vectors, budget) is None:
        return rows
    return [
        thought_first(card, row, budget, partial(edits_of, vectors, scale))
        for row, (_, scale) in zip(rows, arms, strict=True)
    ]


def forced_row(
    card: ModelCard,
    prompt: Tokens,
    vectors: Sequence[ScaledVector],
    reply: Tokens,
    scale: float = 1.0,
) -> Row:
    """A row that replays `reply`, steered as it would have been while it was generated."""
    end = _split_token(card, prompt, vectors)
    thought = reply.index(end) if end in reply else None
    return Row(prompt, reply, edits=edits_of(vectors, scale, thought))


def _split_token(
    card: ModelCard, prompt: Tokens, vectors: Sequence[ScaledVector], budget: int | None = None
) -> int | None:
    """The token that ends a thought, if the steering or the token limit changes there."""
    by_part = any(scaled.part != "both" for scaled in vectors)
    if not (by_part or budget):
        return None
    if not (markers := thought_markers(card)):
        param = "steering" if by_part else "thinking_budget"
        raise ApiError(400, "it needs a thought, and this model writes none", param)
    if by_part and card.decode(prompt[-8:]).rstrip().endswith(markers.ends):
        message = "only the thought or the answer is to be steered, but these turn thinking off"
        raise ApiError(400, message, "chat_template_kwargs")
    return end_of_thought(card)
