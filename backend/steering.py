"""From a stored vector and a strength to the engine's edits."""

from dataclasses import replace
from functools import lru_cache

import torch

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import STEER_FROM, Edit, Sampling, Span
from reasonscope.errors import UserError
from reasonscope.thoughts import MARKERS
from reasonscope.vectors import Vector


@lru_cache(maxsize=4)  # every row of a thinking model asks
def end_of_thought(card: ModelCard) -> int:
    for markers in MARKERS:
        if len(tokens := card.encode(markers.ends)) == 1:
            return tokens[0]
    raise UserError(f"{card.name} has no token that ends a thought. Remove the [thinking] section.")


def while_thinking(card: ModelCard, sampling: Sampling, budget: int | None) -> Sampling:
    stop = card.stop_tokens | {end_of_thought(card)}
    return replace(sampling, max_tokens=budget or sampling.max_tokens, stop=stop)


def after_thinking(sampling: Sampling, budget: int | None, thought: int) -> Sampling:
    """The token that stopped the thought is drawn again, and kept this time."""
    return replace(sampling, max_tokens=sampling.max_tokens - (0 if budget else thought))


def part_of_reply(whole: Span, part: str, thought: int | None) -> Span | None:
    """The "thought", "answer" or "both". `thought` counts its tokens; None while it goes on."""
    if part == "answer":
        return None if thought is None else Span(thought)
    return Span(whole.start, thought) if part == "thought" else whole


def steering_edits(
    vector: Vector | None, strength: float, part: str = "both", thought: int | None = None
) -> tuple[Edit, ...]:
    if vector is None or not (at := part_of_reply(STEER_FROM[vector.steer_from], part, thought)):
        return ()
    return tuple(
        Edit((vector.site, layer), torch.from_numpy(value), vector.mode, at, vector.head)
        for layer, value in vector.at(strength).items()
    )
