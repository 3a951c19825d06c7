"""The engine against transformers, on the CPU and, where there is one, on a GPU."""

import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import plain
import pytest
import tiny
import torch

from reasonscope.backend.analysis.likelihood import (
    Question,
    arm_logprobs,
    option_logprobs,
    reply_kl,
    reply_logprobs,
)
from reasonscope.backend.analysis.patching import Cell, patch
from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep, Mean
from reasonscope.backend.rows import STEER_FROM, Edit, Failed, Finished, Row, Sampling, Span, Token
from reasonscope.errors import UserError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEVER = frozenset()
families = pytest.mark.parametrize("family", tiny.FAMILIES)


@pytest.fixture
def engine():
    return tiny.engine("llama", DEVICE)


def close(a, b):
    torch.testing.assert_close(torch.as_tensor(a), torch.as_tensor(b), atol=3e-4, rtol=1e-4)


def vector(seed, width=48):
    return 3 * torch.randn(width, generator=torch.Generator().manual_seed(seed))


def prompts(*lengths):
    """Ragged, and with a beginning in common."""
    rng = random.Random(sum(lengths))
    return [[*range(3, 23), *rng.choices(range(3, 259), k=n)][:n] for n in lengths]


def arms():
    yield ()
    for seed, at in enumerate(STEER_FROM.values()):
        yield (Edit(("resid", seed), vector(seed), at=at),)
    yield (
        Edit(("resid", 1), vector(3)),
        Edit(("resid", 1), vector(4), at=Span(-1)),
        Edit(("resid", 1), vector(5), "ablate"),
        Edit(("resid", 3), vector(6)),
    )


def sweep(sampling, lengths=(1, 19, 45, 83)):
    return [Row(p, sampling=sampling, edits=e) for p in prompts(*lengths) for e in arms()]


def sampled(n_rows=40):
    """Rows of many lengths, some of which stop by themselves."""
    rows, stop = sweep(None, (5, 30, 31, 70, 20, 9, 50, 64)), frozenset(range(3, 15))
    return [
        replace(row, sampling=Sampling(1 + n * 7 % 23, 1.0, key=n, stop=stop))
        for n, row in enumerate(rows[:n_rows])
    ]


def outcome(results):
    return [(result.tokens, result.reason) for result in results]


@families
def test_greedy_tokens_equal_generate_with_a_hook(family):
    engine = tiny.engine(family, DEVICE)
    rows = sweep(Sampling(8), (1, 19, 83)) + sweep(Sampling(30), (21,))[:2]
    results = engine.run(rows)
    for row, result in zip(rows, results, strict=True):
        tokens, logits = plain.generate(engine.network, row, engine.card.stop_tokens)
        plain.assert_same_tokens(result.tokens, tokens, logits)
        if result.tokens == tokens:
            close(result.logprobs, logits.log_softmax(-1)[range(len(tokens)), tokens])
    assert len({tuple(result.tokens) for result in results}) > 12, "steering changed nothing"


def test_strength_zero_is_no_steering(engine):
    (prompt,) = prompts(40)
    zeros = [(Edit(("resid", 1), torch.zeros(48), at=at),) for at in STEER_FROM.values()]
    results = engine.run([Row(prompt, (), Sampling(20), edits) for edits in [(), *zeros]])
    assert all(result.tokens == results[0].tokens for result in results)


@families
def test_a_forced_pass_reproduces_decoding(family):
    engine, rows = tiny.engine(family, DEVICE), sampled(20)
    live, again = Mean(("resid", 2)), Mean(("resid", 2))
    results = engine.run(rows, [live])
    forced = [replace(r, reply=f.tokens, sampling=None) for r, f in zip(rows, results, strict=True)]
    # A reply that was cut off never had its last token as an input.
    fed = [len(result.tokens) - (result.reason == "length") for result in results]
    engine.run([replace(r, read=Span(0, n)) for r, n in zip(forced, fed, strict=True)], [again])
    assert {result.reason for result in results} == {"stop", "length"}
    for n, logprobs in enumerate(reply_logprobs(engine, forced)):
        close(logprobs, results[n].logprobs)
        if not fed[n]:
            assert live.take(n) is None and again.take(n) is None
            continue
        resid = plain.forward(engine.network, forced[n], layer=2)[1][len(rows[n].prompt) :]
        close(live.take(n), resid[: fed[n]].mean(0))
        close(again.take(n), resid[: fed[n]].mean(0))


