"""Batches of mixed rows, and their comparison with single rows through transformers."""

from dataclasses import replace

import plain
import torch

from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.rows import EVERYWHERE, FINAL, Edit, Row, Sampling, Span


def tokens(length, seed=0):
    draw = torch.Generator().manual_seed(seed + length)
    return torch.randint(3, 259, (length,), generator=draw).tolist()


def new(count, *how, **more):
    return Sampling(count, *how, stop=frozenset(), **more)


def assert_close(ours, theirs, share):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= share * max(1, theirs.abs().max())


def assert_equal_to_single_rows(engine, rows, network=None, site=("resid", 1), share=1e-3):
    """Each row's tokens, logits and activations are those of one uncached pass over it alone."""
    rows = [replace(row, read=EVERYWHERE) for row in rows]
    logits, states = Keep(FINAL, engine.logits), Keep(site)
    for n, (row, end) in enumerate(zip(rows, engine.run(rows, [logits, states]), strict=True)):
        assert len(end.tokens) == (row.sampling.max_tokens if row.sampling else 0)
        whole = replace(row, reply=[*row.reply, *end.tokens[:-1]])
        theirs, their_states = plain.forward(network or engine.network, whole, site[1], site[0])
        assert_close(logits.take(n), theirs, share)
        assert_close(
            states.take(n), their_states.mean(1) if their_states.ndim == 3 else their_states, share
        )
        steps = theirs[len(theirs) - len(end.tokens) :]
        plain.assert_same_tokens(end.tokens, steps.argmax(-1).tolist(), steps)


def mixed_rows(card):
    """Of many lengths, that end at different steps, with every kind of edit."""
    draw = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, card.d_model, generator=draw)
    rows = [
        Row(tokens(1), (), new(6), (Edit(("resid", 0), a),)),
        Row(tokens(37), (), new(2), (Edit(("resid", 0), b, "ablate", EVERYWHERE),)),
        Row(tokens(9), tokens(3), new(5), (Edit(("resid", 1), c, "add", Span(-2, 1)),)),
        Row(tokens(9, 1), tokens(3), new(7)),
        Row(
            tokens(20),
            tokens(5),
            None,
            (Edit(("resid", 0), torch.stack([a, b]), "set", Span(1, 3)),),
        ),
        Row(tokens(2), tokens(2)),
    ]
    for layer, heads in list(enumerate(card.heads))[:3]:
        if heads:
            edit = Edit(
                ("z", layer), a.repeat(8)[: heads.width], "set", Span(-1), head=heads.number - 1
            )
            rows.append(Row(tokens(4 + layer), (), new(3), (edit,)))
    return rows
