"""Head patching on one steered reply: which heads carry the vector's effect to the answer?"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from reasonscope.backend.analysis.patching import Cell, Metric, patch
from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.sampling import cap_logits
from reasonscope.backend.model import ModelCard, logit_cap
from reasonscope.backend.rows import Row, Span, Tokens
from reasonscope.precompute.sweep.tokens import tokens_before


class Effects(NamedTuple):
    """Each is the metric's figures: one for each option, or one distance."""

    heads: dict[tuple[int, int], list[float]]  # by layer and head
    all_heads: list[float] | None
    no_steering: list[float]


def options_at(
    card: ModelCard,
    tokens: Tokens,
    answer: tuple[int, int],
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
    written = [card.encode(before + option) for option in options]
    columns = enumerate(zip_longest(*written, fillvalue=min(card.stop_tokens)))
    length, firsts = next((n, column) for n, column in columns if len(set(column)) > 1)
    stem = card.decode(written[0][:length])
    own = tokens_before(card, tokens, len(stem))  # encoding its text may give other tokens
    return own if card.decode(own) == stem else written[0][:length], list(firsts)


def option_leads(engine: Engine, options: Sequence[int]) -> Metric:
    """[run, option]: each token's logit minus the others' mean, less the first, unpatched, run's.

    Against the best other, a head that favours one of three options would not cancel over items.
    """
    tokens = sorted(set(options))
    columns = [tokens.index(option) for option in options]
    # In float32: half-precision logits are too coarse for one head's effect.
    unembedding = engine.network.lm_head.weight[tokens].float()
    cap = logit_cap(engine.card.config)

    def metric(final: Tensor) -> Tensor:
        logits = cap_logits(final.float() @ unembedding.T, cap)
        moved = logits - logits[0]
        others = (moved.sum(-1, keepdim=True) - moved) / (len(tokens) - 1)
        return (moved - others)[:, columns]

    return metric


def cosine_distance(final: Tensor) -> Tensor:
    """[run, 1]: from the first, unpatched, run. Unlike 1 - cos, this keeps small distances."""
    unit = torch.nn.functional.normalize(final.float(), dim=-1)
    return (unit - unit[0]).square().sum(-1, keepdim=True) / 2


def steered_positions(row: Row) -> range:
    """Those of a forced row. All edits of one vector have the same span."""
    if not row.edits:
        return range(0)
    at, end = row.edits[0].at, len(row.reply)
    return range(max(at.start, -len(row.prompt)), end if at.stop is None else min(at.stop, end))


def patch_heads(engine: Engine, steered: Row, metric: Metric) -> Effects:
    """Gives each head above the steered layer its unsteered output, wherever that can differ."""
    card, lowest = engine.card, min(edit.site[1] for edit in steered.edits)
    layers = range(lowest + 1, card.n_layers)
    heads = list(product(layers, range(card.n_heads)))
    cells = [
        [],
        [Cell(("z", layer)) for layer in layers],
        [Cell(("resid", card.n_layers - 1))],  # the whole stream: the unsteered run
        *([Cell(("z", layer), head)] for layer, head in heads),
    ]
    at = Span(steered_positions(steered).start)
    found = patch(engine, steered, replace(steered, edits=()), cells, metric, at).tolist()
    _, all_heads, no_steering, *each = found
    return Effects(dict(zip(heads, each, strict=True)), all_heads if heads else None, no_steering)