def test_an_edit_can_cover_part_of_a_forced_reply(engine):
    prompt, reply = prompts(30, 25)
    edits = (
        Edit(("resid", 0), vector(1), at=Span(2, 9)),
        Edit(("resid", 1), vector(2), at=Span(20)),
    )
    row = Row(prompt, reply, Sampling(6), edits)
    (result,) = engine.run([row])
    plain.assert_same_tokens(result.tokens, *plain.generate(engine.network, row, {2}))


def test_results_ignore_batch_size_memory_and_company(engine):
    rows = sampled()
    expected = outcome(engine.run(rows))
    weights = sum(weight.nbytes for weight in engine.network.parameters())
    cramped = Engine(engine.card, engine.network, (weights + 400_000) / 1e9, max_rows=3)
    cramped._executor.pass_tokens = 16
    assert outcome(cramped.run(rows)) == expected
    assert outcome(cramped.run(rows[::-1])) == expected[::-1]
    with ThreadPoolExecutor(8) as pool:
        alone = list(pool.map(lambda row: engine.run([row])[0], rows))
    assert outcome(alone) == expected
    with pytest.raises(UserError, match="memory_gb"):
        cramped.run([Row([3] * 1000, sampling=Sampling(1))])


def test_rows_that_outgrow_memory_wait_and_resume_unchanged(engine):
    weights = sum(weight.nbytes for weight in engine.network.parameters())
    cramped = Engine(engine.card, engine.network, (weights + 1_000_000) / 1e9)
    rows = sweep(Sampling(110, 1.0, stop=NEVER), (20, 21))
    roomy, tight = Keep(("resid", 1)), Keep(("resid", 1))
    expected = outcome(engine.run(rows, [roomy]))
    cramped.run([Row([3], (), Sampling(2))] * 8)  # so that it expects short replies
    before = cramped.tokens_run
    assert outcome(cramped.run(rows, [tight])) == expected
    assert cramped.tokens_run - before > len(rows) * (110 + 21), "no row had to start again"
    for n in range(len(rows)):
        close(tight.take(n), roomy.take(n))


def test_a_prompt_is_computed_once_for_all_arms_and_a_common_start_once_for_all_prompts(engine):
    start, before = [200] * 64, engine.tokens_run
    edits = [(Edit(("resid", 1), vector(n)),) for n in range(8)]
    engine.run(
        [Row(start + [n] * 16, (), Sampling(3, stop=NEVER), e) for n in (5, 6) for e in edits]
    )
    assert engine.tokens_run - before == 64 + 2 * 16 + 16 * 2


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("layers", [(2, 2, 2, 2), (1, 2, 1, 3)])
def test_arms_that_steer_the_prompt_share_the_layers_under_their_edits(family, layers, monkeypatch):
    engine, everywhere = tiny.engine(family, DEVICE), STEER_FROM["prompt"]
    monkeypatch.setattr(engine._executor, "pass_cost", 0)
    rows = [
        Row(
            prompt, (), Sampling(new, stop=NEVER), (Edit(("resid", n), vector(new), at=everywhere),)
        )
        for prompt in prompts(37, 50)
        for n, new in zip(layers, (1, 4, 6, 5), strict=True)
    ]
    lowest, tokens = engine._executor.stack._blocks[0], []
    with lowest.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1])):
        ends = engine.run(rows)
    assert tokens[0] == 37 + 50 and all(count <= len(rows) for count in tokens[1:])
    for row, end in zip(rows, ends, strict=True):
        logits, _ = plain.forward(engine.network, replace(row, reply=end.tokens[:-1]))
        logprobs = logits[-len(end.tokens) :].log_softmax(-1)
        close(end.logprobs, logprobs[range(len(end.tokens)), end.tokens])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("steer_from", STEER_FROM)
