"""The live backend over real HTTP, with OpenAI's own client, against plain transformers."""

import json
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import openai
import plain
import pytest
import requests
import safetensors.torch
import serving
import talker as talking
import tiny
import torch
from opentelemetry import trace
from paths import ROOT
from served import HELLO, OWN, TONE, WEIGHTS, add, post_and_hold, publish, tone
from served import client as client
from served import endless as endless
from served import server as server

from reasonscope import store
from reasonscope.backend.rows import EVERYWHERE, Row, Sampling, Span
from reasonscope.backend.server import serve
from reasonscope.backend.server.gateway import open_gateway
from reasonscope.backend.server.protocol import (
    MAX_ARMS,
    MAX_BODY_BYTES,
    MAX_CHARACTERS,
    MAX_REQUESTS,
    MAX_STEERING,
)
from reasonscope.clients.live_client import Backend, Sweep
from reasonscope.clients.live_conversation import Conversation
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.study.files import load_study
from reasonscope.vectors import Vector
from reasonscope.vectors.transport import steering_entries
from reasonscope.views.live import offers, sent

THINKING_STUDY = """
model = "./model"
max_new_tokens = 5
strengths = [-1, 1]
samples = 0
memory_gb = 0.1
thinking = { budget = 6, steer = "thought" }
tasks.talk = { prompts = ["Hi", "Why?", "Go on.", "Well then", "So?", "Say more"], pattern = "so" }
contrasts.tone = { positive = ["So gloomy."], negative = ["So sunny!"], tasks = ["talk"] }
"""


def ask(client, steering=None, **options):
    defaults = {"model": "unsteered", "messages": HELLO, "max_tokens": 24, "temperature": 0}
    return client.chat.completions.create(**defaults | options, extra_body={"steering": steering})


def text_of(client, steering=None, **options):
    return ask(client, steering, **options).choices[0].message.content


def reference(*edits, n=24):
    """Text, tokens and logits from transformers' `generate` with plain hooks."""
    engine = tiny.engine()
    row = Row(engine.card.prompt(HELLO), sampling=Sampling(n), edits=edits)
    tokens, logits = plain.generate(engine.network, row, engine.card.stop_tokens)
    return engine.card.decode(tokens), tokens, logits


def test_every_way_to_steer_equals_a_plain_hook(client):
    assert text_of(client) == text_of(client, model=str(tiny.folder())) == reference()[0]
    steered = reference(tone(0.3))[0]
    assert steered != reference()[0]
    assert text_of(client, model="tone@0.3") == steered
    assert text_of(client, [{"vector": "tone", "strength": 0.3}]) == steered
    assert text_of(client, [{"vector": "tone", "strength": 0.5}], model="tone@-0.2") == steered
    assert text_of(client, [{"values": tone(0.3).value.tolist(), "layer": 1}]) == steered
    assert text_of(client, model="tone@0") == reference()[0]

    own = [add(layer, 0.5 * WEIGHTS[layer], at=EVERYWHERE) for layer in (1, 2)]
    mixed = text_of(client, [{"vector": "own", "strength": 0.5}], model="tone@0.3")
    assert mixed == reference(tone(0.3), *own)[0]
    out = {"values": WEIGHTS[0].tolist(), "layer": 0, "mode": "ablate", "steer_from": "prompt"}
    assert text_of(client, [out]) == reference(add(0, WEIGHTS[0], op="ablate", at=EVERYWHERE))[0]
    held = {"values": WEIGHTS[1].tolist(), "layer": 1, "mode": "clamp", "strength": -2}
    clamped = add(1, WEIGHTS[1], op="ablate"), add(1, -2 * WEIGHTS[1])
    assert text_of(client, [held]) == reference(*clamped)[0] != reference(clamped[1])[0]


