"""From stored vectors to the engine's edits, in a whole reply or in its thought or its answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import torch

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import STEER_FROM, Edit, Row, Span, Tokens
from reasonscope.errors import UserError
from reasonscope.thoughts import MARKERS, Markers
from reasonscope.vectors import Mode, Vector

# Clamping removes the projection on a direction, and then adds the one that is wanted.
_OPERATIONS: dict[Mode, tuple[Literal["add", "ablate"], ...]] = {
    "add": ("add",),
    "ablate": ("ablate",),
    "clamp": ("ablate", "add"),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Thought(Row):
    """A row that stops where its thought ends.

    If it ends for the reason "stop", `answer` takes its tokens and gives the row that goes on from
    there. A thought that runs out of tokens has no answer.
    """

    answer: Callable[[Tokens], Row]


def thought_first(
    card: ModelCard,
    row: Row,
    budget: int | None,
    edits_after: Callable[[int], tuple[Edit, ...]],
    read: str = "both",
) -> Thought:
    """Split a sampled row in two, so that its answer can have its own edits and token limit.

    `budget` is the thought's own limit; without one, the two parts share the row's `max_tokens`.
    `edits_after` takes the thought's length and gives the edits of the whole reply. `read` is the
    part of the reply that taps see when the answer runs.
    """
    assert row.sampling
    sampling = row.sampling

    def answer(thought: Tokens) -> Row:
        # The token that stopped the thought is drawn again, and this time it is kept.
        length = len(thought)
        rest = replace(sampling, max_tokens=sampling.max_tokens - (0 if budget else length))
        span = part_of_reply(row.read, read, length) or row.read
        return Row(row.prompt, thought, rest, edits_after(length), span)

    stop = card.stop_tokens | {end_of_thought(card)}
    until_end = replace(sampling, max_tokens=budget or sampling.max_tokens, stop=stop)
    return Thought(row.prompt, (), until_end, row.edits, answer=answer)


@lru_cache(maxsize=4)
def thought_markers(card: ModelCard) -> Markers | None:
    """The markers that this model puts around a thought, or None if it has no token to end one."""
    return next((markers for markers in MARKERS if len(card.encode(markers.ends)) == 1), None)


@lru_cache(maxsize=4)  # this is called for every row of a thinking model
def end_of_thought(card: ModelCard) -> int:
    """The token with which this model ends a thought. A model that has none is refused."""
    if markers := thought_markers(card):
        return card.encode(markers.ends)[0]
    raise UserError(f"{card.name} has no token that ends a thought. Remove the [thinking] section.")


def part_of_reply(whole: Span, part: str, thought: int | None) -> Span | None:
    """The positions of `whole` that are in `part`: "thought", "answer" or "both".

    `thought` is the thought's length in tokens, or None if it has not ended. There is then no
    answer yet, and the answer's span is None.
    """
    if part == "answer":
        return None if thought is None else Span(thought)
    return Span(whole.start, thought) if part == "thought" else whole


def steering_edits(
    vector: Vector | None, strength: float, part: str = "both", thought: int | None = None
) -> tuple[Edit, ...]:
    """The edits for each layer of a vector at `strength`, at the vector's own site and head.

    `part` and `thought` are as in `part_of_reply`. No vector, or a strength of 0, gives no edits.
    """
    if vector is None or not (at := part_of_reply(STEER_FROM[vector.steer_from], part, thought)):
        return ()
    return tuple(
        Edit((vector.site, layer), torch.from_numpy(value), op, at, vector.head)
        for layer, value in vector.at(strength).items()
        for op in _OPERATIONS[vector.mode]
    )