@pytest.mark.parametrize("pass_cost", [0, 10_000])  # with and without branching
def test_the_options_after_a_steered_text_read_it_once(family, steer_from, pass_cost, monkeypatch):
    engine, (prompt, reply) = tiny.engine(family, DEVICE), prompts(37, 29)
    monkeypatch.setattr(engine._executor, "pass_cost", pass_cost)
    options, at = [[5, 6, 7], [8, 9], [10, 11, 12, 13]], STEER_FROM[steer_from]
    arms = [(Edit(("resid", layer), vector(n), at=at),) for n, layer in enumerate((1, 3, 0, 1))]
    engine.forget()
    before = engine.tokens_run
    [found] = arm_logprobs(engine, [Question(prompt, reply, options, arms)])
    if pass_cost:
        own = len(reply) + min(len(prompt), -at.start) - 1
        shared, tails = len(prompt) + len(reply) - 1 - own, sum(map(len, options))
        assert engine.tokens_run - before == shared + len(arms) * (own + tails)
    for edits, ours in zip(arms, found, strict=True):
        for option, logprob in zip(options, ours, strict=True):
            logits, _ = plain.forward(engine.network, Row(prompt, reply + option[:-1], None, edits))
            close(logprob, logits[-len(option) :].log_softmax(-1)[range(len(option)), option].sum())


def test_rows_with_the_same_tokens_can_each_read_their_keys_and_values(engine, monkeypatch):
    monkeypatch.setattr(engine._executor, "pass_cost", 0)
    [prompt], keys = prompts(30), Keep(("kv", 3))
    engine.run([Row(prompt[:10], (), Sampling(1))])  # it leaves a prefix with every layer
    engine.run([Row(prompt, read=Span(-20))] * 3, [keys])
    assert len(keys.take(0)) == 20
    close(keys.take(2), keys.take(0))


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.0, 0.5)])
def test_draws_follow_the_models_distribution(engine, temperature, top_p):
    (prompt,) = prompts(12)
    rows = [Row(prompt, (), Sampling(1, temperature, key, top_p, NEVER)) for key in range(4000)]
    counts = torch.tensor([result.tokens[0] for result in engine.run(rows)]).bincount(minlength=259)
    p = (plain.forward(engine.network, rows[0])[0][-1] / temperature).softmax(-1)
    ranked = p.sort(descending=True).values
    p[p < ranked[int((ranked.cumsum(0) < top_p).sum().clamp_max(258))]] = 0
    expected = 4000 * p / p.sum()
    assert counts[p == 0].sum() == 0
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_events_stream_every_token_once_with_its_rivals(engine):
    (prompt,) = prompts(12)
    row = Row(prompt, (), Sampling(5, stop=NEVER, top_logprobs=3))
    engine.submit([row])
    events = []
    while engine.busy:
        events += engine.step()
    *tokens, end = events
    assert isinstance(end, Finished) and [token.token for token in tokens] == end.tokens
    best = plain.forward(engine.network, row)[0][-1].log_softmax(-1).topk(3)
    assert [token for token, _ in tokens[0].top] == best.indices.tolist()
    close([logprob for _, logprob in tokens[0].top], best.values)


def test_cancelling_frees_the_rows_and_spares_the_others(engine):
    rows = sampled(10)
    expected = outcome(engine.run(rows))
    endless = engine.submit([Row([5, 6], (), Sampling(3000, stop=NEVER))] * 12)
    kept = engine.submit(rows)
    for _ in range(3):
        engine.step()
    engine.cancel(endless)
    later = [event for _ in range(60) for event in engine.step()]
    assert not engine.busy and all(event.ticket is kept for event in later)
    assert outcome(kept.results) == expected


