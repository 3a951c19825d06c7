"""Head patching on steered replies: which heads carry a vector's effect to the answer?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reasonscope.backend.analysis.likelihood import split_shared
from reasonscope.backend.analysis.patching import Cell, Metric, patch, within
from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.sampling import cap_logits
from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import Row, Span, Tokens
from reasonscope.evidence.head_grids import COSINE, LOGITS
from reasonscope.precompute.runtime.stage import Output, Worker
from reasonscope.precompute.sweep.option_tokens import encode
from reasonscope.precompute.sweep.replay import StoredReply
from reasonscope.precompute.sweep.tokens import tokens_before


class Effects(NamedTuple):
    """The metric under each patch. It has a figure for each option, or else one distance."""

    heads: dict[tuple[int, int], list[float]]  # by layer and head
    all_heads: list[float] | None  # None if there is no head to patch
    no_steering: list[float]


def patch_replies(inputs: tuple[str, Sequence[StoredReply]], worker: Worker) -> Output:
    """Rows of `patched_replies` and `head_effects`, from a task's scoring and some replies."""
    scoring, replies = inputs
    patched, effects = [], []
    for reply in replies:
        row, metric = _up_to_answer(reply, scoring, worker.engine)
        positions = len(steered_positions(row))
        measure = LOGITS if reply.item.options else COSINE
        patched.append(reply.identity | {"measure": measure, "positions": positions})
        if not positions:
            continue
        found = patch_heads(worker.engine, row, metric)
        for control in ("all_heads", "no_steering"):
            if figures := getattr(found, control):
                patched[-1] |= _columns(reply, figures, control, f"{control}_leads")
        effects += [
            {"reply_id": reply.reply_id, "layer": layer, "head": head}
            | _columns(reply, figures, "effect", "leads")
            for (layer, head), figures in found.heads.items()
        ]
    return {"patched_replies": patched, "head_effects": effects}


def _up_to_answer(reply: StoredReply, scoring: str, engine: Engine) -> tuple[Row, Metric]:
    """A row that ends where the reply is about to answer, and the metric to read there."""
    card, item, tokens = engine.card, reply.item, reply.tokens
    if item.options:
        if reply.asked:  # The options keep the very tokens that they were scored on.
            scored = encode(card, reply.asked, reply.chat_template).replies
            kept, firsts = _parting(card, scored[: len(item.options)])
        else:
            kept, firsts = options_at(card, tokens, reply.answer_span, item.options, item.texts)
        return replace(reply.row(card), reply=kept), option_leads(engine, firsts)
    # Under the other scorers, the whole reply is the answer.
    kept = (
        tokens_before(card, tokens, reply.answer_span[0])
        if scoring in ("number", "exact")
        else tokens
    )
    return replace(reply.row(card), reply=kept), cosine_distance


def _columns(reply: StoredReply, figures: list[float], main: str, each: str) -> dict[str, Any]:
    """The right option's figure, or the only one, as `main`; and every option's as `each`."""
    options = reply.item.options
    right = options.index(reply.item.gold) if options else 0
    return {main: figures[right], each: figures if options else None}


def options_at(
    card: ModelCard,
    tokens: Tokens,
    answer: Sequence[int],
    options: Sequence[str],
    texts: Sequence[str] = (),
) -> tuple[Tokens, list[int]]:
    """A reply up to where the options part ways, and each option's token there.

    `answer` is where the reply states one. Options are written in its letter case and place, and
    as their `texts` if it gives a text and not a label.
    """
    text = card.decode(tokens)
    before, stated = text[: answer[0]], text[slice(*answer)]
    if texts and stated.casefold() not in map(str.casefold, options):
        options = [each.rstrip(".!? ") for each in texts]
    for case in (str, lambda s: s[:1].lower() + s[1:], str.lower, str.upper, str.capitalize):
        if stated in map(case, options):
            options = [case(option) for option in options]
            break
    shared, firsts = _parting(card, [card.encode(before + option) for option in options])
    # Encoding a text may give other tokens than the model wrote, so its own are kept if they fit.
    own = tokens_before(card, tokens, len(stem := card.decode(shared)))
    return own if card.decode(own) == stem else shared, firsts


def _parting(card: ModelCard, replies: Sequence[Tokens]) -> tuple[Tokens, list[int]]:
    """The tokens that all these replies begin with, and the next token of each."""
    # The stop token tells "1" from "10".
    shared, rests = split_shared([[*reply, min(card.stop_tokens)] for reply in replies])
    return shared, [rest[0] for rest in rests]


def option_leads(engine: Engine, options: Sequence[int]) -> Metric:
    """A metric, [run, option], of how each option's lead differs from that in the first run.

    `options` has a token for each. A lead is its logit minus the mean of the others'. With the best
    other in place of the mean, a head that favours one of three options would not cancel over
    items.
    """
    tokens = sorted(set(options))
    columns = [tokens.index(option) for option in options]

    def metric(final: Tensor) -> Tensor:
        logits = _logits(engine, final, tokens)
        moved = logits - logits[0]
        # Options that all share one token have no lead over each other.
        others = (moved.sum(-1, keepdim=True) - moved) / (len(tokens) - 1) if tokens[1:] else moved
        return (moved - others)[:, columns]

    return metric


def _logits(engine: Engine, final: Tensor, tokens: list[int]) -> Tensor:
    """These tokens' logits, [run, token], in float32 where the unembedding is a plain matrix.

    The engine's own logits are rounded to the model's precision, which can hide one head's effect.
    """
    parts = anatomy_of(engine.network)
    layer = parts.unembedding
    if parts.projections or type(layer) is not torch.nn.Linear or layer.weight.is_meta:
        return engine.logits(final)[:, tokens]
    logits = final.float() @ layer.weight[tokens].to(final.device).float().T
    if layer.bias is not None:
        logits += layer.bias[tokens].to(logits)
    return cap_logits(logits * parts.logit_scale, parts.logit_cap)


def cosine_distance(final: Tensor) -> Tensor:
    """Each run's cosine distance from the first, [run, 1], given [run, d_model].

    It is half the squared distance of unit vectors, since 1 - cos would round small ones to zero.
    """
    unit = torch.nn.functional.normalize(final.float(), dim=-1)
    return (unit - unit[0]).square().sum(-1, keepdim=True) / 2


def steered_positions(row: Row) -> range:
    """The positions of a forced row that its vector acts on. All its edits have one span."""
    at = within(row.edits[0].at, row) if row.edits else Span(0, 0)
    return range(at.start, at.stop or 0)


def patch_heads(engine: Engine, steered: Row, metric: Metric) -> Effects:
    """Give each head above the lowest steered layer its unsteered output, one head at a time.

    Blocks without attention heads, such as recurrent ones, are left as they are.
    """
    card, lowest = engine.card, min(edit.site[1] for edit in steered.edits)
    layers = {n: shape for n, shape in enumerate(card.heads) if shape and n > lowest}
    heads = [(layer, head) for layer, shape in layers.items() for head in range(shape.number)]
    cells = [
        [],
        [Cell(("z", layer)) for layer in layers],
        [Cell(("resid", card.n_layers - 1))],  # This gives the unsteered run.
        *([Cell(("z", layer), head)] for layer, head in heads),
    ]
    at = Span(steered_positions(steered).start)
    found = patch(engine, steered, replace(steered, edits=()), cells, metric, at).tolist()
    _, all_heads, no_steering, *each = found
    return Effects(dict(zip(heads, each, strict=True)), all_heads if heads else None, no_steering)