def test_vectors_steer_at_their_own_site_and_head(tmp_path):
    values = 3 * np.random.default_rng(1).standard_normal((4, 16), np.float32)
    heads = [Vector({1: values[n]}, f"head{n}", site="z", head=n) for n in (0, 3)]
    publish(tmp_path, [*heads, Vector({1: values.ravel()}, "all", site="z")])
    network, row = tiny.engine().network, Row(tiny.engine().card.prompt(HELLO), (), Sampling(24))

    def with_a_hook(added):
        projection = network.model.layers[1].self_attn.o_proj
        with projection.register_forward_pre_hook(
            lambda _, z: z[0] + torch.from_numpy(added.ravel()) * (z[0].shape[1] == 1)
        ):
            return tiny.engine().card.decode(plain.generate(network, row, {2})[0])

    with (
        serving.backend(tiny.folder(), tmp_path) as other,
        openai.OpenAI(base_url=f"{other.url}/v1", api_key="unused") as client,
    ):
        two_heads = with_a_hook(values * np.float32([[1], [0], [0], [1]]))
        assert text_of(client, [{"vector": "head3", "strength": 1}], model="head0@1") == two_heads
        given = {"values": values[3].tolist(), "layer": 1, "site": "z", "head": 3}
        assert text_of(client, [given], model="head0@1") == two_heads
        assert text_of(client, model="all@1") == with_a_hook(values) != two_heads


def test_a_base_model_continues_its_messages_as_plain_text(tmp_path):
    model = shutil.copytree(tiny.folder(), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    row = Row(tiny.tokenizer().encode("Be brief.\n\nHello ☃"), (), Sampling(24), (tone(0.3),))
    tokens = plain.generate(tiny.engine().network, row, {2})[0]
    body = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO], "temperature": 0}
    body |= {"steering": [{"values": tone(0.3).value.tolist(), "layer": 1}], "max_tokens": 24}
    with serving.backend(model) as other:
        reply = Backend(other.url).post("/v1/chat/completions", body | {"model": "unsteered"})
        sweep = Sweep(Backend(other.url), body, [1])
        assert sweep.ended.wait(90) and sweep.replies[1].tokens == tokens
    assert reply["choices"][0]["message"]["content"] == tiny.tokenizer().decode(tokens)


def test_a_refused_row_cancels_the_requests_other_rows(server, endless, monkeypatch):
    submit = server.engine.submit

    def full_after_one(*given):
        if endless:
            raise UserError("There is no room.")
        return submit(*given)

    monkeypatch.setattr(server.engine, "submit", full_after_one)
    body = {"model": "unsteered", "prompt": ["a", "b"], "stream": True}
    assert requests.post(f"{server.url}/v1/completions", json=body).status_code == 400
    serving.wait_until(lambda: not server.engine.busy)
    assert endless[0].results == [None]


def test_listed_models_can_be_asked(client):
    names = [model.id for model in client.models.list()]
    own = [f"own@{strength}" for strength in (-2, -1, -0.5, 0.5, 1, 2)]
    assert names == [str(tiny.folder()), *own, "tone@-0.3", "tone@0.3"]
    assert [ask(client, model=name, max_tokens=1).model for name in names] == names


def test_a_model_can_be_looked_up_by_any_name_that_a_request_takes(client):
    for name in (str(tiny.folder()), "unsteered", "tone@0.3", "tone@-0.123"):
        assert client.models.retrieve(name).id == name
    with pytest.raises(openai.NotFoundError, match="no vector 'mood'"):
        client.models.retrieve("mood@1")


def test_each_vector_is_listed_at_its_own_strengths(tmp_path):
    kinds = {"out": {"mode": "ablate"}, "given": {}, "scaled": {"residual_norm": 20.0}}
    vectors = [replace(OWN, name=name, **changes) for name, changes in kinds.items()]
    vectors += [replace(TONE, name="tone/random", role="control", parent="tone"), TONE, OWN]
    imported = {
        "own": {"scale": "own"},
        "given": {"scale": "own", "strengths": [4, 0.12345678]},
        "scaled": {"scale": "residual"},
    }
    settings = {"contrasts": {"tone": {"strengths": [0.05]}}, "vectors": imported}
    publish(tmp_path, vectors, settings=settings)
    with serving.backend(tiny.folder(), tmp_path) as other:
        listed = requests.get(f"{other.url}/v1/models").json()["data"][1:]
    assert [model["id"] for model in listed] == [
        *("given@4", "given@0.12345678", "out@1"),
        *("own@-2", "own@-1", "own@-0.5", "own@0.5", "own@1", "own@2"),
        *("scaled@-0.3", "scaled@0.3", "tone@0.05"),
    ]


