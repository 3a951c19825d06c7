"""Likelihood tasks, against transformers' own forward pass with plain hooks."""

import copy
from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
import torch
from scipy.special import softmax

import reasonscope as rs
from reasonscope.backend.analysis.likelihood import Question, arm_logprobs
from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import EVERYWHERE, Edit, Row, Span
from reasonscope.precompute.stages import evaluate
from reasonscope.precompute.sweep.option_scores import measures
from reasonscope.precompute.sweep.option_tokens import Asked, encode, likelihood_row
from reasonscope.precompute.sweep.trials import Ask
from reasonscope.precompute.tasks.task import Item

HELLO = [{"role": "user", "content": "Hello"}]


def direction(seed, width=48):
    return torch.randn(width, generator=torch.Generator().manual_seed(seed))


def plain_logprob(network, prompt, given, option, edits):
    logits, _ = plain.forward(network, Row(prompt, [*given, *option], edits=edits))
    logprobs = logits[-len(option) - 1 : -1].log_softmax(-1)
    return float(logprobs[range(len(option)), list(option)].sum())


def card_with(template=tiny.TEMPLATE, tokens=()):
    card = tiny.engine().card
    tokenizer = copy.deepcopy(card.tokenizer)
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(tokens))
    return replace(card, tokenizer=tokenizer)


def asked(options, prefill="", messages=HELLO, gold=0, also=()):
    return Asked(messages, prefill, tuple(options), gold, tuple(also))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("pass_tokens", [1024, 16])
def test_arms_that_share_lower_layers_equal_plain_hooks(family, pass_tokens, monkeypatch):
    engine = tiny.engine(family)
    monkeypatch.setattr(engine._executor, "pass_tokens", pass_tokens)
    monkeypatch.setattr(engine._executor, "pass_cost", 0)
    at = Span(-1)
    arms = [(), *((Edit(("resid", layer), direction(layer), at=at),) for layer in range(4))]
    arms += [(Edit(("z", layer), direction(5, 16), at=at, head=1),) for layer in (0, 2)]
    arms += [(Edit(("resid", 1), direction(6), "ablate", at), Edit(("resid", 2), direction(7)))]
    arms += [(Edit(("resid", layer), direction(8), at=EVERYWHERE),) for layer in (1, 2)]
    options = [list(range(40, 60)), [40, 41], [70]]
    questions = [Question(range(3, 33), [9], options, arms), Question([4], (), [[5], [6]], arms)]
    for question, found in zip(questions, arm_logprobs(engine, questions), strict=True):
        expected = [
            [plain_logprob(engine.network, *question[:2], each, edits) for each in question.options]
            for edits in arms
        ]
        assert np.allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("steer_from", "start"), [("generated", -1), ("last_prompt_token", -1), ("prompt", -1000)]
)
@pytest.mark.slow
def test_a_study_stores_the_figures_of_plain_hooks_in_every_variant(
    steer_from, start, tmp_path, monkeypatch
):
    # A verdict asks the crossed prompts only where it has a claim to check.
    usual, crossed = evaluate.baselines, Ask("task", "test", variant="crossed")
    monkeypatch.setattr(evaluate, "baselines", lambda *args: [*usual(*args), crossed])
    model = rs.load(tiny.folder(), progress=False, memory_gb=0.1)
    rows = [
        {"q": f"Is {n} odd?", "a": f"{n} is", "b": "no", "gold": "AB"[n % 2]} for n in range(24)
    ]
    keys = {"weak_prompt": "{q}\n{choices}", "choices": ["a", "b"], "gold": "gold"}
    task = rs.Task(
        rows, readout="likelihood", prefill="(", strong_prompt="Think. {q}\n{choices}", **keys
    )
    vector = rs.Vector({1: direction(0)}, name="v")
    with model.judge(vector, task, [-1, 2], tmp_path, steer_from=steer_from, samples=2) as run:
        found = run.frame(
            """FROM generations JOIN readouts USING (reply_id) JOIN items USING (task, item_id)
            JOIN (SELECT reply_id, score AS probability FROM other_scores
                WHERE name = 'probability') USING (reply_id)
            WHERE arm IN ('v', 'unsteered') ORDER BY reply_id"""
        )
        assert list(run.frame("SELECT DISTINCT sample FROM replies")["sample"]) == [0]
        assert found.reply_id.is_unique and len(run.verdicts()) == 1
    assert set(found.variant) == {"weak", "strong", "swapped", "crossed"}
    card, network = model.card, tiny.engine().network
    for reply in found.groupby(["variant", "strength"]).head(3).itertuples():
        item = Item.model_validate_json(reply.item)
        shown = item.swapped if reply.variant == "swapped" else item
        prompt = card.prompt(getattr(shown, reply.variant.replace("swapped", "weak")))
        prompt += card.encode(" ")
        edits = (Edit(("resid", 1), reply.strength * direction(0), at=Span(start)),)
        expected = [
            plain_logprob(network, prompt, card.encode("("), card.encode(option), edits)
            for option in shown.options
        ]
        best, gold = shown.options[np.argmax(expected)], shown.options.index(shown.gold)
        assert np.allclose(reply.logprobs, expected, atol=1e-3)
        assert (reply.text, reply.answer, reply.score) == (f"({best}", best, best == shown.gold)
        assert reply.text[reply.answer_start : reply.answer_stop] == best
        assert reply.probability == pytest.approx(softmax(expected)[gold], abs=1e-3)


