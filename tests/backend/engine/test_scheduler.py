"""Seeded storms of submissions, cancels and lack of memory, in the order of work that a GPU has."""

import random
from collections import Counter
from dataclasses import replace

import plain
import pytest
import tiny
import torch

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.backoff import Backoff, Limits
from reasonscope.backend.engine.taps import Keep, Mean
from reasonscope.backend.rows import (
    EVERYWHERE,
    FINAL,
    STEER_FROM,
    Edit,
    Finished,
    Row,
    Sampling,
    Span,
    Token,
)

STOP = frozenset(range(3, 15))
VECTORS = 3 * torch.randn(3, 48, generator=torch.Generator().manual_seed(0))


def cramped(family="llama", page=4, cells=128, pass_tokens=16, max_rows=6):
    """An engine that starts each step before it reads the last, with NaN in unwritten cells."""
    roomy = tiny.engine(family)
    engine = Engine(roomy.card, roomy.network, memory_gb=0.01, max_rows=max_rows)
    executor = engine._executor
    executor.looks_ahead, executor.page, executor.pass_tokens = True, page, pass_tokens
    executor.reallocate(cells)
    for layer in executor.cache.layers:
        layer.fill_(torch.nan)
    return engine


def random_row(rng):
    start = [*range(20, 40)][: rng.choice([1, 8, 16, 20])]
    prompt = start + rng.choices([50, 51], k=rng.choice([0, 0, 1, 12]))
    reply = rng.choices(range(3, 259), k=rng.choice([0, 0, 3, 18]))
    spans = [*STEER_FROM.values(), Span(-2, len(reply)), Span(len(reply))]
    edits = tuple(
        Edit(("resid", rng.randrange(3)), value, rng.choice(["add", "ablate"]), rng.choice(spans))
        for value in VECTORS[: rng.randrange(3)]
    )
    sampling = Sampling(rng.choice([1, 2, 9, 30]), rng.choice([0, 1.5]), rng.randrange(9), 1, STOP)
    read = rng.choice([*spans, Span(1, 5)])
    return Row(prompt, reply, rng.choice([None, sampling, sampling, sampling]), edits, read)


def unrelated_rows(rng):
    return [random_row(rng) for _ in range(rng.randint(1, 6))]


def random_edit(rng, spans):
    """Of any operation and site. Over a span that ends, it may have a value for each position."""
    op, at = rng.choice(["add", "add", "ablate", "set"]), rng.choice(spans)
    kind, head, width = rng.choice([("resid", None, 48)] * 3 + [("z", None, 64), ("z", 1, 16)])
    by_position = at.stop is not None and op != "ablate" and rng.random() < 0.5
    shape = (at.stop - at.start, width) if by_position else (width,)
    value = torch.randn(shape, generator=torch.Generator().manual_seed(rng.randrange(99)))
    return Edit((kind, rng.randrange(4)), 3 * value, op, at, head)


def arms_and_options(rng):
    """Rows of one text, which can share the layers under their edits, or a steered stem."""
    prompt, reply = rng.choices(range(3, 259), k=rng.choice([5, 19])), [*range(60, 71)]
    start = rng.choice([-1, -4, 0])
    spans = rng.choice([[Span(start), Span(start, 4), Span(start, 11)], [EVERYWHERE], [Span(0)]])
    arms = [(), *(tuple(random_edit(rng, spans) for _ in range(n)) for n in (1, 1, 1, 2))]
    tails, samplings = [[], [5], [6, 7]], [None]
    if rng.random() < 0.5:
        tails, samplings = [[]], [None, *(Sampling(n, stop=STOP) for n in (1, 4, 4, 20))]
    read = rng.choice([Span(10), Span(9), Span(9, 11)])
    rows = [Row(prompt, reply + t, rng.choice(samplings), e, read) for t in tails for e in arms]
    return rng.sample(rows, len(rows))


