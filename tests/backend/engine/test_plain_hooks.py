"""The plain path against single rows through transformers, for every decoder family."""

import copy
import threading
import weakref
from dataclasses import replace

import accelerate
import families
import plain
import pytest
import tiny
import torch
import transformers
from batches import assert_close, assert_equal_to_single_rows, mixed_rows, new, tokens

from reasonscope.backend.engine import Engine, load_engine
from reasonscope.backend.engine.self_check import check_against_transformers
from reasonscope.backend.engine.stack import Stack
from reasonscope.backend.engine.taps import Keep, Mean
from reasonscope.backend.model import card_from, read_card
from reasonscope.backend.rows import EVERYWHERE, FINAL, Edit, Failed, Row, Span, Token
from reasonscope.errors import UserError

QUICK = ["gpt2", "bloom", "mamba", "qwen3_5_text"]
REFUSED = {
    "cpmant": "do not take its tokens as usual",
    "hrm_text": "not one stack of blocks",
    "inkling2_text": "outputs are not its residual stream",
    "reformer": "do not take its tokens as usual",
}


def hooks_on(network, **options):
    return Engine(card_from(network, tiny.tokenizer()), network, plain=True, **options)


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in families.FAMILIES],
)
def test_a_mixed_batch_equals_single_rows_or_the_family_is_refused(family):
    # With few heads to rank tokens, many ranks tie, and transformers breaks ties by the length.
    indexed = hasattr(families.config(family), "index_n_heads")
    network = families.network(family, **{"index_n_heads": 32} if indexed else {})
    if family in REFUSED:
        with pytest.raises(UserError, match=REFUSED[family]):
            hooks_on(network)
        return
    engine = hooks_on(network)
    rows = mixed_rows(engine.card)
    if engine._hooks.abilities.n_streams > 1:
        with pytest.raises(UserError, match="residual streams"):
            engine.run([rows.pop(4)])
    assert_equal_to_single_rows(engine, rows)
    # Rows that differ only after their prompt share its pass.
    arms = [
        Row(tokens(n), (), new(4), row.edits)
        for n in (5, 15)
        for row in mixed_rows(engine.card)[:4:3]
    ]
    for row, end in zip(arms, engine.run(arms), strict=True):
        logits = plain.forward(network, replace(row, reply=end.tokens[:-1]))[0][-4:]
        plain.assert_same_tokens(end.tokens, logits.argmax(-1).tolist(), logits)
    # Rows that arrive one by one widen a batch past the sliding window, and then narrow it again.
    engine._hooks._pass_cells = float("inf")
    for ticket, logits in arrive_in_turn(engine, [(2, 9), (30, 2), (4, 6), (14, 3)]):
        whole = replace(ticket.rows[0], reply=ticket.results[0].tokens[:-1])
        assert_close(logits.take(0), plain.forward(network, whole)[0], 1e-3)


def arrive_in_turn(engine, sizes):
    """Start a row of each prompt and reply length, a step apart. Gives tickets and taps."""
    started = []
    for n_prompt, n_new in sizes:
        row, logits = (
            Row(tokens(n_prompt), (), new(n_new), read=EVERYWHERE),
            Keep(FINAL, engine.logits),
        )
        started.append((engine.submit([row], [logits]), logits))
        engine.step(), engine.step()
    while engine.busy:
        engine.step()
    return started


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text"])
def test_late_rows_share_a_pass_unless_their_padding_would_cost_more(family):
    engine, shapes = hooks_on(families.network(family)), []
    engine.network.get_input_embeddings().register_forward_hook(
        lambda module, args, out: shapes.append(tuple(out.shape[:2]))
    )
    arrive_in_turn(engine, [(5, 4), (9, 3)])
    assert shapes == [(1, 5), (1, 1), (1, 9), (2, 1), (2, 1)]
    engine._hooks._pass_cells, shapes[:] = 2, []
    arrive_in_turn(engine, [(5, 4), (9, 3)])
    assert shapes == [(1, 5), (1, 1), (1, 9), *[(1, 1)] * 4]