@pytest.mark.slow
def test_each_prompt_runs_once_and_no_dev_items_are_needed_for_one_strength(tmp_path, monkeypatch):
    # Each arm also reads neutral text, which is cut short here so that it hides no second run.
    monkeypatch.setattr("reasonscope.precompute.sweep.neutral.PASSAGES", ("a", "b"))
    model = rs.load(tiny.folder(), progress=False, memory_gb=0.1)
    rows = [{"q": f"{n} " * 40, "gold": "AB"[n % 2], "split": "test"} for n in range(10, 50)]
    keys = {"weak_prompt": "{q}", "options": ["A", "B"], "gold": "gold", "split": "split"}
    vectors = [rs.Vector({n % 3: direction(n)}, name=f"v{n}") for n in range(16)]
    before = model.engine.tokens_run
    model.sweep(vectors, rs.Task(rows, readout="likelihood", **keys), 2, tmp_path)
    prompts = sum(len(model.card.prompt([HELLO[0] | {"content": row["q"]}])) for row in rows)
    assert model.engine.tokens_run - before <= prompts + 40 * 18 + 200
    with rs.open(tmp_path) as run:
        choices = run.frame("SELECT strength, criterion FROM choices").to_numpy().tolist()
    assert choices == [[2, "given"]] * 16


def test_plain_hooks_give_the_same_figures():
    fast = tiny.engine()
    arms = [(), (Edit(("resid", 1), direction(0), at=Span(-1)),)]
    questions = [Question([3, 4, 5], [9], [[7, 8], [6]], arms)]
    hooks = Engine(fast.card, fast.network, 0.1, plain=True)
    assert np.allclose(arm_logprobs(hooks, questions), arm_logprobs(fast, questions), atol=1e-3)


def test_a_prefill_that_merges_with_an_option_is_scored_with_it():
    card = card_with(tokens=["(A"])
    encoded = encode(card, asked("AB", "So ("), {})
    assert encoded.prompt == card.prompt(HELLO) + card.encode(" ")  # as the template writes it
    assert encoded.replies == [card.encode("So (A"), card.encode("So (B")]
    assert card.decode(encoded.replies[0][: encoded.given]) == "So "


@pytest.mark.parametrize(
    ("prompt", "prefill", "whole"),
    [("A:", "", "A: No"), ("A: ", "", "A: No"), ("A: (", "", "A: (No"), ("Q", "A:", "Q A: No")],
)
def test_a_base_models_option_runs_on_from_its_prompt(prompt, prefill, whole):
    card = card_with(None, [" No", " Yes"])
    encoded = encode(card, asked(["No", "Yes"], prefill, [HELLO[0] | {"content": prompt}]), {})
    assert [*encoded.prompt, *encoded.replies[0]] == card.encode(whole)


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (tiny.TEMPLATE.replace("assistant:", "assistant:<think>"), "<think>\n</think>\n\n"),
        (
            tiny.TEMPLATE.replace(": {{", ":{{ '<think></think>' * (message.role != 'user') }}{{"),
            "assistant:<think></think>",
        ),
    ],
)
def test_a_thinking_model_answers_after_an_empty_thought(template, ending):
    card, question = card_with(template), asked("AB")
    row = likelihood_row(card, question, {}, encode(card, question, {}).replies[1], None, 0)
    assert card.decode(row.prompt).endswith(ending) and card.decode(row.reply) == "B"


def test_an_option_that_overruns_the_context_is_refused():
    card = tiny.engine().card
    room = card.context - len(card.prompt(HELLO))
    assert len(encode(card, asked(["a" * room, "b"]), {}).replies[0]) == room
    with pytest.raises(rs.UserError, match="do not fit the model's context"):
        encode(card, asked(["a" * (room + 1), "b"]), {})


def test_prefixes_ties_and_overflow():
    question = asked(["1", "10", "2"], gold=1, also=["ten"])
    shares = [[0.5, 0.4, 0.2, 0.1], [0.3, 0.01, 0.3, 0.1], [0.6, 0.3, 0.3, 0.1], [np.nan] * 4]
    found = measures(np.log(shares), 0.0, question, encode(tiny.engine().card, question, {}))
    assert list(found["best"][[0, 1, 3]]) == [1, 2, 3]  # the last stands for no answer
    assert found["probability"] == pytest.approx([4 / 7, 1 / 60, 1 / 3, 0])
    assert found["mc2"] == pytest.approx([5 / 12, 11 / 71, 4 / 13, 0])
    assert not found["mc1"].any() and list(found["accuracy_norm"]) == [1, 0, 0, 0]

    tied = asked("AB", gold=1)
    found = measures(np.log([[0.4, 0.4]]), 0.0, tied, encode(tiny.engine().card, tied, {}))
    assert (found["best"][0], found["mc1"][0], found["probability"][0]) == (0, 0, 0.5)