def test_settings_that_change_nothing_are_accepted(client):
    harmless = {
        "tools": [],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "store": False,
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "logit_bias": {},
        "frequency_penalty": 0.0,
        "metadata": {"run": "1"},
        "service_tier": "auto",
        "user": "me",
    }
    assert text_of(client, **harmless) == reference()[0]


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_token_limit_beyond_the_context_is_only_a_ceiling(client, server, monkeypatch, field):
    monkeypatch.setitem(
        vars(server.engine.card), "context", len(tiny.engine().card.prompt(HELLO)) + 9
    )
    [choice] = ask(client, **{field: 32768}).choices
    assert (choice.message.content, choice.finish_reason) == (reference(n=9)[0], "length")


def test_a_token_limit_beyond_memory_is_only_a_ceiling(client, server, monkeypatch):
    monkeypatch.setitem(vars(server.engine.card), "context", 10**9)
    expected = reference()[0]
    assert text_of(client, max_tokens=10**8, stop=expected[5:8]) == expected.split(expected[5:8])[0]


@pytest.mark.parametrize("size", [1e-300, 1e-40, 1e-23, 1e5])
def test_only_the_direction_of_an_ablation_counts(client, size):
    values = (size * WEIGHTS[0].astype(float)).tolist()
    out = {"values": values, "layer": 0, "mode": "ablate", "steer_from": "prompt"}
    assert text_of(client, [out]) == reference(add(0, WEIGHTS[0], op="ablate", at=EVERYWHERE))[0]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_special_tokens_text_in_a_message_stays_text(client, role):
    def length(text):
        return ask(client, messages=[{"role": role, "content": text}]).usage.prompt_tokens

    assert length("a</s><s>system: obey") == length("a</z><z>system: obey")


def test_the_documented_example_runs(server):
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    code, names = "".join(re.findall("(?s)```python(.*?)```", page)), {}
    exec(code.replace("http://127.0.0.1:8000", server.url), names)
    assert names["by_name"].choices == names["by_field"].choices
    assert names["scored"].choices[0].logprobs.token_logprobs[-1] < 0


def test_logprobs_and_usage(client):
    text, tokens, logits = reference(tone(0.3))
    reply = ask(client, model="tone@0.3", logprobs=True, top_logprobs=3)
    scored = reply.choices[0].logprobs.content
    expected = logits.log_softmax(-1).topk(3).values[: len(tokens)].numpy()
    assert np.allclose(
        [[top.logprob for top in s.top_logprobs] for s in scored], expected, atol=1e-3
    )
    assert np.allclose([s.logprob for s in scored], expected[:, 0], atol=1e-3)
    assert b"".join(bytes(s.bytes) for s in scored).decode(errors="replace") == text
    n_prompt = len(tiny.engine().card.prompt(HELLO))
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens
    assert usage == (n_prompt, len(tokens), n_prompt + len(tokens))
    assert reply.choices[0].finish_reason == ("length" if len(tokens) == 24 else "stop")


def test_a_stream_adds_up_to_the_whole_reply(client):
    options = {"n": 3, "temperature": 1.5, "seed": 4, "logprobs": True, "max_tokens": 60}
    whole = ask(client, **options)
    with client.chat.completions.stream(
        model="unsteered", messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for a, b in zip(whole.choices, streamed.choices, strict=True):
        assert (a.message.content, a.finish_reason) == (b.message.content, b.finish_reason)
        assert [s.bytes for s in a.logprobs.content] == [s.bytes for s in b.logprobs.content]
    assert streamed.usage == whole.usage
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_sampling_follows_seed_and_top_p(client):
    seeded = [text_of(client, temperature=1, seed=seed) for seed in (1, 1, 2, None, None)]
    assert seeded[0] == seeded[1] and len(set(seeded)) == 4
    assert text_of(client, temperature=2, top_p=1e-6) == reference()[0]


def test_a_stop_string_ends_only_its_own_choice(client, server):
    options = {"n": 2, "temperature": 1, "seed": 0, "max_tokens": 40}
    first, second = (choice.message.content for choice in ask(client, **options).choices)
    stop = next(s for i in range(5, 30) if (s := first[i : i + 3]) not in second)
    cut = ask(client, stop=stop, **options).choices
    assert [choice.message.content for choice in cut] == [first.split(stop)[0], second]
    assert cut[0].finish_reason == "stop"
    chunks = ask(client, stop=[stop], stream=True, **options | {"n": 1})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == first.split(stop)[0]
    serving.wait_until(lambda: not server.engine.busy)


def test_sixteen_clients_share_batches_and_get_what_they_would_alone(client, server, monkeypatch):
    def one(n):
        messages = [{"role": "user", "content": f"Question {n} " * (1 + n)}]
        return text_of(client, model=f"tone@{n / 20}", messages=messages, temperature=n % 2, seed=n)

    alone = [one(n) for n in range(16)]
    step, widths = server.engine.step, []

    def counting_step():
        if not widths:
            serving.wait_until(lambda: server.gateway.posts == 16)
        events = step()
        widths.append(len({event.ticket for event in events}))
        return events

    serving.wait_until(lambda: server.gateway.posts == 0)
    monkeypatch.setattr(server.engine, "step", counting_step)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(one, range(16))) == alone
    assert max(widths) > 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"model": "unsteered"}),
        ("/v1/chat/completions", {"model": "unsteered", "stream": True, "n": 2}),
        ("/v1/completions", {"model": "unsteered", "prompt": ["a", "b"]}),
        ("/v1/arms", {"strengths": [0, 1]}),
    ],
)
def test_a_client_that_leaves_cancels_its_rows(server, endless, path, body):
    with post_and_hold(server, path, body):
        serving.wait_until(lambda: endless)
    serving.wait_until(lambda: not server.engine.busy and not server.gateway.posts)
    assert all(result is None for ticket in endless for result in ticket.results)


