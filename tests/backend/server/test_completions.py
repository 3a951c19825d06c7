"""Text completions and scoring, with OpenAI's own client, against plain transformers."""

import shutil
from dataclasses import replace

import numpy as np
import openai
import plain
import pytest
import requests
import serving
import tiny
import transformers
from served import TONE, WEIGHTS, add, publish, tone
from served import client as client
from served import server as server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from reasonscope.backend.rows import EVERYWHERE, Row, Sampling, Span
from reasonscope.backend.server import completions
from reasonscope.backend.server.protocol import MAX_ARMS, MAX_CHARACTERS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for this route

TEXTS = ["The sky is", "Is ☃ cold? Yes", "a"]
SCORING = {"echo": True, "logprobs": 2, "max_tokens": 1}


def complete(client, prompt, model="tone@0.3", steering=None, **options):
    return client.completions.create(
        model=model,
        prompt=prompt,
        extra_body={"steering": steering},
        **{"temperature": 0} | options,
    )


def encode(text):
    return tiny.engine().card.encode(text)


def continued(text, *edits, n=16):
    engine = tiny.engine()
    row = Row(encode(text), sampling=Sampling(n), edits=edits)
    return plain.generate(engine.network, row, engine.card.stop_tokens)[0]


def logprobs_of(tokens, *edits):
    """[pos, vocab], and those of the given tokens after the first."""
    every = plain.forward(tiny.engine().network, Row(tokens, edits=edits))[0].log_softmax(-1)
    return every, every[range(len(tokens) - 1), tokens[1:]]


def everywhere(strength):
    return replace(tone(strength), at=EVERYWHERE)


def test_every_form_of_prompt_continues_as_with_a_plain_hook(client):
    tokens = [continued(text, tone(0.3)) for text in TEXTS]
    expected = [tiny.engine().card.decode(each) for each in tokens]
    assert tokens[0] != continued(TEXTS[0])
    for prompt in (TEXTS[0], encode(TEXTS[0])):
        assert [choice.text for choice in complete(client, prompt).choices] == expected[:1]
    for prompts in (TEXTS, [encode(text) for text in TEXTS]):
        reply = complete(client, prompts)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == sum(len(encode(text)) for text in TEXTS)
        assert reply.usage.completion_tokens == sum(map(len, tokens))
    assert complete(client, TEXTS[0], echo=True).choices[0].text == TEXTS[0] + expected[0]


def test_a_batch_gives_each_prompt_the_samples_that_it_gets_alone(client):
    options = {"n": 2, "temperature": 1, "seed": 3}
    together = [choice.text for choice in complete(client, TEXTS, **options).choices]
    assert together == [c.text for text in TEXTS for c in complete(client, text, **options).choices]
    assert len(set(together)) == 6


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_scored_text_is_steered_at_every_position(client, max_tokens):
    choices = complete(client, TEXTS, **SCORING | {"max_tokens": max_tokens}).choices
    for text, choice in zip(TEXTS, choices, strict=True):
        found, n = choice.logprobs, len(encode(text))
        every, given = logprobs_of(encode(text), everywhere(0.3))
        assert len(found.tokens) == n + max_tokens and choice.finish_reason == "length"
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert np.allclose(found.token_logprobs[1:n], given, atol=1e-4)
        for top, value, best in zip(
            found.top_logprobs[1:], found.token_logprobs[1:], every.topk(2).values, strict=False
        ):
            assert np.allclose(list(top.values())[:2], best, atol=1e-4) and value in top.values()
        assert choice.text.startswith(text)
    unsteered = logprobs_of(encode(TEXTS[0]))[1]
    assert not np.allclose(choices[0].logprobs.token_logprobs[1:10], unsteered, atol=0.1)
    snowman = choices[1].logprobs
    assert snowman.tokens[2:7] == [" ", "\\xe2", "\\x98", "\\x83", " "]
    assert snowman.text_offset[2:8] == [2, 3, 3, 3, 4, 5]


def test_an_entry_that_names_its_positions_keeps_them(client):
    entry, tokens = {"values": WEIGHTS[1].tolist(), "layer": 2}, encode(TEXTS[1])
    for steering, edits in [
        (entry, [add(2, WEIGHTS[1], at=EVERYWHERE)]),
        ({"vector": "tone", "strength": -0.2}, [everywhere(-0.2)]),
        (entry | {"steer_from": "last_prompt_token"}, [add(2, WEIGHTS[1], at=Span(-1))]),
        (entry | {"steer_from": "generated"}, []),
    ]:
        found = complete(client, tokens, "unsteered", [steering], **SCORING).choices[0].logprobs
        every, given = logprobs_of(tokens, *edits)
        assert np.allclose(found.token_logprobs[1:], [*given, every[-1].max()], atol=1e-4)