def test_out_of_memory_shrinks_the_batch_and_loses_nothing(engine):
    rows, pooled, kept = sampled(), Mean(("resid", 1)), Keep(("resid", 0))
    expected = outcome(engine.run(rows, [pooled, kept]))
    calls = []

    def greedy_for_memory(x):
        calls.append(len(x))
        if len(calls) in (4, 9) or (len(calls) > 12 and len(x) > 16 + 128):
            raise torch.OutOfMemoryError("out of memory")
        return x

    small = Engine(engine.card, engine.network, memory_gb=0.1, max_rows=32)
    taps = [Keep(("resid", 0)), Mean(("resid", 1), greedy_for_memory)]
    ticket, events = small.submit(rows, taps), []
    while small.busy:
        events += small.step()
    assert outcome(ticket.results) == expected and small._scheduler._max_rows <= 8
    for n, (tokens, _) in enumerate(expected):
        assert [e.token for e in events if isinstance(e, Token) and e.row == n] == tokens
        close(taps[0].take(n), kept.take(n))
        if pooled.take(n) is not None:
            close(taps[1].take(n), pooled.take(n))


def test_memory_that_never_suffices_is_a_clear_error(engine):
    def hopeless(x):
        raise torch.OutOfMemoryError("out of memory")

    small = Engine(engine.card, engine.network, memory_gb=0.1, max_rows=4)
    with pytest.raises(UserError, match="one sequence at a time"):
        small.run(sampled(5), [Mean(("resid", 1), hopeless)])
    assert outcome(small.run(sampled(5))) == outcome(engine.run(sampled(5)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row([]), "empty"),
        (Row([259]), "Token ids"),
        (Row([3] * 4090, sampling=Sampling(7)), "context of 4096"),
        (Row([3], edits=(Edit(("resid", 4), vector(0)),)), "no layer 4"),
        (Row([3], edits=(Edit(("resid", 0), vector(0, 47)),)), "width 48"),
        (Row([3], edits=(Edit(("resid", 0), vector(0) / 0),)), "NaN or infinity"),
    ],
)
def test_a_bad_row_is_refused_before_any_runs(engine, row, message):
    with pytest.raises(UserError, match=message):
        engine.submit([Row([3], sampling=Sampling(1)), row])
    assert not engine.busy


def test_option_likelihoods_and_kl_equal_plain_forward_passes(engine):
    options = [[7], [8], [7, 9, 10], [7, 9, 11], [12, 13]]
    rows = [replace(row, reply=[40, 41, 42][: n % 4]) for n, row in enumerate(sweep(None, (9, 30)))]
    scores, divergences = option_logprobs(engine, rows, [options] * 10), reply_kl(engine, rows)

    def predictions(row, n):
        return plain.forward(engine.network, row)[0].log_softmax(-1)[-n - 1 : -1]

    for row, score, divergence in zip(rows, scores, divergences, strict=True):
        for option, ours in zip(options, score, strict=True):
            logprobs = predictions(replace(row, reply=[*row.reply, *option]), len(option))
            close(ours, logprobs[range(len(option)), option].sum())
        p, q = (predictions(each, len(row.reply)) for each in (replace(row, edits=()), row))
        close(divergence, (p.exp() * (p - q)).sum(-1))


@families
@pytest.mark.parametrize("at", [Span(0), Span(-3, 2)])
def test_patching_equals_plain_hooks(family, at):
    engine = tiny.engine(family, DEVICE)
    network, (prompt, other, reply) = engine.network, prompts(40, 33, 9)
    target, donor = Row(prompt, reply, edits=(Edit(("resid", 1), vector(1)),)), Row(other, reply)
    heads = [[Cell(("z", layer), head)] for layer in range(4) for head in (0, 3)]
    cells = [[], *heads, [Cell(("resid", 1))], [Cell(("z", 2))], [*heads[2], *heads[3], *heads[6]]]
    where = slice(at.start - len(reply), at.stop and at.stop - len(reply))

    def run(row, visit):
        handles = []
        with plain.hooked(network, row), torch.no_grad():
            for n, layer in enumerate(network.model.layers):
                handles += [
                    layer.register_forward_hook(lambda _, a, x, n=n: visit(("resid", n), x)),
                    layer.self_attn.o_proj.register_forward_pre_hook(
                        lambda _, a, n=n: visit(("z", n), a[0])
                    ),
                ]
            logits = network(torch.tensor([[*row.prompt, *row.reply]], device=DEVICE)).logits
        for handle in handles:
            handle.remove()
        return logits[0, -1].cpu()

    recorded = {}
    run(donor, lambda site, x: recorded.update({site: x.clone()}))
    ours = patch(engine, target, donor, cells, engine.logits, at)
    for together, logits in zip(cells, ours, strict=True):

        def put(site, x, together=together):
            for head in (cell.head for cell in together if cell.site == site):
                columns = slice(None) if head is None else slice(16 * head, 16 * head + 16)
                x[:, where, columns] = recorded[site][:, where, columns]

        close(logits, run(target, put))
    assert (ours[1:] - ours[0]).abs().amax(-1).median() > 0.01