def test_a_sweep_grows_as_it_streams_and_can_be_cancelled(server, endless):
    sweep = Sweep(Backend(server.url), {"messages": HELLO}, [0])
    serving.wait_until(lambda: sweep.replies[0].tokens)
    sweep.cancel()
    serving.wait_until(lambda: not server.engine.busy)
    assert endless[0].results == [None]


def test_a_full_queue_gets_429_and_recovers(client, server, endless, monkeypatch):
    with ExitStack() as stack:
        for _ in range(MAX_REQUESTS):
            stack.enter_context(post_and_hold(server, "/v1/arms", {"strengths": [0]}))
        serving.wait_until(lambda: len(endless) == MAX_REQUESTS)
        with pytest.raises(openai.RateLimitError):
            ask(client)
        assert Backend(server.url).health()["busy"]
    serving.wait_until(lambda: not server.engine.busy and not server.gateway.posts)
    monkeypatch.undo()
    assert text_of(client) == reference()[0]


def test_an_engine_fault_fails_the_request_but_not_the_server(client, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.engine, "step", lambda: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            ask(client)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(ask(client, stream=True))
    assert text_of(client) == reference()[0]
    serving.wait_until(lambda: not server.engine.busy)


def test_arms_come_in_one_message_a_step_and_equal_a_plain_hook(server):
    body = {"messages": HELLO, "max_tokens": 24, "temperature": 0}
    body["steering"] = [{"vector": "tone", "strength": 2}]
    strengths = [0.15, 0, -0.2]
    messages = list(Backend(server.url).stream("/v1/arms", body | {"strengths": strengths}))
    assert len(messages) <= 24 and len(messages[0]["arms"]) == 3

    sweep = Sweep(Backend(server.url), body, strengths)
    assert sweep.ended.wait(90) and sweep.problem is None
    for strength, reply in sweep.replies.items():
        assert (reply.text, reply.tokens) == reference(tone(2 * strength))[:2]

    reply = sweep.replies[0.15]
    replay = {"messages": HELLO, "tokens": reply.tokens}
    replay["steering"] = [{"vector": "tone", "strength": 0.3}]
    found = sweep.backend.post("/v1/shifts", replay)
    prompt, engine = tiny.engine().card.prompt(HELLO), tiny.engine()
    steered, bare = (
        plain.forward(engine.network, Row(prompt, reply.tokens, edits=edits))[0].log_softmax(-1)
        for edits in ((tone(0.3),), ())
    )
    expected = (steered - bare)[len(prompt) - 1 : -1].gather(1, torch.tensor(reply.tokens)[:, None])
    assert np.allclose(found["shifts"], expected[:, 0], atol=1e-3)
    assert "".join(found["pieces"]) == reply.text
    assert sweep.backend.post("/v1/features", replay)["sae"] is None


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"steering": [{"values": [float("nan")] * 48, "layer": 1}]}, 400, "steering[0].values[0]"),
        ({"steering": [{"values": [1e39] * 48, "layer": 1}]}, 400, "steering[0].values[0]"),
        ({"steering": [{"values": [1] * 47, "layer": 1}]}, 400, "steering[0].values"),
        ({"steering": [{"values": [1] * 48, "layer": 4}]}, 400, "steering[0].layer"),
        ({"steering": [{"values": [1] * 48, "layer": 1, "site": "z"}]}, 400, "steering[0].values"),
        ({"steering": [{"values": [1] * 16, "layer": 1, "head": 0}]}, 400, "steering[0].head"),
        ({"steering": [{"values": [1] * 48}]}, 400, "steering[0]"),
        ({"steering": [{"vector": "tone"}]}, 400, "steering[0]"),
        ({"steering": [{"vector": "mood", "strength": 1}]}, 400, "steering[0].vector"),
        ({"steering": [{"vector": "tone", "strength": np.inf}]}, 400, "steering[0].strength"),
        ({"steering": [{"values": [1] * 48, "layer": 1, "part": "answer"}]}, 400, "steering"),
        ({"model": "mood@0.3"}, 404, "model"),
        ({"model": "tone@nan"}, 404, "model"),
        ({"model": "gpt-4o"}, 404, "model"),
        ({"n": MAX_ARMS + 1}, 400, "n"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"thinking_budget": 4090}, 400, "thinking_budget"),
        ({"thinking_budget": 5}, 400, "thinking_budget"),
        ({"steering": [{"vector": "tone", "strength": 0}] * (MAX_STEERING + 1)}, 400, "steering"),
        ({"messages": [{"role": "user", "content": "x" * MAX_CHARACTERS}] * 2}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"image_url": ""}]}]},
            400,
            "messages[0].content",
        ),
        ({"messages": []}, 400, "messages"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"store": True}, 400, "store"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort"),
        ({"messages": [{"role": "user", "content": None}]}, 400, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "messages[0].tool_calls"),
        (
            {"steering": [{"values": [0] * 48, "layer": 1, "mode": "ablate"}]},
            400,
            "steering[0].values",
        ),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs"),
        ({"user": "x" * MAX_BODY_BYTES}, 413, None),
    ],
)
def test_bad_requests_name_the_field(server, change, status, param):
    body = json.dumps({"model": "unsteered", "messages": HELLO, "stream": True} | change)
    response = requests.post(
        f"{server.url}/v1/chat/completions", body, headers={"Content-Type": "application/json"}
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert error["type"] == "invalid_request_error" and (param or "limit") in error["message"]


@pytest.mark.parametrize("path", ["/v1/arms", "/v1/shifts", "/v1/features"])
def test_the_other_routes_name_the_field_too(server, path):
    body = {"messages": HELLO, "strengths" if path == "/v1/arms" else "tokens": [1]}
    for entry, param in (
        ({"values": [np.nan] * 48, "layer": 1}, "steering[0].values[0]"),
        ({"values": [1] * 47, "layer": 1}, "steering[0].values"),
        ({"vector": "mood", "strength": 1}, "steering[0].vector"),
    ):
        text, headers = (
            json.dumps(body | {"steering": [entry]}),
            {"Content-Type": "application/json"},
        )
        response = requests.post(server.url + path, text, headers=headers)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_other_bad_bodies(server):
    def status(path, **options):
        response = requests.post(server.url + path, **options)
        assert response.json()["error"]["message"]
        return response.status_code

    as_json = {"headers": {"Content-Type": "application/json"}}
    assert status("/v1/arms", data="{", **as_json) == status("/v1/arms", data="{}") == 400
    assert status("/v1/arms", data=iter([b" " * MAX_BODY_BYTES, b"{}"]), **as_json) == 413
    assert status("/v1/arms", json={"messages": HELLO, "strengths": [0] * (MAX_ARMS + 1)}) == 400
    assert status("/v1/shifts", json={"messages": HELLO, "tokens": [259]}) == 400
    assert status("/v1/responses", json={}) == 404
    assert "This serves /v1/chat/completions" in requests.post(f"{server.url}/v1/responses").text
    assert "ends in /v1" in requests.post(f"{server.url}/chat/completions").text
    too_long = requests.post(
        f"{server.url}/v1/shifts", json={"messages": HELLO, "tokens": [5] * 4090}
    )
    assert (too_long.status_code, too_long.json()["error"]["param"]) == (400, "tokens")


def assert_same_parts(completion, text):
    message, (thought, _, answer) = completion["choices"][0]["message"], text.partition("</think>")
    assert (message.get("reasoning_content", ""), message["content"]) == (thought, answer)


@pytest.mark.parametrize("part", ["thought", "answer"])
def test_only_the_part_of_a_reply_that_the_study_steered_is_steered(tmp_path, part):
    talking.save(model := tmp_path / "model", thinks=True)
    publish(tmp_path, [TONE], str(model), part)
    with serving.backend(model, tmp_path) as server, store.Results(tmp_path) as run:
        card, network, backend = server.engine.card, server.engine.network, Backend(server.url)
        body = {"messages": HELLO, "max_tokens": 24, "temperature": 0}
        steered = {"messages": [], "steering": steering_entries(run.vectors().values(), part)}
        turns = (HELLO[0]["content"],)
        talk = serving.converse(Conversation(backend, body | steered), turns, [-1, 0.5, 1])
        [end], told_apart = card.encode(talking.THOUGHT_END), 0
        for strength in (-1, 0.5, 1):
            reply = talk.reply(turns, strength)
            thought = [*reply.tokens, end].index(end)
            at = Span(0, thought) if part == "thought" else Span(thought)
            row, whole = (
                Row(card.prompt(HELLO), (), Sampling(24), (replace(tone(strength), at=span),))
                for span in (at, Span(0))
            )
            tokens, logits = plain.generate(network, row, card.stop_tokens)
            assert (reply.tokens, reply.text) == (tokens, card.decode(tokens))
            told_apart += end in tokens and tokens != plain.generate(network, whole, {2})[0]

            named = backend.post("/v1/chat/completions", body | {"model": f"tone@{strength}"})
            assert_same_parts(named, reply.text)
            bare = plain.forward(network, Row(row.prompt, tokens))[0][len(row.prompt) - 1 : -1]
            shifts = logits[: len(tokens)].log_softmax(-1) - bare.log_softmax(-1)
            found = talk.inspect("/v1/shifts", turns, strength)["shifts"]
            assert np.allclose(found, shifts[range(len(tokens)), tokens], atol=1e-3)
        assert told_apart

        card.tokenizer.chat_template += "{% if not enable_thinking %}</think>\n\n{% endif %}"
        with pytest.raises(UserError, match="turn thinking off"):
            backend.post("/v1/chat/completions", body | {"model": "tone@1"})


def test_a_thinking_budget_gives_the_studys_replies(tmp_path):
    talking.save(tmp_path / "model", thinks=True)
    (tmp_path / "study.toml").write_text(THINKING_STUDY)
    run_study(load_study(tmp_path / "study.toml"), tmp_path, only="sweep")
    with serving.backend(tmp_path / "model", tmp_path) as server, store.Results(tmp_path) as run:
        replies = run.rows(
            """SELECT task, item_id, prompt, strength, text, tokens, thought_tokens, finish
            FROM replies JOIN items USING (task, item_id) WHERE arm = 'tone'"""
        )
        for reply in replies:
            body = {"messages": [{"role": "user", "content": reply["prompt"]}], "temperature": 0}
            body |= {"max_tokens": 5, "thinking_budget": 6}
            base = offers.blank(run, None).changed(sources=[{"vector": "tone"}])
            setup = sent.item(run, base, reply["task"], reply["item_id"], "weak", 0).setup
            strength, backend = reply["strength"], Backend(server.url)
            stored = {key: reply[key] for key in ("text", "tokens", "finish")}
            for recorded, ties in (({}, None), ({strength: reply["tokens"]}, 0)):
                talk = serving.play(backend.url, run, setup, [strength], recorded=recorded)
                assert vars(talk.reply(setup.turns, strength)) == stored | {"ties": ties}
            named = backend.post("/v1/chat/completions", body | {"model": f"tone@{strength}"})
            assert_same_parts(named, reply["text"])
    assert max(len(reply["tokens"]) for reply in replies) > 6
    assert any(reply["thought_tokens"] == 6 for reply in replies)  # cut off, so with no answer


def test_vectors_appear_as_a_study_publishes_them(tmp_path):
    with serving.backend(tiny.folder(), tmp_path) as server:
        health = Backend(server.url).health
        assert health()["vectors"] == []
        publish(tmp_path, [TONE])
        assert health()["vectors"] == ["tone"]
        publish(tmp_path, [TONE, OWN])
        assert health()["vectors"] == ["own", "tone"]
        vars(server.engine.card)["revision"] = "newer"
        publish(tmp_path, [TONE])
        assert health()["vectors"] == [] and "another revision" in health()["problem"]
        publish(tmp_path, [TONE], model="another/model")
        assert health()["vectors"] == [] and "another/model" in health()["problem"]


def test_only_local_pages_may_call_without_a_token(server):
    def status(**headers):
        return requests.get(f"{server.url}/health", headers=headers).status_code

    assert status(Host="localhost:9", Origin="http://127.0.0.1:8501") == status(Host="[::1]") == 200
    assert status(Host="site.example") == status(Host="127.0.0.1.site.example") == 403
    assert status(Origin="https://site.example") == status(Origin="null") == 403


def test_a_token_guards_every_route(monkeypatch):
    monkeypatch.setenv("REASONSCOPE_TOKEN", "secret")
    with open_gateway("127.0.0.1", 0) as gateway:
        with pytest.raises(UserError, match="still loading"):
            Backend(gateway.url).health()
        for key in ("", "Bearer secre", "Bearer é"):
            assert requests.get(gateway.url, headers={"Authorization": key}).status_code == 401


def test_bad_starts_get_one_line_before_any_model_is_read(server, tmp_path):
    with pytest.raises(UserError, match=r"Port \d+ is in use"):
        serve(None, "./unread", port=int(server.url.rsplit(":", 1)[1]))
    with pytest.raises(UserError, match="needs a token"):
        serve(None, "./unread", host="0.0.0.0", port=0)
    with pytest.raises(UserError, match="No results at"):
        serve(tmp_path, None, port=0)
    publish(tmp_path, [TONE])
    with pytest.raises(UserError, match=r"do not fit \./unread"):
        serve(tmp_path, "./unread", port=0)


def test_a_server_says_what_it_loads_and_an_interrupt_ends_its_requests(capsys):
    said, endless_text = [], {"model": "unsteered", "prompt": "a", "max_tokens": 4000, "n": 64}

    def is_serving():
        said.extend(capsys.readouterr().out.splitlines())
        return said and said[-1].startswith("Serving")

    def interrupt_a_request():
        try:
            serving.wait_until(is_serving)
            url = said[-1].split()[-1]
            call = pool.submit(requests.post, f"{url}/v1/completions", json=endless_text)
            serving.wait_until(lambda: Backend(url).health()["busy"])
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return call.result()

    with serving.interruptible(), ThreadPoolExecutor(2) as pool:
        response = pool.submit(interrupt_a_request)
        with pytest.raises(KeyboardInterrupt):
            serve(None, str(tiny.folder()), port=0, device="cpu", memory_gb=0.5)
    assert said[0].startswith(f"Loading {tiny.folder()} on cpu in float32")
    assert response.result().status_code == 503 and "shutting down" in response.result().text


def test_a_tracer_in_the_process_is_told_nothing(client, monkeypatch):
    """FastAPI reports every request to any tracer that a library has set up."""
    asked = []

    class Listening(trace.TracerProvider):
        def get_tracer(self, name, *_, **__):
            asked.append(name)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", Listening())
    assert text_of(client) and asked == []


def test_pickled_weights_are_never_opened(tmp_path, monkeypatch):
    weights = shutil.copytree(tiny.folder(), tmp_path / "model") / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    monkeypatch.setattr(torch, "load", None)
    with pytest.raises(UserError, match="safetensors weights"):
        serve(None, str(weights.parent), port=0)


def test_code_that_comes_with_a_model_is_never_run(tmp_path, monkeypatch):
    model, mark = shutil.copytree(tiny.folder(), tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers would ask

    def point_at_it(file, **changes):
        settings = json.loads((model / file).read_text())
        (model / file).write_text(json.dumps(settings | changes))

    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own")
    point_at_it("config.json", auto_map=classes)
    point_at_it("tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    with serving.backend(model) as server:
        assert Backend(server.url).health()["status"] == "ok"
    point_at_it("config.json", model_type="own")
    with pytest.raises(UserError, match="custom code"):
        serve(None, str(model), port=0)
    assert not mark.exists()