def storm(engine, rng, monkeypatch, rows):
    """Gives the tickets, the events, and the step from which each cancelled ticket is silent."""
    stack, tickets, events, cancelled = engine._executor.stack, [], [], {}
    faults = {rng.randrange(300) for _ in range(rng.randrange(3))}
    calls = iter(range(10**9))

    def fragile(function):
        def call(*args):
            if next(calls) in faults:
                raise torch.OutOfMemoryError("out of memory")
            return function(*args)

        return call

    monkeypatch.setattr(stack, "run", fragile(stack.run))
    for _ in range(5000):
        engine._scheduler._drawn = engine._scheduler._ended = 1  # it expects replies of one token
        if len(tickets) < 8 and rng.random() < 0.5:
            site = ("resid", rng.randrange(4))
            taps = rng.choice([[], [Keep(site), Mean(site, fragile(torch.clone))]])
            final = [Keep(FINAL, engine.logits)] * (bool(taps) and rows is arms_and_options)
            tickets.append(engine.submit(rows(rng), taps + final))
        if tickets and len(cancelled) < 2 and rng.random() < 0.05:
            engine.cancel(ticket := rng.choice(tickets))
            cancelled.setdefault(ticket, len(events))
        events += engine.step()
        if len(tickets) == 8 and not engine.busy:
            return tickets, events, cancelled
    raise AssertionError("the rows never finished")


def assert_as_if_alone(family, result):
    roomy, row, taps = tiny.engine(family), result.ticket.rows[result.row], result.ticket.taps
    whole = replace(row, reply=[*row.reply, *result.tokens])
    logits, resid = plain.forward(roomy.network, whole, taps[0].site[1] if taps else 0)
    logprobs = logits[len(row.prompt) + len(row.reply) - 1 :].log_softmax(-1)
    expected = logprobs[range(len(result.tokens)), result.tokens]
    assert torch.allclose(torch.tensor(result.logprobs), expected, atol=1e-3)
    if taps:
        position = torch.arange(len(resid)) - len(row.prompt)
        fed = len(whole.reply) - (result.reason == "length")
        stop = fed if row.read.stop is None else min(fed, row.read.stop)
        within = (position >= row.read.start) & (position < stop)
        read = resid[within]
        kept, mean, *final = (tap.take(result.row) for tap in taps)
        assert len(kept) == len(read) and (mean is None) == (not len(read))
        if len(read):
            assert torch.allclose(kept, read, atol=1e-3)
            assert torch.allclose(mean, read.mean(0), atol=1e-3)
            assert all(torch.allclose(each, logits[within], atol=1e-3) for each in final)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 16))]
)
def test_no_storm_changes_loses_or_repeats_a_result(seed, monkeypatch):
    rng, family = random.Random(seed), ("llama", "gemma2")[seed % 2]
    rows, cells = (unrelated_rows, 128) if seed < 8 else (arms_and_options, 400)
    engine = cramped(family, (1, 4, 16)[seed % 3], cells, pass_tokens=rng.choice([16, 200]))
    engine._executor.pass_cost = 0
    tickets, events, cancelled = storm(engine, rng, monkeypatch, rows)

    ends = [event for event in events if isinstance(event, Finished)]
    assert set(Counter((end.ticket, end.row) for end in ends).values()) == {1}
    assert all(ticket in cancelled or all(ticket.results) for ticket in tickets)
    assert not any(e.ticket is ticket for ticket, at in cancelled.items() for e in events[at:])
    calm = tiny.engine(family).run([end.ticket.rows[end.row] for end in ends])
    for end, expected in zip(ends, calm, strict=True):
        streamed = [
            event.token
            for event in events
            if isinstance(event, Token) and (event.ticket, event.row) == (end.ticket, end.row)
        ]
        assert (streamed, end.tokens, end.reason) == (end.tokens, expected.tokens, expected.reason)
        assert_as_if_alone(family, end)

    cache, scheduler = engine._executor.cache, engine._scheduler
    assert len(cache._take(cache.n_pages)) == cache.n_pages, "pages leaked"
    assert sorted(scheduler._free_slots) == [*range(1, scheduler._max_rows + 1)]


@pytest.mark.parametrize(("family", "page"), [("llama", 1), ("gemma2", 4), ("llama", 16)])
def test_random_arms_that_share_their_prefill_equal_plain_hooks(family, page, monkeypatch):
    rng, engine = random.Random(page), cramped(family, page, cells=320, pass_tokens=100)
    engine._executor.pass_cost, cache, depths = 0, engine._executor.cache, set()
    copy = cache.copy
    monkeypatch.setattr(cache, "copy", lambda pages, n: (depths.add(n), copy(pages, n)))
    for _ in range(8):
        site = ("resid", rng.choice([1, 2, 2, 3]))
        taps = [Keep(site), Mean(site), Keep(FINAL, engine.logits)]
        for end in engine.run(arms_and_options(rng), taps):
            assert_as_if_alone(family, end)
    assert min(depths) < max(depths) == 4, "some arms should branch, and some stems be copied"