def test_a_taps_memory_is_freed_without_waiting_for_a_collection(engine):
    tap = Keep(("resid", 1))
    alive = weakref.ref(tap)
    gc.disable()
    try:
        engine.run(sweep(Sampling(3), (19,)), [tap])
        engine.run(sweep(Sampling(1), (5,)))  # a GPU's last step is still in flight until then
        del tap
        assert alive() is None
    finally:
        gc.enable()


def test_one_thread_steps_for_all_and_a_taps_error_ends_only_its_own_wait(engine):
    rows, threads, both_wait = sampled(8), set(), threading.Event()
    expected = outcome(engine.run(rows))

    def patient(x):
        threads.add(threading.current_thread())
        assert both_wait.wait(30)
        return x

    def broken(x):
        threads.add(threading.current_thread())
        raise ValueError("broken")

    with ThreadPoolExecutor(2) as pool:
        calls = []
        for fn in (patient, broken):
            calls.append(pool.submit(engine.run, rows, [Mean(("resid", 1), fn)]))
            while len(engine._awaited) < len(calls):
                time.sleep(0.001)
        both_wait.set()
    assert outcome(calls[0].result()) == expected and str(calls[1].exception()) == "broken"
    assert len(threads) == 1 and not engine.busy and not vars(calls[1].exception())


class Unclearable(Keep):
    def clear(self, row):
        raise ValueError("broken")


@pytest.mark.parametrize("fault", ["tap", "clear", "row", "memory"])
def test_a_ticket_that_fails_is_an_event_and_the_others_go_on(engine, fault):
    def broken(x):
        raise torch.OutOfMemoryError("out of memory") if fault == "memory" else ValueError("broken")

    rows, alone = sampled(6), Keep(("resid", 1))
    expected = outcome(engine.run(rows, [alone]))
    small = Engine(engine.card, engine.network, memory_gb=0.1, max_rows=16)
    # No tap is at fault in "row": asking for more rivals than there are tokens fails a whole pass.
    bad_row = Row([5, 6], (), Sampling(30, stop=NEVER, top_logprobs=999 * (fault == "row")))
    bad_taps = {"row": [], "clear": [Unclearable(("resid", 0))]}
    first = small.submit(rows, [Keep(("resid", 1))])
    bad = small.submit([bad_row] * 2, bad_taps.get(fault, [Mean(("resid", 0), broken)]))
    last = small.submit(rows)
    events = small.step()
    if fault == "clear":
        small.forget()
    while small.busy:
        events += small.step()
    [failed] = [event for event in events if isinstance(event, Failed)]
    assert failed is [event for event in events if event.ticket is bad][-1]
    kind = {"row": RuntimeError, "memory": UserError}.get(fault, ValueError)
    assert isinstance(failed.error, kind) and bad.results == [None, None]
    assert outcome(first.results) == outcome(last.results) == expected
    for n in range(len(rows)):
        close(first.taps[0].take(n), alone.take(n))


def test_the_length_of_an_ablated_direction_does_not_matter(engine):
    edits = [(Edit(("resid", 1), vector(0) * x, "ablate"),) for x in (1, 1e-23, 1e25, 0)]
    *scaled, zero, none = reply_logprobs(
        engine, [Row([5], [6, 7, 8], edits=e) for e in [*edits, ()]]
    )
    close(torch.stack(scaled), scaled[0].expand(3, -1))
    close(zero, none)
    assert (scaled[0] - none).abs().max() > 0.01
