"""A thinking model's thought over HTTP: its own field in a reply, and a template's in history."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import openai
import pytest
import serving
import tiny

from reasonscope.backend.rows import Token

# As GPT-OSS's template does, this refuses channel tags in a message, and reads `thinking`.
HARMONY = (
    "{{ reasoning_effort }}{% for m in messages %}"
    "{% if '<|channel|>' in m.content + m.thinking | default('') %}"
    "{{ raise_exception('tags') }}{% endif %}"
    "<|start|>{{ m.role }}[{{ m.thinking }}]<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)
THINK = "{% for m in messages %}{{ m.role }}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}"
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
MODELS = {
    "harmony": (
        HARMONY,
        CHANNELS,
        "<|channel|>analysis<|message|>So ☃.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>It is 4.",
    ),
    "think": (THINK, ["<think>", "</think>"], "<think>So ☃.</think>\n\nIt is 4."),
    "opened": (THINK + "<think>\n", ["<think>", "</think>"], "So ☃.</think>\n\nIt is 4."),
    "mistral": (THINK, ["[THINK]", "[/THINK]"], "[THINK]So ☃.[/THINK]It is 4."),
}
QUESTION = {"role": "user", "content": "Well?"}


@contextmanager
def reciting(folder, template, markers, reply):
    """Gives a way to ask a backend that always says `reply`, and the prompts that it is given."""
    model, tokenizer = shutil.copytree(tiny.folder(), folder / "model"), tiny.tokenizer()
    tokenizer.add_tokens(markers, special_tokens=markers == CHANNELS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(model)
    network = tiny.transformers.AutoModelForCausalLM.from_config(
        tiny.config(vocab_size=len(tokenizer))
    )
    network.save_pretrained(model)
    script = tokenizer.encode(reply)
    with (
        serving.backend(model) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        submit, prompts = server.engine.submit, []

        def noting(rows, taps, listener):
            def recite(events):
                listener(
                    [replace(e, token=next(said)) if isinstance(e, Token) else e for e in events]
                )

            prompts.append(tokenizer.decode(rows[0].prompt))
            said, endless = iter(script), replace(rows[0].sampling, stop=frozenset())
            return submit([replace(rows[0], sampling=endless)], taps, recite)

        def ask(messages, **options):
            options = {"model": "unsteered", "max_tokens": len(script)} | options
            return client.chat.completions.create(messages=messages, **options)

        server.engine.submit = noting
        yield ask, prompts


@pytest.mark.parametrize("family", MODELS)
def test_a_thought_has_its_own_field_and_can_be_sent_back(tmp_path, family):
    raw = MODELS[family][2]
    with reciting(tmp_path, *MODELS[family]) as (ask, prompts):
        message = ask([QUESTION]).choices[0].message
        assert (message.reasoning_content, message.content) == ("So ☃.", "It is 4.")
        deltas = [chunk.choices[0].delta.model_dump() for chunk in ask([QUESTION], stream=True)]
        for field in ("reasoning_content", "content"):
            assert "".join(delta.get(field, "") for delta in deltas) == getattr(message, field)
        assert ask([QUESTION], stop=".").choices[0].message.content == "It is 4"

        cut_off = ask([QUESTION], max_tokens=3).choices[0]
        assert (cut_off.message.content, cut_off.finish_reason) == ("", "length")
        ask([QUESTION, cut_off.message.model_dump() | {"content": None}, QUESTION])

        prompts.clear()
        for sent in (
            message.model_dump(),
            {"content": "It is 4.", "reasoning": "So ☃."},
            {"content": raw},
            {"content": "<think>So ☃.</think>\nIt is 4."},  # as Inspect sends it for any model
        ):
            ask([QUESTION, {"role": "assistant"} | sent, QUESTION])
    assert len(set(prompts)) == 1
    assert "assistant[So ☃.]It is 4." in prompts[0].replace("<|message|>", "")


def test_an_answer_without_a_thought_keeps_the_tags_that_it_speaks_of(tmp_path):
    reply = "Write <think> first."
    with reciting(tmp_path, *MODELS["think"][:2], reply) as (ask, prompts):
        message = ask([QUESTION]).choices[0].message
        ask([QUESTION, message.model_dump(), QUESTION])
    assert message.content == reply and f"assistant[]{reply}" in prompts[1]


def test_reasoning_effort_reaches_a_template_that_reads_it(tmp_path):
    with reciting(tmp_path, *MODELS["harmony"]) as (ask, prompts):
        ask([QUESTION], reasoning_effort="low")
    assert prompts[0].startswith("low<|start|>")