def test_a_forced_row_can_be_cancelled_while_its_pass_is_on_the_way():
    engine = cramped()
    kept = engine.submit([Row([5], (), Sampling(9, stop=frozenset()))])
    engine.step(), engine.step()
    forced = engine.submit([Row([6], [7, 8])], [Keep(("resid", 0))])
    engine.step()
    engine.cancel(forced)
    while engine.busy:
        engine.step()
    assert forced.results == [None] and len(kept.results[0].tokens) == 9


def test_a_lone_request_gets_its_first_token_at_once_after_a_reply_that_stopped():
    engine = cramped()
    engine.run([Row([5], (), Sampling(40, 1.5, stop=frozenset(range(60))))])
    engine.submit([Row([6], (), Sampling(9, stop=frozenset()))])
    assert [type(event) for event in engine.step()] == [Token]


def test_a_smaller_cache_that_does_not_fit_either_is_made_smaller_again(monkeypatch):
    engine, rows = cramped(), [Row([5, 6], (), Sampling(6, stop=frozenset()))]
    expected, empty = tiny.engine().run(rows)[0].tokens, torch.empty

    def scarce(*args, **options):
        if args == ((2, 2, 96, 16),):  # three quarters of the cache
            raise torch.OutOfMemoryError("out of memory")
        return empty(*args, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    engine._scheduler.shrink()
    assert engine.run(rows)[0].tokens == expected
    assert engine._executor.cache.layers[0].shape[2] == 72


def test_rows_under_way_survive_lending_the_cache_and_it_comes_back_whole():
    engine = cramped(cells=256)
    rows = [Row([5, 6 + n], (), Sampling(90, stop=frozenset())) for n in range(2)]
    ticket = engine.submit(rows)
    engine.step(), engine.step(), engine.step()
    with engine.lending(10**12, longest=0):
        assert engine._executor.cache.n_cells == 96, "what one waiting row needs"
        engine.step(), engine.step()
    assert engine._executor.cache.n_cells == 256
    while engine.busy:
        engine.step()
    assert [end.tokens for end in ticket.results] == [end.tokens for end in tiny.engine().run(rows)]


def test_many_edits_of_past_rows_stop_costing_time_and_still_work_later():
    engine, sampling = cramped(), Sampling(5, stop=frozenset())
    many = tuple(Edit(("resid", n), value) for n in range(3) for value in VECTORS[:2])
    rows = [Row([5], (), sampling, edits) for edits in (many, many[:1], (), many[3:])]
    applied = []
    for row in rows:
        plain.assert_same_tokens(
            engine.run([row])[0].tokens, *plain.generate(engine.network, row, frozenset())
        )
        applied.append(len(engine._executor._kinds))
    assert applied == [6, 1, 1, 4]


def test_lending_a_little_keeps_the_cached_prompts():
    engine, row = cramped(), Row(range(20, 60), (), Sampling(1))
    engine.run([row])
    before = engine.tokens_run
    with engine.lending(1000, 40):
        engine.run([row])
    assert engine.tokens_run == before


def sizes(engine):
    return engine._scheduler._max_rows, engine._executor.pass_tokens, engine._executor.cache.n_cells


def test_the_batch_grows_back_once_memory_is_free_and_not_before(monkeypatch):
    engine = cramped(cells=1024, pass_tokens=64, max_rows=8)
    rows = [Row([5, 6 + n], (), Sampling(70, 1.0, n, stop=frozenset())) for n in range(8)]
    full, expected = sizes(engine), [end.tokens for end in tiny.engine().run(rows)]
    engine._scheduler.shrink(), engine._scheduler.shrink()
    with monkeypatch.context() as patch:
        patch.setattr("reasonscope.backend.engine.executor.free_bytes", lambda device: 0)
        engine.run(rows[:2])
        assert sizes(engine) == (2, 16, 576)
    assert [end.tokens for end in engine.run(rows)] == expected
    assert sizes(engine) == full


def test_tries_at_a_batch_that_never_fits_become_rarer():
    backoff, tries = Backoff(), []
    backoff.cut(Limits(8, 64))
    for step in range(1, 17_000):
        if backoff.due():
            tries.append(step)
            backoff.cut(backoff.undo())
    waits = [b - a for a, b in zip([0, *tries], tries, strict=False)]
    assert waits == [64, 128, 256, 512, 1024, 2048, 4096, 4096, 4096]


def test_a_row_that_needs_the_whole_cache_still_runs_after_it_shrank():
    engine, row = cramped(cells=128), Row(range(20, 130), (), Sampling(5, stop=frozenset()))
    engine._scheduler.shrink(), engine._scheduler.shrink()
    assert engine.run([row])[0].tokens == tiny.engine().run([row])[0].tokens