def test_a_batch_that_rows_keep_joining_does_not_keep_growing():
    engine, widths = hooks_on(families.network("gpt2")), []
    engine.network.register_forward_pre_hook(
        lambda module, args, keys: widths.append(keys["attention_mask"].shape[1]), with_kwargs=True
    )
    arrive_in_turn(engine, [(3, 4)] * 20)
    assert len(widths) == 42 and max(widths[:40]) == 6


def assert_no_hooks(network):
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())


@pytest.mark.parametrize("site", [("resid", 2), ("z", 1), FINAL])
def test_both_engines_draw_the_same_samples_and_read_the_same_sites(site):
    fast = tiny.engine()
    push = Edit(FINAL, torch.linspace(-1, 1, fast.card.d_model))
    rows = [
        Row(tokens(n), tokens(2), new(9, 0.9, key=n, top_p=0.9, top_logprobs=3), (push,), Span(-2))
        for n in (3, 30, 3, 11)
    ]
    found = []
    for engine in (fast, hooks_on(fast.network)):
        means, events = Mean(site), []
        engine.submit(rows, [means])
        while engine.busy:
            events += engine.step()
        drawn = sorted((e for e in events if isinstance(e, Token)), key=lambda e: e.row)
        pooled = torch.stack([means.take(n) for n in range(len(rows))])
        numbers = torch.tensor([[e.logprob, *sum(e.top, ())] for e in drawn])
        found.append(([e.token for e in drawn], numbers, pooled, engine.lens(torch.ones(2, 48))))
    assert fast.plain_reason is None and found[0][0] == found[1][0] and len(found[0][0]) == 36
    for ours, theirs in zip(found[1][1:], found[0][1:], strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_a_hybrid_model_falls_back_says_so_and_has_heads_only_where_it_attends():
    said = []
    engine = load_engine(read_card(families.folder("jamba")), "cpu", say=said.append)
    assert "runs through plain hooks" in said[-1] and engine.plain_reason in said[-1]
    engine.warm_up()
    with engine.lending(10**12, longest=0):
        assert_equal_to_single_rows(engine, mixed_rows(engine.card), site=("z", 1))
    assert engine.longest_row == engine.card.context and engine.rows_run == 7
    with pytest.raises(UserError, match=r"Layer 2 .* no attention heads .* layers 1, 3"):
        engine.run([Row([5], [6])], [Keep(("z", 2))])


def test_a_model_that_fails_the_fast_engines_check_gets_that_memory_back(monkeypatch):
    caches, logits = [], Stack.logits

    def fails(engine):
        caches.append(weakref.ref(engine._executor.cache))
        check_against_transformers(engine)

    monkeypatch.setattr(Stack, "logits", lambda stack, final: 0.9 * logits(stack, final))
    monkeypatch.setattr("reasonscope.backend.engine.check_against_transformers", fails)
    engine = load_engine(read_card(tiny.folder()), "cpu")
    assert "logits differ" in engine.plain_reason and caches[0]() is None
    assert_equal_to_single_rows(engine, mixed_rows(engine.card))


def test_rows_decode_together_and_share_their_prompt():
    engine, shapes = hooks_on(families.network("mamba")), []
    engine.network.backbone.embeddings.register_forward_hook(
        lambda module, args, out: shapes.append(tuple(out.shape[:2]))
    )
    engine.run([Row(tokens(n), (), new(3)) for n in (5, 9) for _ in range(4)])
    assert shapes == [(2, 9), (8, 1), (8, 1)] and engine.tokens_run == 5 + 9 + 16


def test_a_model_that_padding_changes_is_found_out_in_half_precision_too():
    network = families.network("mamba").bfloat16()
    assert hooks_on(network)._hooks.abilities.pads
    network.backbone.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    abilities = hooks_on(network)._hooks.abilities
    assert abilities.caches and not abilities.pads


def test_a_row_keeps_its_own_rope_scaling_whatever_shares_its_batch():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    network = families.network("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    engine = Engine(card_from(network, tiny.tokenizer()), network)
    assert engine.plain_reason
    sampled = [Row(tokens(n), (), new(6)) for n in (4, 17, 30)]
    assert_equal_to_single_rows(engine, [*sampled, *(Row(tokens(n), [7]) for n in (4, 15, 16))])
    crossing = [Row(tokens(n), (), new(6)) for n in (4, 14, 16)]
    for row, end in zip(crossing, engine.run(crossing), strict=True):
        for step, token in enumerate(end.tokens):
            logits = plain.forward(network, Row(row.prompt, end.tokens[:step]))[0]
            assert logits[-1].argmax() == token


def test_a_logit_scale_that_is_not_known_is_refused():
    network = families.network("bloom")
    network.register_forward_hook(lambda module, args, out: replace(out, logits=out.logits * 0.9))
    with pytest.raises(UserError, match="logits read through them differ by 11"):
        hooks_on(network)


def test_a_late_row_starts_at_once_and_a_cancelled_one_leaves_the_rest_right():
    engine = hooks_on(families.network("qwen3_5_text"))
    rows = [Row(tokens(n), (), new(8)) for n in (6, 9, 3)]
    first, dropped = engine.submit(rows[:1]), engine.submit(rows[1:2])
    engine.step(), engine.step()
    engine.cancel(dropped)
    late = engine.submit(rows[2:])
    assert [event.ticket for event in engine.step()] == [late]
    while engine.busy:
        engine.step()
        assert_no_hooks(engine.network)
    assert dropped.results == [None]
    for ticket in (first, late):
        theirs = plain.generate(engine.network, ticket.rows[0], {259})
        plain.assert_same_tokens(ticket.results[0].tokens, *theirs)


@pytest.mark.parametrize("where", ["tap", "pass"])
def test_a_failure_ends_only_the_ticket_at_fault(where):
    engine = hooks_on(families.network("bloom"))

    def refuse(module, args):
        if where == "pass" and args[0].shape[1] == 13:
            raise ZeroDivisionError

    engine.network.get_input_embeddings().register_forward_pre_hook(refuse)
    bad = engine.submit([Row(tokens(13), (), new(4))], [Keep(FINAL, lambda x: 1 / 0)])
    good, events = engine.submit([Row(tokens(5), (), new(4))]), []
    while engine.busy:
        events += engine.step()
    assert [event.ticket for event in events if isinstance(event, Failed)] == [bad]
    theirs = plain.generate(engine.network, good.rows[0], {259})
    plain.assert_same_tokens(good.results[0].tokens, *theirs)


def test_the_batch_shrinks_when_memory_runs_out_and_no_row_changes(caplog):
    engine, most = hooks_on(families.network("lfm2")), [2]

    def starve(module, args):
        if args[0].shape[1] == 1 and len(args[0]) > most[0]:
            raise torch.OutOfMemoryError

    engine.network.model.layers[2].register_forward_pre_hook(starve)
    assert_equal_to_single_rows(engine, [Row(tokens(n), (), new(5)) for n in range(3, 11)])
    assert "shrinks to 2 rows" in caplog.text
    most[0] = 0
    with pytest.raises(UserError, match="even with one sequence"):
        engine.run([Row(tokens(3), (), new(5))])


def test_little_memory_makes_small_batches_and_refuses_a_long_row():
    network = families.network("gpt2")
    weights = sum(weight.nbytes for weight in network.parameters())
    engine = hooks_on(network, memory_gb=(weights + 300_000) / 1e9)
    assert_equal_to_single_rows(engine, [Row(tokens(n), (), new(5)) for n in range(20, 26)])
    with pytest.raises(UserError, match="raise memory_gb"):
        engine.run([Row(tokens(engine.longest_row + 1))])


def test_an_interrupt_leaves_no_hook_and_the_row_goes_on():
    engine = hooks_on(families.network("mamba"))
    row = Row(tokens(5), (), new(6), (Edit(("resid", 0), torch.linspace(-2, 2, 64)),))
    ticket = engine.submit([row])
    engine.step(), engine.step()

    def interrupt(*args):
        raise KeyboardInterrupt

    block = engine.network.backbone.layers[2]
    with block.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    assert_no_hooks(engine.network)
    while engine.busy:
        engine.step()
    plain.assert_same_tokens(ticket.results[0].tokens, *plain.generate(engine.network, row, {259}))


def test_another_thread_that_runs_the_model_during_a_pass_is_not_steered():
    engine, ids = hooks_on(families.network("gpt2")), torch.tensor([tokens(4)])
    before, during = engine.network(ids).logits, []

    def meanwhile(*args):
        handle.remove()
        thread = threading.Thread(target=lambda: during.append(engine.network(ids).logits))
        thread.start(), thread.join()

    handle = engine.network.transformer.h[0].register_forward_pre_hook(meanwhile)
    push = Edit(("resid", 1), torch.linspace(-2, 2, 64), at=EVERYWHERE)
    engine.run([Row(tokens(4), (), new(1), (push,))])
    assert torch.equal(before, during[0])


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_in_training_runs_without_dropout_and_is_left_as_it_was(family, hooks, tmp_path):
    network = families.network(family, attention_dropout=0.5).train()
    network.get_input_embeddings().eval().requires_grad_(False)

    def state():
        flags = [(type(m), m.training, sorted(vars(m))) for m in network.modules()]
        weights = [(id(w), w.requires_grad, w.tolist()) for w in network.parameters()]
        return flags, weights, copy.deepcopy(vars(network.config)), torch.get_rng_state().tolist()

    before, evaluated = state(), copy.deepcopy(network).eval()
    engine = Engine(card_from(network, tiny.tokenizer()), network, plain=hooks)
    assert bool(engine.plain_reason) == hooks
    assert_equal_to_single_rows(engine, mixed_rows(engine.card), evaluated)
    assert not engine.lens(torch.ones(64)).requires_grad
    assert state() == before
    assert_no_hooks(network)
    network.save_pretrained(tmp_path)
    ids = torch.tensor([tokens(5)])
    network(ids, labels=ids).loss.backward()


def test_a_users_own_hook_stays_in_force():
    network = families.network("llama")
    network.model.layers[0].register_forward_hook(lambda module, args, x: x + x.flip(-1))
    engine = Engine(card_from(network, tiny.tokenizer()), network)
    assert "already has hooks" in engine.plain_reason
    assert_equal_to_single_rows(engine, mixed_rows(engine.card))


@pytest.mark.parametrize("on_disk", [["model.layers.1"], ["model.embed_tokens", "lm_head"], None])
def test_a_model_that_accelerate_has_offloaded_runs(tmp_path, on_disk):
    whole = families.network("llama")
    if on_disk:
        parts = [f"model.{name}" for name in ("embed_tokens", "norm", "rotary_emb")]
        parts += ["lm_head", *(f"model.layers.{n}" for n in range(4))]
        places = {name: "disk" if name in on_disk else "cpu" for name in parts}
        network = transformers.AutoModelForCausalLM.from_pretrained(
            families.folder("llama"), device_map=places, offload_folder=tmp_path
        )
    else:
        network = accelerate.cpu_offload(copy.deepcopy(whole), torch.device("cpu"))
    offloaded = [name for name, weight in network.named_parameters() if weight.is_meta]
    engine = Engine(card_from(network, tiny.tokenizer()), network)
    assert offloaded and "offloaded" in engine.plain_reason
    assert_equal_to_single_rows(engine, mixed_rows(engine.card), whole)
    assert offloaded == [name for name, weight in network.named_parameters() if weight.is_meta]
