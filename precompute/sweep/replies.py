"""Writing the replies of a sweep, and pooling their activations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep, Mean
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import GENERATED, Row, Sampling, Span, Tap
from reasonscope.backend.steering import steering_edits, thought_first
from reasonscope.precompute.runtime.stage import Output, Worker, number
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.tasks.task import Conversation
from reasonscope.study.core import Thinking
from reasonscope.study.noise import sample_key
from reasonscope.vectors import UNSTEERED, Vector

Cell = tuple[str, float, int]  # item, strength, sample


@dataclass(frozen=True)
class Pooling:
    """The layers whose residual stream is averaged over a reply, and the positions averaged."""

    layers: tuple[int, ...] = ()
    span: Span = GENERATED


@dataclass(frozen=True)
class Request:
    """Some items of a task, to be answered under one vector or with none."""

    task: str
    split: str
    variant: str
    vector: Vector | None
    prompts: dict[str, Conversation]  # by item
    cells: list[Cell]
    sampling: Sampling  # its key is the study's seed
    chat_template: dict[str, Any]
    thinking: Thinking
    pooling: Pooling

    @property
    def arm(self) -> str:
        """The name under which these replies are stored."""
        return self.vector.name if self.vector else UNSTEERED


@dataclass
class Draft:
    """A reply being written. `row` is what the engine is to run next.

    `thought` is the length of the reply's thought in tokens, if that was written separately.
    """

    row: Row
    vector: Vector | None
    strength: float
    tokens: list[int] = field(default_factory=list)
    finish: str = "length"
    thought: int | None = None


def write(requests: Sequence[Request], worker: Worker) -> list[Output]:
    """Write the replies of all the requests in shared batches, and return each request's tables.

    The requests must have the same pooling and thinking settings.
    """
    engine, card = worker.engine, worker.card
    taps = {layer: pooling_taps(layer) for layer in requests[0].pooling.layers}
    prompts: dict[tuple[str, str, str], list[int]] = {}
    groups = [_start(request, card, prompts) for request in requests]
    read = complete(engine, list(chain(*groups)), requests[0].thinking, list(chain(*taps.values())))
    pooled = {
        id(draft): [
            {"layer": layer, "mean": mean.numpy(), "norms": norms.take(index).numpy()}
            for layer, (means, norms) in taps.items()
            if (mean := means.take(index)) is not None
        ]
        for index, draft in enumerate(read)
    }
    outputs: list[Output] = []
    for request, group in zip(requests, groups, strict=True):
        cells = zip(request.cells, group, strict=True)
        rows = [_describe(request, cell, draft, card) for cell, draft in cells]
        activations = [
            {"reply_id": row["reply_id"]} | layer
            for row, draft in zip(rows, group, strict=True)
            for layer in pooled.get(id(draft), ())
        ]
        outputs.append({"replies": rows, "_activations": activations})
    return outputs


def complete(
    engine: Engine, drafts: list[Draft], thinking: Thinking, taps: Sequence[Tap] = ()
) -> list[Draft]:
    """Write each draft's reply into it, and return the drafts that the taps read, in row order.

    The taps do not read a draft whose thought ran out of tokens.
    """
    if thinking.separate:
        drafts = _think(engine, drafts, thinking)
    for draft, end in zip(drafts, engine.run([draft.row for draft in drafts], taps), strict=True):
        draft.tokens, draft.finish = draft.tokens + end.tokens, end.reason
    return drafts


def pooling_taps(layer: int) -> tuple[Mean, Keep]:
    """Two taps at a layer: a row's mean residual, and the residual's norm at each position."""
    return Mean(("resid", layer)), Keep(("resid", layer), lambda x: x.float().norm(dim=-1))


def median(tap: Keep, n_rows: int) -> float:
    """The median of what a tap kept, over all positions of its first `n_rows` rows."""
    return torch.cat([tap.take(row) for row in range(n_rows)]).quantile(0.5).item()


def _start(
    request: Request, card: ModelCard, prompts: dict[tuple[str, str, str], list[int]]
) -> list[Draft]:
    """A draft for each cell. `prompts` caches the tokens of prompts across requests."""
    strengths = {strength for _, strength, _ in request.cells}
    edits = {s: steering_edits(request.vector, s, request.thinking.steer) for s in strengths}
    drafts = []
    for item, strength, sample in request.cells:
        asked = request.task, request.variant, item
        if asked not in prompts:
            prompts[asked] = prompt_tokens(card, request.prompts[item], request.chat_template)
        sampling = request.sampling
        if sample:
            # Arms share an item's noise, which pairs their samples.
            sampling = replace(sampling, key=sample_key(sampling.key, request.task, item, sample))
        row = Row(prompts[asked], (), sampling, edits[strength], request.pooling.span)
        drafts.append(Draft(row, request.vector, strength))
    return drafts


def _think(engine: Engine, drafts: list[Draft], thinking: Thinking) -> list[Draft]:
    """Write the thoughts. Return the drafts that ended theirs, now with their answers' rows."""
    thoughts = []
    for draft in drafts:
        edits = partial(steering_edits, draft.vector, draft.strength, thinking.steer)
        thought = thought_first(engine.card, draft.row, thinking.budget, edits, thinking.pool)
        thoughts.append(thought)
    answering = []
    for draft, thought, end in zip(drafts, thoughts, engine.run(thoughts), strict=True):
        draft.tokens, draft.thought = end.tokens, len(end.tokens)
        if end.reason == "stop":
            draft.row = thought.answer(end.tokens)
            answering.append(draft)
    return answering


def _describe(request: Request, cell: Cell, reply: Draft, card: ModelCard) -> dict[str, Any]:
    item, strength, sample = cell
    identity = {
        "task": request.task,
        "item_id": item,
        "variant": request.variant,
        "arm": request.arm,
        "strength": strength,
        "sample": sample,
    }
    return identity | {
        "reply_id": number(*identity.values()),
        "model": card.name,
        "split": request.split,
        "text": card.decode(reply.tokens),
        "tokens": reply.tokens,
        "thought_tokens": reply.thought,
        "finish": reply.finish,
    }
