"""A recorded reply wins ties within rounding and nothing else, by transformers' own logits."""

import plain
import pytest
import serving
import tiny
import torch
from served import HELLO, TONE, tone
from served import server as server

import reasonscope as rs
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.server import replay
from reasonscope.clients.live_client import Backend
from reasonscope.clients.live_conversation import Conversation
from reasonscope.vectors.transport import steering_entries

TURNS, LENGTH = (HELLO[0]["content"],), 6


@pytest.fixture
def ask(server):
    """The reply at a strength of 0.5, which is written beside one that has no record."""

    def reply(record, **fields):
        body = {"messages": [], "steering": steering_entries([TONE]), "recorded": {0.5: record}}
        body |= {"temperature": 0, "max_tokens": LENGTH} | fields
        talk = serving.converse(Conversation(Backend(server.url), body), TURNS, [0.5, 0])
        assert talk.reply(TURNS, 0).ties is None
        return talk.reply(TURNS, 0.5)

    return reply


def written(start=()):
    engine = tiny.engine()
    row = Row(engine.card.prompt(HELLO), start, Sampling(LENGTH - len(start)), (tone(0.5),))
    return [*start, *plain.generate(engine.network, row, engine.card.stop_tokens)[0]]


def next_logits(start):
    row = Row(tiny.engine().card.prompt(HELLO), start, edits=(tone(0.5),))
    return plain.forward(tiny.engine().network, row, 1)[0][-1]


def test_a_record_wins_a_tie_only_within_the_coarser_rounding(ask, monkeypatch):
    own = written()
    logits, tokens = next_logits(own[:2]).topk(2)
    record, gap = written([*own[:2], int(tokens[1])]), float(logits[0] - logits[1])
    for rounding, dtype, expected in (
        (1.05 * gap, "bfloat16", (record, 1)),
        (0.95 * gap, "bfloat16", (own, None)),
        (1.05 * gap, None, (own, None)),
    ):
        monkeypatch.setitem(replay.ROUNDING, "bfloat16", rounding)
        reply = ask(record, recorded_dtype=dtype)
        assert (reply.tokens, reply.ties) == expected and reply.finish == "length"
        assert reply.text == tiny.engine().card.decode(reply.tokens)


def test_a_record_must_end_where_the_reply_does(ask, server, monkeypatch):
    own = written()
    assert ask(own).ties == 0
    for record, limit in (([], LENGTH), (own[:3], LENGTH), (own, 3)):
        reply = ask(record, max_tokens=limit)
        assert (reply.tokens, reply.ties) == (own[:limit], None)
    end = own.index(own[-1])
    monkeypatch.setitem(vars(server.engine.card), "stop_tokens", frozenset([own[end]]))
    assert (ask(own[:end]).ties, ask(own[:end]).finish) == (0, "stop")
    assert (ask(own).tokens, ask(own).ties) == (own[:end], None)


def test_a_chat_keeps_a_record_only_at_its_own_strength():
    chat = rs.Chat(rs.load(tiny.folder(), memory_gb=0.1), TONE, [0, 0.5], max_tokens=LENGTH)
    with pytest.raises(rs.UserError, match="no strength 3"):
        chat.send(TURNS[0], recorded={3: written()})
    replies = chat.send(TURNS[0], recorded={0: written(), 0.5: written()})
    assert chat.ties == {0: None, 0.5: 0}
    assert replies[0] != replies[0.5] == tiny.engine().card.decode(written())


def test_a_sample_is_checked_under_its_own_noise(ask):
    how = {"temperature": 1.5, "top_p": 0.9}
    first, second = (ask(None, seed=seed, **how).tokens for seed in (1, 2))
    assert first != second and ask(first, seed=1, **how).ties == 0
    for record in (first, written()):
        reply = ask(record, seed=2, **how)
        assert (reply.tokens, reply.ties) == (second, None)


def test_a_recorded_option_wins_only_a_tie(ask, monkeypatch):
    tokens = [tiny.engine().card.encode(option)[0] for option in "AB"]
    logits = next_logits([])[tokens]
    best, worst = "AB"[logits.argmax()], "AB"[logits.argmin()]
    for share, expected in ((1.05, (worst, 1)), (0.95, (best, None))):
        monkeypatch.setitem(replay.ROUNDING, "bfloat16", share * float(torch.diff(logits).abs()))
        reply = ask(worst, options=["A", "B"], recorded_dtype="bfloat16")
        assert (reply.text, reply.ties) == expected