def test_the_end_token_has_its_entry_in_logprobs(client):
    """Or a client that drops the last entry would lose the last token of its text."""
    ending = 1000 * tiny.engine().network.lm_head.weight[2]
    entry = {"values": ending.tolist(), "layer": 3, "steer_from": "last_prompt_token"}
    reply = complete(client, "abc", "unsteered", [entry], **SCORING | {"max_tokens": 9})
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("abc", "stop", 0)
    assert choice.logprobs.tokens == ["a", "b", "c", "</s>"]


def test_a_long_text_is_scored_rightly_when_the_engine_starts_again(client, server, monkeypatch):
    tokens, step, steps = (
        np.random.default_rng(0).integers(3, 259, 1100).tolist(),
        server.engine.step,
        [],
    )

    def restarting():
        steps.append(step())
        if len(steps) == 1:
            server.engine.forget()
        return steps[-1]

    monkeypatch.setattr(server.engine, "step", restarting)
    found = complete(client, tokens, **SCORING | {"max_tokens": 3}).choices[0].logprobs
    expected = logprobs_of(tokens, everywhere(0.3))[1]
    assert np.allclose(found.token_logprobs[1:1100], expected, atol=2e-3)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_and_a_stop_string_ends_one_choice(client, echo):
    options = {"echo": echo, "logprobs": 1, "max_tokens": 30, "temperature": 1, "seed": 1}
    uncut = [choice.text for choice in complete(client, TEXTS[:2], **options).choices]
    stop = next(s for i in range(14, 30) if (s := uncut[0][i : i + 3]) not in uncut[1])
    options["stop"] = [stop, "sky"]  # the prompt's own words stop nothing
    whole = complete(client, TEXTS[:2], **options)
    assert [choice.text for choice in whole.choices] == [uncut[0].split(stop)[0], uncut[1]]
    usage = {"include_usage": True}
    *chunks, last = complete(client, TEXTS[:2], stream=True, stream_options=usage, **options)
    assert last.usage == whole.usage and whole.choices[0].finish_reason == "stop"
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [e.finish_reason for e in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for column in ("tokens", "text_offset"):
            streamed = [value for each in own for value in getattr(each.logprobs, column)]
            assert streamed == getattr(choice.logprobs, column)


def test_a_start_token_is_added_once_and_the_space_before_a_reply_is_kept(tmp_path):
    """With a tokenizer like Mistral's, which adds a start token and drops an opening space."""
    model = shutil.copytree(tiny.folder(), tmp_path / "model")
    words = ["<pad>", "<s>", "</s>", "▁a", *(f"▁w{n}" for n in range(4, 259))]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "▁a"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(model)
    publish(tmp_path, [TONE], str(model))
    every, given = logprobs_of([1, 7, 8], everywhere(0.3))
    with (
        serving.backend(model, tmp_path) as other,
        openai.OpenAI(base_url=f"{other.url}/v1", api_key="unused") as client,
    ):
        bare, marked = complete(client, ["w7 w8", "<s>w7 w8"], **SCORING).choices
        [reply] = complete(client, "w7 w8", "unsteered", max_tokens=1).choices
    assert bare.text == f"w7 w8 w{every[-1].argmax()}" == "".join(bare.logprobs.tokens)
    assert np.allclose(bare.logprobs.token_logprobs[:2], given, atol=1e-4)
    assert np.allclose(marked.logprobs.token_logprobs[1:3], given, atol=1e-4)
    assert reply.text == f" w{logprobs_of([1, 7, 8])[0][-1].argmax()}"


@pytest.mark.parametrize(
    ("change", "param"),
    [
        *(
            ({"prompt": bad}, "prompt")
            for bad in ("", [], [[]], [259], [-1], [1, "a"], [1.5], None)
        ),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ["a"] * (MAX_ARMS + 1)}, "prompt"),
        ({"prompt": ["a" * MAX_CHARACTERS] * 2}, "prompt"),
        ({"prompt": [5] * 4096}, "prompt"),
        ({"prompt": ["abc"] * 4, "echo": True}, "prompt"),
        ({"prompt": ["a", "b"], "n": MAX_ARMS}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "b"}, "suffix"),
        ({"steering": [{"vector": "mood", "strength": 1}]}, "steering[0].vector"),
    ],
)
def test_bad_requests_name_the_field(server, monkeypatch, change, param):
    monkeypatch.setattr(completions, "MAX_ECHOED", 10)
    body = {"model": "unsteered", "prompt": "a"} | change
    response = requests.post(f"{server.url}/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
